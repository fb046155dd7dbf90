//! Sequences in data that the loader maps executable.

use harden_rewriter::gadgets::Remedy;

use crate::support::{Workshop, refusal};

fn remedies(flags: &str) -> Vec<Remedy> {
    let workshop = Workshop::new();
    let program = workshop.build("program", &format!("tables.c {flags}"));
    workshop
        .rewrite_and_compare(&program)
        .1
        .iter()
        .map(|fix| fix.remedy)
        .collect()
}

#[test]
fn data_on_a_page_of_its_own_loses_execute_permission() {
    for flags in [
        "-DLARGE -Wl,-z,noseparate-code",
        "-DLARGE -fno-pie -no-pie -fuse-ld=gold",
        "-DIN_TEXT=\"9000\"",
    ] {
        assert_eq!(remedies(flags), [Remedy::NotExecutable], "{flags}");
    }
}

#[test]
fn data_beside_code_moves_with_its_pointers_exports_and_jump_tables() {
    for flags in [
        "-Wl,-z,noseparate-code",
        "-O0 -fuse-ld=gold",
        "-fPIC -rdynamic -Wl,-z,noseparate-code,--no-relax",
        "-DIN_TEXT=\"0\"",
    ] {
        assert_eq!(remedies(flags), [Remedy::DataMoved], "{flags}");
    }
}

#[test]
fn writable_data_in_the_last_file_page_of_the_code_is_unmapped() {
    assert_eq!(
        remedies("-DWRITABLE -Wl,-z,noseparate-code,-z,norelro"),
        [Remedy::Unmapped]
    );
}

#[test]
fn data_that_cannot_be_accounted_for_is_refused() {
    let cases = [
        (
            "tables.c -fno-pie -no-pie -Wl,-z,noseparate-code",
            "its address or a number",
        ),
        ("unprovable.s -Wa,--defsym,BIASED=1", "from outside"),
        (
            "unprovable.s -Wa,--defsym,UNREFERENCED=1",
            "may be code or data",
        ),
    ];
    for (arguments, cause) in cases {
        let message = refusal(&Workshop::new().build("program", arguments));
        assert!(message.contains(cause), "{message}");
    }
}
