//! One test for each kind of edit.

use harden_elf::{Access, Editor, Image, Vaddr, abi};

use crate::support::{Scratch, add_constant, gadgets, symbol};

const PRINT_VALUE: &str =
    "#include <stdio.h>\nint value(void); int main(void) { printf(\"%d\\n\", value()); }";
const EMPTY: &str = "int main(void) { return 0; }";
const WRPKRU: [u8; 3] = [0x0f, 0x01, 0xef];

fn library(scratch: &Scratch, name: &str, source: &str, flags: &str) -> Image {
    scratch.gcc(name, source, &format!("-shared -fPIC {flags}"))
}

#[test]
fn an_export_moves_to_added_code() {
    let scratch = Scratch::new();
    let input = library(&scratch, "old/libv.so", "int value(void) { return 1; }", "");
    scratch.gcc("main", PRINT_VALUE, "-Lold -lv");
    let mut editor = Editor::new(&input).unwrap();
    let code = add_constant(&mut editor, 2);
    editor
        .set_symbol_value(symbol(input.dynamic_symbols(), "value").index, code, 6)
        .unwrap();
    let output = scratch.save("new/libv.so", editor);
    scratch.check(&input, &output, "LD_LIBRARY_PATH=new ./main", "2\n");
    assert_eq!(
        scratch.run("strip new/libv.so; eu-elflint --gnu-ld new/libv.so"),
        "No errors\n"
    );
}

#[test]
fn a_large_export_does_not_look_like_a_text_relocation() {
    let scratch = Scratch::new();
    let source =
        "const char table[50000] = {1}; int value(void) { return *(volatile char *)table; }";
    let input = library(&scratch, "old/libv.so", source, "");
    scratch.gcc("main", PRINT_VALUE, "-Lold -lv");
    let mut editor = Editor::new(&input).unwrap();
    add_constant(&mut editor, 0);
    let output = scratch.save("new/libv.so", editor);
    scratch.check(&input, &output, "LD_LIBRARY_PATH=new ./main", "1\n");
}

#[test]
fn a_renamed_import_binds_to_the_new_name() {
    // Taking the address of an import puts it in the hash table.
    let source = "#include <stdlib.h>\nvoid *address(void) { return rand; } int value(void) { return rand(); }";
    for flags in ["", "-Wl,--hash-style=both"] {
        let scratch = Scratch::new();
        library(&scratch, "libother.so", "int other(void) { return 9; }", "");
        let input = library(&scratch, "old/libv.so", source, flags);
        scratch.gcc("main", PRINT_VALUE, "-Lold -lv");
        let mut editor = Editor::new(&input).unwrap();
        editor
            .rename_import(symbol(input.dynamic_symbols(), "rand").index, "other")
            .unwrap();
        editor
            .insert_needed("$ORIGIN/../libother.so", None)
            .unwrap();
        let output = scratch.save("new/libv.so", editor);
        scratch.check(&input, &output, "LD_LIBRARY_PATH=new ./main", "9\n");
    }
}

#[test]
fn a_relocated_pointer_is_redirected() {
    let source = format!(
        "{PRINT_VALUE} int one(void) {{ return 1; }} int (*hook)(void) = one; int value(void) {{ return hook(); }}"
    );
    for flags in ["", "-Wl,-z,pack-relative-relocs", "-static-pie"] {
        let scratch = Scratch::new();
        let input = scratch.gcc("in", &source, flags);
        let [hook, one] = ["hook", "one"].map(|name| symbol(input.static_symbols(), name).value);
        let relocation = input.relocations().iter().find(|r| r.at == hook).unwrap();
        assert_eq!(
            (relocation.kind, relocation.addend),
            (abi::R_X86_64_RELATIVE, one.0 as i64)
        );
        let mut editor = Editor::new(&input).unwrap();
        let code = add_constant(&mut editor, 2);
        editor.set_relative_target(relocation, code).unwrap();
        let output = scratch.save("out", editor);
        scratch.check(&input, &output, "./out", "2\n");
    }
}

#[test]
fn needed_libraries_keep_the_order_of_the_calls() {
    let scratch = Scratch::new();
    let input = scratch.gcc("in", EMPTY, "");
    let mut editor = Editor::new(&input).unwrap();
    for (name, before) in [
        ("c", None),
        ("a", Some("libc.so.6")),
        ("d", None),
        ("b", Some("libc.so.6")),
    ] {
        editor.insert_needed(name, before).unwrap();
    }
    editor
        .set_dynamic(abi::DT_FLAGS, abi::DF_BIND_NOW.into())
        .unwrap();
    let output = scratch.save("out", editor);
    assert_eq!(output.needed(), ["a", "b", "libc.so.6", "c", "d"]);
    assert_eq!(output.dynamic(abi::DT_FLAGS), Some(abi::DF_BIND_NOW.into()));

    let [dynamic, relro] =
        [abi::PT_DYNAMIC, abi::PT_GNU_RELRO].map(|kind| output.segment(kind).unwrap());
    assert_ne!(dynamic.vaddr, input.segment(abi::PT_DYNAMIC).unwrap().vaddr);
    assert!(
        relro.contains(dynamic.vaddr),
        "a moved dynamic table stays read-only"
    );
}

#[test]
fn a_note_is_mapped_and_survives_strip() {
    let scratch = Scratch::new();
    let input = scratch.gcc("in", EMPTY, "");
    let mut editor = Editor::new(&input).unwrap();
    editor.add_note("owner", 77, b"12345").unwrap();
    editor.add_note("owner", 78, &[8; 5000]).unwrap();
    scratch.save("out", editor);
    scratch.run("strip out; ./out");
    let output = scratch.open("out");
    assert_eq!(output.note("owner", 77), Some(&b"12345"[..]));
    assert_eq!(output.note("owner", 78), Some(&[8; 5000][..]));
    assert_eq!(output.note("own", 77), None);
    for note in output.segments().iter().filter(|s| s.kind == abi::PT_NOTE) {
        assert_eq!(output.offset_of(note.vaddr), Some(note.offset));
    }
}

#[test]
fn a_page_has_its_neighbours_elsewhere_and_zeros_cost_nothing() {
    let scratch = Scratch::new();
    let input = scratch.gcc("in", EMPTY, "");
    let mut editor = Editor::new(&input).unwrap();
    let [before, page, after] = [(8, 8), (4096, 4096), (1 << 20, 8)].map(|(size, align)| {
        editor
            .add_section(".harden.data", Access::ReadWrite, size, align)
            .unwrap()
    });
    assert!(page.0 % 4096 == 0 && before + 8 <= page && page + 4096 <= after);
    add_constant(&mut editor, 0);
    let output = scratch.save("out", editor);
    assert!(output.bytes().len() < input.bytes().len() + 4 * 4096);
    assert!(
        output
            .segments()
            .iter()
            .any(|s| s.is_load() && s.contains(after + 0xfffff))
    );
    scratch.check(&input, &output, "./out", "");
}

#[test]
fn data_that_shares_a_file_page_with_code_does_not_become_a_gadget() {
    let scratch = Scratch::new();
    let input = scratch.gcc("in", &format!("char data[] = {{15, 1, -17}}; {EMPTY}"), "");
    for data_first in [false, true] {
        let mut editor = Editor::new(&input).unwrap();
        for is_data in [data_first, !data_first] {
            let access = if is_data {
                Access::Read
            } else {
                Access::Execute
            };
            let at = editor.add_section(".harden.test", access, 3, 1).unwrap();
            editor
                .patch(at, if is_data { &WRPKRU } else { &[0xc3] })
                .unwrap();
        }
        let output = scratch.save("out", editor);
        assert_eq!(gadgets(&output), 0);
        scratch.check(&input, &output, "./out", "");
    }
}

#[test]
fn pages_lose_execute_permission() {
    let in_rodata = "const char table[20000] = {[10000] = 15, 1, -17};";
    let in_text = r#"asm(".text\n.globl table\ntable: .zero 10000\n.byte 15, 1, 239\n.zero 9997"); extern const char table[];"#;
    let main = "int main(int argc, char **argv) { return table[10000 + argc] != 1; }";
    for (table, flags) in [
        (in_rodata, "-Wl,-z,noseparate-code"),
        (in_text, ""),
        (in_text, "-Wl,-z,max-page-size=0x200000,-z,noseparate-code"),
    ] {
        let scratch = Scratch::new();
        let input = scratch.gcc("in", &format!("{table} {main}"), flags);
        assert_eq!(gadgets(&input), 1);
        let page = Vaddr((symbol(input.static_symbols(), "table").value.0 + 10000) & !4095);
        let mut editor = Editor::new(&input).unwrap();
        editor.remove_execute(page..page + 4096).unwrap();
        let output = scratch.save("out", editor);
        assert_eq!(gadgets(&output), 0);
        scratch.check(&input, &output, "./out", "");
    }
}

#[test]
fn tables_leave_an_executable_segment_that_is_cut_through_them() {
    let scratch = Scratch::new();
    let source = format!("char *pointers[500] = {{[0 ... 499] = \"\"}}; {EMPTY}");
    let input = scratch.gcc("in", &source, "-Wl,-z,noseparate-code");
    let mut editor = Editor::new(&input).unwrap();
    editor.remove_execute(Vaddr(0)..Vaddr(4096)).unwrap();
    let output = scratch.save("out", editor);
    assert!(
        !output
            .segments()
            .iter()
            .any(|s| s.is_executable() && s.contains(Vaddr(100)))
    );
    scratch.check(&input, &output, "./out", "");
}

#[test]
fn origin_libraries_are_found_from_another_folder() {
    for (library_flags, flags) in [
        ("", "-Wl,-rpath,'/nowhere:$ORIGIN/../lib'"),
        ("", "-Wl,--disable-new-dtags,-rpath,'${ORIGIN}/../lib'"),
        ("-Wl,-soname,'$ORIGIN/../lib/libv.so'", ""),
    ] {
        let scratch = Scratch::new();
        library(
            &scratch,
            "app/lib/libv.so",
            "int value(void) { return 4; }",
            library_flags,
        );
        let input = scratch.gcc(
            "app/bin/main",
            PRINT_VALUE,
            &format!("-Lapp/lib -lv {flags}"),
        );
        scratch.save("control", Editor::new(&input).unwrap());
        assert!(scratch.run("./control || true").contains("libv.so"));

        let mut editor = Editor::new(&input).unwrap();
        editor.keep_origin_paths(&scratch.path("app/bin")).unwrap();
        let output = scratch.save("out", editor);
        scratch.check(&input, &output, "./out", "4\n");
        let path = |image: &Image| {
            image
                .runpath()
                .or(image.rpath())
                .unwrap_or_default()
                .to_owned()
        };
        assert!(path(&output).starts_with(&path(&input)));
    }
}

#[test]
fn bytes_appended_to_the_file_stay_at_its_end() {
    let scratch = Scratch::new();
    scratch.gcc("in", EMPTY, "");
    scratch.run("printf payload >> in");
    let input = scratch.open("in");
    let mut editor = Editor::new(&input).unwrap();
    add_constant(&mut editor, 0);
    assert!(editor.finish().unwrap().ends_with(b"payload"));
}

#[test]
fn impossible_edits_are_refused_by_name() {
    let scratch = Scratch::new();
    let input = scratch.gcc("in", EMPTY, "");
    let import = symbol(input.dynamic_symbols(), "__libc_start_main").index;
    let mut editor = Editor::new(&input).unwrap();
    let fixed = scratch.gcc("static", EMPTY, "-static-pie");
    let results = [
        (editor.patch(Vaddr(u64::MAX), &[0, 0]), "not stored"),
        (editor.patch(Vaddr(64), &[0]), "rebuilt"),
        (
            editor.patch(input.segment(abi::PT_DYNAMIC).unwrap().vaddr, &[0]),
            "rebuilt",
        ),
        (
            editor.add_section("x", Access::Read, 1, 3).map(drop),
            "alignment 3",
        ),
        (
            editor.add_section("x", Access::Read, u64::MAX, 1).map(drop),
            "too large",
        ),
        (
            editor.insert_needed("a", Some("libz.so")),
            "does not need libz.so",
        ),
        (
            editor.set_symbol_value(import, input.entry(), 0),
            "is an import",
        ),
        (editor.rename_import(9999, "a"), "no dynamic symbol 9999"),
        (editor.set_dynamic(abi::DT_STRTAB, 0), "cannot be set"),
        (
            editor.remove_execute(Vaddr(0)..Vaddr(4096)),
            "not within one executable",
        ),
        (
            editor.add_leaf_unwind(Vaddr(8)..Vaddr(8)),
            "cannot have an unwind entry",
        ),
        (
            Editor::new(&fixed).unwrap().insert_needed("a", None),
            "statically linked",
        ),
    ];
    for (result, expected) in results {
        let message = result.unwrap_err().to_string();
        assert!(
            message.contains(expected) && message.starts_with(scratch.path("").to_str().unwrap()),
            "{message}"
        );
    }
}
