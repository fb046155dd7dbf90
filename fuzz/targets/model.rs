//! Models, with their checks and the search for a mistake's line.

#![no_main]

use harden_analysis::Model;

fn run(input: &[u8]) {
    match Model::from_text(&String::from_utf8_lossy(input)) {
        Ok(model) => assert!(model.versions().all(|other| !other.libraries.is_empty())),
        Err(error) => {
            let text = error.to_string();
            assert!(text.starts_with("line ") && !text.contains(char::is_control));
        }
    }
}

harden_fuzz::target!(run);
