//! The forms that linkers give an ordinary program.

use std::fs;
use std::path::Path;
use std::process::Command;

use harden_elf::{Access, Editor, Image};
use harden_rewriter::gadgets::{Remedy, remove_gadgets};

use crate::support::{Workshop, succeed, verdict};

#[test]
fn every_shape_runs_stays_small_and_survives_strip() {
    let shapes = [
        "",
        "-fno-pie -no-pie",
        "-static",
        "-static-pie",
        "-DHUGE_BSS",
        "-s -fno-asynchronous-unwind-tables",
        "-Wl,-z,pack-relative-relocs",
        "-fcf-protection=full -Wl,-z,ibt,-z,shstk",
        "-Wl,-z,max-page-size=0x200000,-z,noseparate-code",
        "-fuse-ld=gold",
    ];
    for flags in shapes {
        let workshop = Workshop::new();
        let program = workshop.build("program", &format!("stray.c {flags}"));
        let (output, fixes) = workshop.rewrite_and_compare(&program);
        assert!(!fixes.is_empty(), "{flags}");
        let [before, after] = [&program, &output].map(|path| fs::metadata(path).unwrap().len());
        assert!(after <= before + before / 10 + 65536, "{flags}");
        succeed(Command::new("strip").arg(&output));
        assert_eq!(succeed(&mut Command::new(&output)), "1de021e\n", "{flags}");
        let stripped = verdict(&fs::read(&output).unwrap(), None);
        assert!(stripped.problems.is_empty(), "{flags}: {stripped:?}");
        assert!(stripped.rewritten_instructions > 0, "{flags}");
    }
}

#[test]
fn section_headers_are_not_needed() {
    for arguments in [
        "stray.c",
        "tables.c -DLARGE -Wl,-z,noseparate-code",
        "tables.c -DIN_TEXT=\"0\"",
    ] {
        let workshop = Workshop::new();
        let mut bytes = fs::read(workshop.build("program", arguments)).unwrap();
        bytes[40..48].fill(0);
        bytes[60..64].fill(0);
        let (_, fixes) = workshop.rewrite_and_compare(&workshop.install("headless", &bytes));
        assert!(!fixes.is_empty());
    }
}

#[test]
fn a_clean_file_comes_back_unchanged() {
    let workshop = Workshop::new();
    let image = Image::open(&workshop.build("program", "tables.c")).unwrap();
    let result = remove_gadgets(&image).unwrap();
    assert!(result.fixes.is_empty() && result.bytes == image.bytes());
}

#[test]
fn damaged_files_never_panic() {
    let workshop = Workshop::new();
    let mut state = 1u64;
    for arguments in ["stray.c", "tables.c -Wl,-z,noseparate-code"] {
        let original = fs::read(workshop.build("program", arguments)).unwrap();
        for _ in 0..500 {
            let mut bytes = original.clone();
            for _ in 0..8 {
                state = state
                    .wrapping_mul(6364136223846793005)
                    .wrapping_add(1442695040888963407);
                let at = (state >> 33) as usize % (bytes.len() - 3);
                match state >> 30 & 7 {
                    0 => bytes[at..at + 3].copy_from_slice(&[0x0f, 0x01, 0xef]),
                    _ => bytes[at] = (state >> 22) as u8,
                }
            }
            if let Ok(image) = Image::parse(Path::new("damaged"), bytes) {
                drop(remove_gadgets(&image));
            }
        }
    }
}

#[test]
fn code_that_an_earlier_pass_added_is_cleaned_too() {
    let workshop = Workshop::new();
    let image = Image::open(&workshop.build("program", "tables.c -static")).unwrap();
    // mov eax, 0xef010f; ret. Only its unwind entry says that this is code.
    let code = [0xb8, 0x0f, 0x01, 0xef, 0x00, 0xc3];
    let mut editor = Editor::new(&image).unwrap();
    let at = editor
        .add_section(".harden.text", Access::Execute, 6, 16)
        .unwrap();
    editor.patch(at, &code).unwrap();
    editor.add_leaf_unwind(at..at + 6).unwrap();
    let (_, fixes) =
        workshop.rewrite_and_compare(&workshop.install("edited", &editor.finish().unwrap()));
    assert!(
        fixes
            .iter()
            .any(|fix| fix.vaddr == at + 1 && fix.remedy == Remedy::Moved)
    );
}
