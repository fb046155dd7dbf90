//! Baselines. One that is read must be written so that it reads the same.

#![no_main]

use harden_audit::Baseline;
use harden_fuzz::report;

fn run(input: &[u8]) {
    let Ok(baseline) = Baseline::parse(input).map_err(|error| error.to_string()) else {
        return;
    };
    let text = baseline.to_json();
    let again = Baseline::parse(text.as_bytes()).expect("a written baseline is read");
    assert_eq!(again.to_json(), text);
    report::write(Vec::new(), Some(baseline));
}

harden_fuzz::target!(run, harden_fuzz::json::mutate);
