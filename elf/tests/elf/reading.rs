//! What the reader reports for good files, and says about bad ones.

use std::path::Path;

use harden_elf::{Access, Cause, Editor, Image, abi};

use crate::support::{Scratch, symbol};

const LIBRARY: &str =
    "#include <stdio.h>\nstatic int x; int *p = &x; int greet(void) { return puts(\"hello\"); }";

fn without_sections(image: &Image) -> Image {
    let mut bytes = image.bytes().to_vec();
    bytes[40..48].fill(0);
    bytes[60..64].fill(0);
    Image::parse(image.path(), bytes).unwrap()
}

#[test]
fn reads_the_same_with_and_without_sections() {
    for flags in [
        "--hash-style=gnu",
        "--hash-style=sysv",
        "-z,pack-relative-relocs",
    ] {
        let scratch = Scratch::new();
        let image = scratch.gcc(
            "lib.so",
            LIBRARY,
            &format!("-shared -fPIC -Wl,-soname,libx.so.1,{flags}"),
        );
        assert_eq!(image.soname(), Some("libx.so.1"));
        assert_eq!(image.needed(), ["libc.so.6"]);
        let greet = symbol(image.dynamic_symbols(), "greet");
        assert!(greet.defined && greet.kind == abi::STT_FUNC && greet.binding == abi::STB_GLOBAL);
        assert!(
            scratch
                .run("nm -D lib.so")
                .contains(&format!("{:016x} T greet", greet.value.0))
        );
        let puts = symbol(image.dynamic_symbols(), "puts");
        assert!(
            image
                .relocations()
                .iter()
                .any(|r| r.symbol == puts.index && !puts.defined)
        );
        let listed = scratch.run("readelf -rW lib.so");
        assert_eq!(
            image.relocations().len(),
            listed
                .lines()
                .filter(|line| line.starts_with("0000"))
                .count()
        );

        let bare = without_sections(&image);
        assert!(bare.sections().is_empty());
        assert_eq!(bare.dynamic_symbols(), image.dynamic_symbols());
        assert_eq!(bare.relocations(), image.relocations());
    }
}

#[test]
fn each_bad_input_is_named_with_its_cause() {
    let scratch = Scratch::new();
    scratch.gcc("good", "int main(void) { return 0; }", "-g");
    scratch.run(
        r"mkdir folder; mkfifo pipe; touch empty; echo hello > text; printf '#!/bin/sh\033\n' > script
        gcc -c source.c -o object; objcopy --only-keep-debug good debug; head -c -1 good > short
        change() { cp good $1; printf $3 | dd of=$1 bs=1 seek=$2 conv=notrunc; }
        change arm 18 '\267'; change x32 4 '\1'; change core 16 '\4'; change damaged 54 '\1'",
    );
    for (name, cause) in [
        ("absent", "no such file"),
        ("folder", "a directory"),
        ("pipe", "FIFO"),
        ("empty", "is empty"),
        ("text", "not an ELF file"),
        ("script", r"is a script"),
        ("object", "relocatable"),
        ("debug", "only debug information"),
        ("short", "truncated"),
        ("arm", "64-bit AArch64"),
        ("x32", "32-bit x86-64"),
        ("core", "core dump"),
        ("damaged", "corrupt"),
        ("new\nline", "no such file"),
    ] {
        let message = Image::open(&scratch.path(name)).unwrap_err().to_string();
        assert!(
            message.contains(&format!("/{}: ", name.escape_default())),
            "{message}"
        );
        assert!(
            message.contains(cause) && !message.contains(char::is_control),
            "{message}"
        );
    }
}

#[test]
fn a_file_cut_anywhere_is_truncated() {
    let image = Scratch::new().gcc("lib.so", LIBRARY, "-shared -fPIC");
    for length in 1..image.bytes().len() {
        let error = Image::parse(Path::new("cut"), image.bytes()[..length].to_vec()).unwrap_err();
        assert!(
            matches!(error.cause, Cause::Truncated { .. }),
            "{length}: {error}"
        );
    }
}

fn edit_everything(image: &Image) -> Result<Vec<u8>, harden_elf::Error> {
    let mut editor = Editor::new(image)?;
    let code = editor.add_section(".text2", Access::Execute, 16, 16)?;
    editor.add_version_note("test")?;
    // A damaged file may refuse any of these, and the rest should still be tried.
    let _ = editor.add_leaf_unwind(code..code + 8);
    let _ = editor.remove_execute(harden_elf::Vaddr(0x1000)..harden_elf::Vaddr(0x2000));
    for index in 0..6 {
        let _ = editor.insert_needed("libm.so.6", None);
        let _ = editor.rename_import(index, "renamed");
        let _ = editor.set_symbol_value(index, code, 1);
    }
    editor.finish()
}

#[test]
fn a_file_whose_only_segment_is_empty_cannot_be_edited() {
    let library = Scratch::new().gcc("lib.so", LIBRARY, "-shared -fPIC");
    let mut bytes = without_sections(&library).bytes().to_vec();
    // The count of program headers, and the two sizes of the first.
    bytes[56] = 1;
    bytes[96..112].fill(0);
    let image = Image::parse(library.path(), bytes).unwrap();
    let error = Editor::new(&image).unwrap().finish().unwrap_err();
    assert!(matches!(error.cause, Cause::CannotEdit(_)), "{error}");
}

#[test]
fn no_damaged_byte_causes_a_panic() {
    let whole = Scratch::new().gcc("in", &format!("{LIBRARY} int main(void) {{}}"), "-rdynamic");
    for image in [without_sections(&whole), whole] {
        let is_padding = |at: usize| {
            image.bytes()[at.saturating_sub(32)..]
                .iter()
                .take(64)
                .all(|&b| b == 0)
        };
        for at in (0..image.bytes().len()).filter(|&at| !is_padding(at)) {
            for value in [0x00, 0x01, 0x7f, 0xff] {
                let mut bytes = image.bytes().to_vec();
                bytes[at] = value;
                let attempt =
                    || Image::parse(image.path(), bytes).and_then(|image| edit_everything(&image));
                assert!(
                    std::panic::catch_unwind(attempt).is_ok(),
                    "byte {at:#x} set to {value:#x}"
                );
            }
        }
    }
}
