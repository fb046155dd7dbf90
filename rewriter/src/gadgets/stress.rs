//! Moves thousands of instructions of a real library, far more kinds than sequences ever hit.

use std::process::Command;

use harden_cfg::Cfg;
use harden_elf::Image;
use harden_gadget_check::verify::{Subject, verify};

use super::changes::Changes;
use super::{code, remove_gadgets, sequence};
use crate::mover::{Mover, Rules};

const LIBRARY: &str = "libcrypto.so.3";
const SAMPLES: usize = 3000;

/// Also forbids small constants of four bytes, so that many instructions have to be split.
const RULES: Rules = Rules {
    is_forbidden: |bytes| sequence::kind_of(bytes).is_some() || matches!(bytes, [1..0x80, 0, 0]),
    ..code::RULES
};

fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn scatter(image: &Image) -> Vec<u8> {
    let cfg = Cfg::recover(image).unwrap();
    let blocks = cfg.functions().iter().flat_map(|f| &f.blocks);
    let all: Vec<_> = blocks.flat_map(|b| b.instructions(image)).collect();
    let mut changes = Changes {
        stub_base: Changes::next_stub_base(image).unwrap(),
        ..Changes::default()
    };
    let mut mover = Mover::new(image, &cfg, RULES, changes.stub_base, Vec::new());
    for instruction in all.iter().step_by(all.len() / SAMPLES) {
        // One that cannot be moved is left as it was.
        (mover.relocate(instruction)).or_else(|| mover.reroute(instruction));
    }
    changes.record = mover.record();
    (changes.patches, changes.stubs) = mover.finish();
    let scattered = Image::parse(image.path(), changes.write(image).unwrap()).unwrap();
    remove_gadgets(&scattered).unwrap().bytes
}

#[test]
fn a_library_with_scattered_stubs_verifies_and_computes_the_same() {
    let path = stdout_of(Command::new("gcc").arg(format!("-print-file-name={LIBRARY}")));
    let stock = Image::open(path.trim().as_ref()).unwrap();
    let bytes = scatter(&stock);
    let subject = Subject {
        bytes: &bytes,
        stock: Some(stock.bytes()),
        runtime: None,
    };
    let verdict = verify(subject).unwrap();
    assert!(verdict.problems.is_empty(), "{:#?}", verdict.problems);
    assert!(verdict.rewritten_instructions > SAMPLES);

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(LIBRARY), bytes).unwrap();
    let script = "set -e; [ -f key ] || openssl genpkey -algorithm rsa -out key
        openssl pkey -in key -check -text; openssl dgst -hex -sha3-256 -sign key key
        openssl enc -aes-256-ctr -pbkdf2 -nosalt -k pass -a -in key";
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).current_dir(&folder);
    let before = stdout_of(&mut shell);
    assert_eq!(
        stdout_of(shell.env("LD_LIBRARY_PATH", folder.path())),
        before
    );
}
