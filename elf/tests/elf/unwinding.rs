//! Throws an exception, and takes a backtrace, through code in an added section.

use std::ops::Range;

use gimli::write::{Address, FrameDescriptionEntry};
use harden_elf::unwinding::Entries;
use harden_elf::{Access, Editor, Image, Vaddr};

use crate::support::{Scratch, branch, symbol};

fn build(scratch: &Scratch, flags: &str) -> Image {
    scratch.run(&format!("g++ -O1 $FIXTURES/throw.cc -o in {flags}"));
    scratch.open("in")
}

/// Gives all of `code` the frame that the input has at `origin`.
fn describe(editor: &mut Editor, input: &Image, code: Range<Vaddr>, origin: Vaddr) {
    let entry = Entries::of(input).covering(origin).unwrap();
    let rows = entry.rows();
    let (_, row) = rows.iter().rfind(|(start, _)| *start <= origin).unwrap();
    let length = (code.end - code.start) as u32;
    let mut fde = FrameDescriptionEntry::new(Address::Constant(code.start.0), length);
    for rule in row.as_ref().unwrap().changes_from(None) {
        fde.add_instruction(0, rule);
    }
    editor.add_unwind(entry.cie(false), fde).unwrap();
}

fn move_the_call(input: &Image, with_unwind: bool) -> Editor<'_> {
    let [call, fail] =
        ["relay_call", "fail"].map(|name| symbol(input.static_symbols(), name).value);
    let mut editor = Editor::new(input).unwrap();
    let code = editor
        .add_section(".harden.text", Access::Execute, 16, 16)
        .unwrap();
    editor
        .patch(code + 1, &branch(0xe8, code + 1, fail))
        .unwrap();
    editor.patch(call, &branch(0xe9, call, code + 1)).unwrap();
    if with_unwind {
        describe(&mut editor, input, code..code + 16, call);
    }
    editor
}

fn backtrace(scratch: &Scratch) -> String {
    scratch.run("gdb -nx -batch -ex 'break fail' -ex run -ex backtrace ./out")
}

#[test]
fn exceptions_and_backtraces_cross_moved_code() {
    for flags in ["", "-no-pie", "-static", "-Wl,-z,noseparate-code"] {
        let scratch = Scratch::new();
        let input = build(&scratch, flags);
        let output = scratch.save("out", move_the_call(&input, true));
        scratch.check(&input, &output, "./out", "caught 7\n");
        let frames = backtrace(&scratch);
        assert!(
            frames
                .lines()
                .any(|line| line.starts_with("#2") && line.contains("main")),
            "{frames}"
        );

        scratch.save("control", move_the_call(&input, false));
        assert!(
            scratch
                .run("ulimit -c 0; ./control || true")
                .contains("terminate called")
        );
    }
}

#[test]
fn backtraces_cross_a_stub_in_a_stripped_file() {
    let scratch = Scratch::new();
    let source = "__attribute__((noipa)) int inner(void) { return 123456; } int main(void) { return inner() - 5; }";
    let input = scratch.gcc("in", source, "-rdynamic");
    let inner = symbol(input.dynamic_symbols(), "inner").value;
    let mut editor = Editor::new(&input).unwrap();
    let stub = editor
        .add_section(".harden.text", Access::Execute, 16, 16)
        .unwrap();
    editor.add_leaf_unwind(stub..stub + 16).unwrap();
    editor.patch(inner, &branch(0xe9, inner, stub)).unwrap();
    scratch.save("out", editor);
    let listed = scratch.run("strip out; readelf --debug-dump=frames out");
    assert!(
        listed.contains(&format!("pc={:016x}..", stub.0)),
        "{listed}"
    );
    let frames = scratch.run("gdb -nx -batch -ex run -ex backtrace ./out");
    assert!(
        frames
            .lines()
            .any(|line| line.starts_with("#1") && line.contains("main")),
        "{frames}"
    );
}

#[test]
fn an_entry_is_replaced_whole_or_not_at_all() {
    let scratch = Scratch::new();
    let input = build(&scratch, "");
    let relay = symbol(input.static_symbols(), "relay");
    let (call, end) = (
        symbol(input.static_symbols(), "relay_call").value,
        relay.value + relay.size,
    );
    let replace = |start, origin| {
        let mut editor = Editor::new(&input).unwrap();
        describe(&mut editor, &input, start..end, origin);
        editor
    };
    scratch.save("right", replace(relay.value, call));
    assert_eq!(scratch.run("./right"), "caught 7\n");
    scratch.save("wrong", replace(relay.value, relay.value));
    assert!(
        !scratch
            .run("ulimit -c 0; ./wrong || true")
            .contains("caught")
    );
    let error = replace(call, call).finish().unwrap_err().to_string();
    assert!(error.contains("cannot replace"), "{error}");
}
