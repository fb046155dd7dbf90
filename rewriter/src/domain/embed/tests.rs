//! Drives the embedding with one gate that is placed by hand, so that no trace is needed.

use std::fs;
use std::path::Path;
use std::process::Command;

use harden_analysis::linked::Functions;
use harden_analysis::plan::Change;
use harden_cfg::{Cfg, Target};
use harden_elf::{Access, Editor, Image, PAGE_SIZE, Vaddr};
use harden_gadget_check::verify::{Check, Subject, verify};
use harden_runtime::tables::{FIRST_GATE, Gate, Tables};

use crate::domain::{Moves, Settings, calls, finish, stubs};

const CASES: [&str; 7] = [
    "threads",
    "handlers",
    "forks",
    "jumps",
    "exceptions",
    "memory",
    "filter",
];
const SETTINGS: Settings = Settings {
    plan_id: "0123456789abcdef0123456789abcdef",
    folder: "out.libs",
    is_privileged: false,
    log: None,
    falls_back: false,
    locks_down: false,
};

fn run(folder: &Path, command: &[&str]) -> String {
    let output = Command::new(command[0])
        .args(&command[1..])
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn with_gate(stock: &Image, function: Vaddr) -> Vec<u8> {
    let mut editor = Editor::new(stock).unwrap();
    let links = editor
        .add_section(".harden.links", Access::ReadWrite, PAGE_SIZE, PAGE_SIZE)
        .unwrap();
    let request = stubs::Request {
        has_landing_pad: false,
        hot: None,
        change: Change::Keep,
    };
    let stub = stubs::add(&mut editor, &[request], FIRST_GATE, links)
        .unwrap()
        .1[0];
    let cfg = Cfg::recover(stock).unwrap();
    for call in (cfg.branches().iter()).filter(|call| call.target == Target::Direct(function)) {
        calls::redirect(&mut editor, stock, call, stub.start).unwrap();
    }
    editor
        .add_version_note(&harden_runtime::note(SETTINGS.plan_id, 1, links.0))
        .unwrap();
    let program = finish(editor, stock, &Moves::default(), None).unwrap();
    let tables = Tables {
        gates: vec![Gate {
            image: 1,
            address: function.0,
            ..Gate::default()
        }],
        ..Tables::default()
    };
    super::runtime(stock, vec![program], tables, &SETTINGS)
        .unwrap()
        .bytes
}

fn has_protection_keys() -> bool {
    fs::read_to_string("/proc/cpuinfo").is_ok_and(|text| text.contains(" ospke"))
}

fn check(linking: &str) {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let source = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../testbins/static/crossings.cc"
    );
    run(
        folder,
        &["c++", "-O2", "-pthread", linking, source, "-o", "named"],
    );
    run(folder, &["strip", "named", "-o", "stock"]);
    let [named, stock] = ["named", "stock"].map(|name| Image::open(&folder.join(name)).unwrap());
    let find = |image| Functions::find(image, &Cfg::recover(image).unwrap());
    assert_eq!(
        find(&stock),
        find(&named),
        "stripping changes what is found"
    );

    let function = named.static_symbols().iter().find(|s| s.name == "with_key");
    let mut bytes = with_gate(&stock, function.unwrap().value);
    fs::write(folder.join("staged"), &bytes).unwrap();
    fs::write(folder.join("key"), [7; 32]).unwrap();
    // Were a program written by this process, another test's fork could keep it from running.
    run(folder, &["install", "--strip", "staged", "out"]);
    for case in CASES.iter().filter(|_| has_protection_keys()) {
        assert_eq!(
            run(folder, &["./out", case]),
            run(folder, &["./stock", case])
        );
    }

    let problems = |bytes: &[u8]| {
        let subject = Subject {
            bytes,
            stock: Some(stock.bytes()),
            runtime: None,
        };
        verify(subject).unwrap().problems
    };
    assert_eq!(format!("{:?}", problems(&bytes)), "[]");
    let out = Image::parse(stock.path(), bytes.clone()).unwrap();
    let note = out
        .version_note(harden_runtime::embedded::NOTE_PREFIX)
        .unwrap();
    let hook = u64::from_str_radix(note.rsplit(' ').next().unwrap(), 16).unwrap();
    // The top byte of the jump's distance.
    bytes[out.offset_of(Vaddr(hook + 12)).unwrap().0 as usize] ^= 1;
    assert_eq!(problems(&bytes)[0].check, Check::Stub);
}

#[test]
fn a_static_program_runs_with_the_runtime_inside() {
    check("-static");
}

#[test]
fn a_static_pie_runs_with_the_runtime_inside() {
    check("-static-pie");
}
