//! Both ELF readers, and what works on their results: the editor, the recovery of code, the audit
//! and the verifier. An input is a file, then perhaps its stock form, and then its runtime.

#![no_main]

use std::hint::black_box;
use std::path::Path;

use harden_cfg::{Callee, Cfg};
use harden_elf::unwinding::{Entries, Handlers};
use harden_elf::{Access, Editor, Error, Image, PAGE_SIZE, Vaddr, abi};
use harden_gadget_check::{inspect, verify};

/// Questions about each function or entry are asked of this many, to keep the runs short.
const SAMPLE: usize = 8;

fn check(files: &[&[u8]]) {
    let subject = verify::Subject {
        bytes: files[0],
        stock: files.get(1).copied(),
        runtime: files.get(2).copied(),
    };
    black_box(inspect::elf(&subject.bytes).is_ok());
    black_box(verify::fingerprint(subject.bytes).is_ok());
    black_box(verify::verify(subject).is_ok());
}

fn read(image: &Image) {
    black_box((image.version_note("harden"), image.note("GNU", 3)));
    black_box((image.tls_depth(), image.owns_first_tls()));
    for entry in Entries::of(image).iter().take(4 * SAMPLE) {
        let start = entry.code().start;
        black_box((entry.rows(), entry.cie(entry.lsda().is_some())));
        let handlers = (entry.lsda()).and_then(|table| Handlers::read(image, table, start));
        black_box(handlers.map(|handlers| handlers.encode(start, start)));
    }
}

fn recover(image: &Image) {
    let Ok(cfg) = Cfg::recover(image) else {
        return;
    };
    black_box(cfg.summary());
    for function in cfg.functions().iter().take(SAMPLE) {
        black_box((cfg.liveness(image, function), cfg.loops(function)));
        black_box(cfg.stack_arguments(image, function.entry));
        black_box((cfg.callers(function.entry), cfg.frame_rule(function.end)));
    }
    let callee = |target| cfg.resolve(target).map_or(Callee::Unknown, Callee::Local);
    black_box(cfg.flow(image, &callee, &[], &[]));
}

/// What the rewriter asks for. A refused step is passed over, so that the others still run.
fn edit(image: &Image) -> Result<Vec<u8>, Error> {
    let mut editor = Editor::new(image)?;
    let code = editor.add_section(".harden.text", Access::Execute, 64, 16)?;
    let data = editor.add_section(".harden.data", Access::ReadWrite, 64, 8)?;
    editor.add_zero_pages(".harden.zeros", PAGE_SIZE)?;
    editor.add_version_note("harden")?;
    let mut steps = vec![
        editor.patch(image.entry(), &[0xcc]),
        editor.add_pointer(data, code),
        editor.insert_needed("libnew.so", image.needed().first().map(String::as_str)),
        editor.keep_origin_paths(Path::new("/")),
        editor.set_dynamic(abi::DT_FLAGS, abi::DF_BIND_NOW.into()),
        editor.add_leaf_unwind(code..code + 16),
        editor.grow_tls(16, 16).map(drop),
    ];
    if let Some(entry) = Entries::of(image).iter().last() {
        steps.push(editor.add_leaf_unwind(entry.code()));
    }
    for symbol in image.dynamic_symbols().iter().rev().take(SAMPLE) {
        steps.push(match symbol.defined {
            true => editor.set_symbol_value(symbol.index, code, 1),
            false => editor.rename_import(symbol.index, "renamed"),
        });
    }
    if let Some(relocation) = image.relocations().last() {
        steps.push(editor.move_data(relocation.at..relocation.at + 8, data + 8));
    }
    if let Some(relocation) = image.relocations().first() {
        steps.push(editor.set_relative_target(relocation, code));
    }
    if let Some(segment) = image.segments().iter().find(|s| s.is_executable()) {
        let page = Vaddr(segment.end().0 / PAGE_SIZE * PAGE_SIZE);
        steps.push(editor.remove_execute(page..page + PAGE_SIZE));
    }
    black_box(steps);
    editor.finish()
}

fn run(input: &[u8]) {
    let files = harden_fuzz::files(input);
    check(&files);
    let Ok(image) = Image::parse(Path::new("input"), files[0].to_vec()) else {
        return;
    };
    read(&image);
    recover(&image);
    black_box(Editor::new(&image).and_then(Editor::finish).is_ok());
    black_box(edit(&image).is_ok());
}

harden_fuzz::target!(run, harden_fuzz::elf::mutate);
