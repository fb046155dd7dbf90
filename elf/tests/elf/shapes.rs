//! Applies every kind of addition, three times over, to each shape of program and to system files.

use std::path::Path;

use harden_elf::{Access, Editor, Image, Vaddr, resolve};

use crate::support::{Scratch, add_constant, branch, gadgets, symbol};

const NO_SECTIONS: &str = "dd if=/dev/zero of=in bs=1 seek=40 count=8 conv=notrunc; dd if=/dev/zero of=in bs=1 seek=60 count=4 conv=notrunc";

fn edit_repeatedly(flags: &str, then: &str) {
    let scratch = Scratch::new();
    scratch.run(&format!(
        "gcc -O1 -fpatchable-function-entry=5 $FIXTURES/shape.c -o in {flags}"
    ));
    let answer = symbol(scratch.open("in").static_symbols(), "answer").value;
    scratch.run(then);
    let original = scratch.open("in");
    let mut input = original.clone();
    for round in 2..5 {
        let edit = || {
            let mut editor = Editor::new(&input).unwrap();
            let code = add_constant(&mut editor, round);
            editor.patch(answer, &branch(0xe9, answer, code)).unwrap();
            if round != 3 {
                editor
                    .add_section(".harden.data", Access::ReadWrite, 4096, 4096)
                    .unwrap();
                editor
                    .add_version_note(&format!("test {round}: done"))
                    .unwrap();
            }
            for _ in 0..input.interpreter().map_or(0, |_| 3) {
                editor.insert_needed("libm.so.6", None).unwrap();
            }
            editor
        };
        let name = format!("out{round}");
        let output = scratch.save(&name, edit());
        assert!(
            output.bytes() == edit().finish().unwrap(),
            "not deterministic"
        );
        scratch.check(
            &original,
            &output,
            &format!("./{name}"),
            &format!("{round}\n"),
        );
        assert_eq!(output.version_note("test 2: "), Some("done"));
        assert_eq!(output.relocations().len(), original.relocations().len());
        assert_eq!(gadgets(&output), gadgets(&original));
        input = output;
    }
}

macro_rules! shapes {
    ($($name:ident: $flags:expr, $then:expr;)*) => {
        $(#[test] fn $name() { edit_repeatedly($flags, $then) })*
    };
}

shapes! {
    pie: "", "";
    stripped: "-Wl,-z,now", "strip in";
    with_debug_information: "-g -fno-asynchronous-unwind-tables -Wl,--emit-relocs", "";
    no_pie: "-fno-pie -no-pie", "";
    static_program: "-static", "";
    static_pie: "-static-pie", "";
    static_with_shared_code_pages: "-static -Wl,-z,noseparate-code", "";
    packed_relocations: "-Wl,-z,pack-relative-relocs", "";
    cet_notes: "-fcf-protection=full -Wl,-z,ibt,-z,shstk", "";
    large_alignment: "-Wl,-z,max-page-size=0x200000,-z,noseparate-code", "";
    shared_code_pages: "-Wl,-z,noseparate-code", "";
    huge_bss: "-DBSS=1073741824", "";
    both_hash_tables: "-rdynamic -Wl,--hash-style=both", "";
    no_relro_or_spare_tags: "-Wl,-z,norelro,--spare-dynamic-tags=1", "";
    no_sections: "", NO_SECTIONS;
    static_with_no_sections: "-static", NO_SECTIONS;
}

#[test]
fn a_note_of_the_programs_own_stays_put_and_the_headers_move() {
    let scratch = Scratch::new();
    let source = r#"
        asm(".section .note.own, \"a\", @note; .balign 8; .long 4, 8, 77; .asciz \"own\"; own: .quad 5; .text");
        extern const long own;
        int main(void) { return own != 5; }"#;
    let mut input = scratch.gcc("in", source, "");
    for _ in 0..2 {
        let mut editor = Editor::new(&input).unwrap();
        add_constant(&mut editor, 0);
        editor.add_version_note("test").unwrap();
        input = scratch.save("out", editor);
        let headers = input.segment(harden_elf::abi::PT_PHDR).unwrap();
        assert!(headers.vaddr > Vaddr(64) && headers.vaddr.0 == headers.offset.0);
        scratch.run("./out; strip out; ./out");
    }
}

/// What hardening adds to a library.
fn gate(library: &Image, stub_bytes: u64) -> Editor<'_> {
    let mut editor = Editor::new(library).unwrap();
    let stubs = editor
        .add_section(".harden.text", Access::Execute, stub_bytes, 16)
        .unwrap();
    editor
        .add_section(".harden.data", Access::ReadWrite, 4096, 4096)
        .unwrap();
    let exports = library
        .dynamic_symbols()
        .iter()
        .filter(|s| s.defined && s.kind == harden_elf::abi::STT_FUNC);
    for (slot, export) in exports.enumerate() {
        let stub = stubs + 16 * slot as u64;
        editor
            .patch(stub, &branch(0xe9, stub, export.value))
            .unwrap();
        editor.set_symbol_value(export.index, stub, 5).unwrap();
    }
    editor.add_leaf_unwind(stubs..stubs + stub_bytes).unwrap();
    for import in library
        .dynamic_symbols()
        .iter()
        .filter(|s| ["malloc", "free", "realloc"].contains(&&*s.name))
    {
        editor
            .rename_import(import.index, &format!("__libc_{}", import.name))
            .unwrap();
    }
    editor.insert_needed("libm.so.6", None).unwrap();
    editor
        .insert_needed("libdl.so.2", Some("libc.so.6"))
        .unwrap();
    editor.add_version_note("test").unwrap();
    editor
}

fn growth(input: &Image, output: &Image) -> f64 {
    let (before, after) = (input.bytes().len(), output.bytes().len());
    println!("{input:?}: {before} to {after} bytes");
    after as f64 / before as f64 - 1.0
}

#[test]
fn openssl_runs_on_edited_libraries_that_grow_little() {
    let scratch = Scratch::new();
    let program = Image::open(Path::new("/usr/bin/openssl")).unwrap();
    let libraries = resolve(&program).unwrap();
    let command =
        "./openssl ciphers -s; echo abc | ./openssl sha256; ldd ./openssl | grep -c libs/";
    let expected = scratch.run("openssl ciphers -s; echo abc | openssl sha256; echo 2");

    let mut editor = Editor::new(&program).unwrap();
    let mut pairs = Vec::new();
    for (name, stub_bytes) in [("libssl.so.3", 30_000), ("libcrypto.so.3", 170_000)] {
        let input = &libraries
            .iter()
            .find(|library| library.name == name)
            .unwrap()
            .image;
        let first = scratch.save("first", gate(input, stub_bytes));
        let mut second = Editor::new(&first).unwrap();
        add_constant(&mut second, 0);
        let output = scratch.save(&format!("libs/{name}"), second);
        assert!(growth(input, &output) < 0.08);
        assert!(
            growth(&first, &output) < 0.007,
            "the second pass copied a table"
        );
        editor
            .insert_needed(&format!("$ORIGIN/libs/{name}"), Some(name))
            .unwrap();
        pairs.push((input, output));
    }
    pairs.push((&program, scratch.save("openssl", editor)));
    for (input, output) in pairs {
        scratch.check(input, &output, command, &expected);
    }
}

#[test]
fn a_small_program_barely_grows() {
    let scratch = Scratch::new();
    let input = Image::open(Path::new("/usr/bin/basename")).unwrap();
    let mut editor = Editor::new(&input).unwrap();
    for name in ["libm.so.6", "libdl.so.2", "libpthread.so.0"] {
        editor.insert_needed(name, None).unwrap();
    }
    editor.add_version_note(&"x".repeat(100)).unwrap();
    let output = scratch.save("basename", editor);
    assert!(growth(&input, &output) < 0.02);
    scratch.check(&input, &output, "./basename a/b", "b\n");
}

#[test]
fn no_edit_changes_no_loaded_byte() {
    let input = Image::open(Path::new("/bin/sh")).unwrap();
    let output =
        Image::parse(input.path(), Editor::new(&input).unwrap().finish().unwrap()).unwrap();
    assert_eq!(output.segments(), input.segments());
    for segment in input.segments().iter().filter(|s| s.is_load()) {
        let start = segment.vaddr.max(Vaddr(64));
        assert!(output.read_to_end(start) == input.read_to_end(start));
    }
}
