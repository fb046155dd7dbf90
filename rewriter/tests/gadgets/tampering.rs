//! The verifier against outputs that a faulty rewriter might have written.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use harden_elf::Image;
use harden_gadget_check::verify::{Check, Error, Subject, verify};

use crate::planted;
use crate::support::{Workshop, succeed, verdict};

fn section(bytes: &[u8], name: &str) -> Range<usize> {
    let image = Image::parse(Path::new("output"), bytes.to_vec()).unwrap();
    let section = image.section(name).unwrap();
    section.offset.0 as usize..(section.offset + section.size).0 as usize
}

fn replaced(bytes: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let at = bytes.windows(old.len()).position(|window| window == old);
    let mut changed = bytes.to_vec();
    changed[at.expect("the output has these bytes")..][..new.len()].copy_from_slice(new);
    changed
}

fn failed_checks(bytes: &[u8], stock: Option<&[u8]>) -> Vec<Check> {
    let problems = verdict(bytes, stock).problems;
    problems.iter().map(|problem| problem.check).collect()
}

/// A program and its rewritten form.
fn pair(workshop: &Workshop, program: &Path) -> [Vec<u8>; 2] {
    let (output, _) = workshop.rewrite(program, "rewritten");
    [program, &output].map(|path| fs::read(path).unwrap())
}

#[test]
fn a_flipped_bit_in_a_stub_is_found_or_changes_nothing() {
    let workshop = Workshop::new();
    let program = planted::build(&workshop, 0, 1);
    let expected = succeed(&mut Command::new(&program));
    let image = Image::open(&workshop.rewrite(&program, "rewritten").0).unwrap();
    let stubs = image
        .sections()
        .iter()
        .filter(|s| s.name == ".harden.stubs");
    let offsets = stubs.flat_map(|s| s.offset.0..(s.offset + s.size).0);
    let (mut bytes, mut found, mut harmless) = (image.bytes().to_vec(), 0, 0);
    for at in offsets.map(|at| at as usize) {
        let bit = 1 << (at * 5 % 8);
        bytes[at] ^= bit;
        if failed_checks(&bytes, None).is_empty() {
            let printed = succeed(&mut Command::new(workshop.install("flipped", &bytes)));
            assert!(printed == expected, "bit {bit:#x} at offset {at:#x}");
            harmless += 1;
        } else {
            found += 1;
        }
        bytes[at] ^= bit;
    }
    assert!(found > 500 && harmless < found / 20, "{found}, {harmless}");
}

#[test]
fn a_stub_may_spoil_only_what_nothing_needs() {
    let workshop = Workshop::new();
    let [_, output] = pair(&workshop, &workshop.build("program", "borrowing.s"));
    let cases: [(&[u8], &[u8], &str); 4] = [
        // The dead rcx gives way to rdx, which is read two branches later.
        (
            b"\xb9\xf0\xfe\x10\xff\xf7\xd1\x01\xc8",
            b"\xba\xf0\xfe\x10\xff\xf7\xd2\x01\xd0",
            "another value in rdx",
        ),
        // `lea rsp, [rsp - 128]` stops within the red zone.
        (
            b"\x48\x8d\x64\x24\x80",
            b"\x48\x8d\x64\x24\x88",
            "may be in use",
        ),
        // `not ecx` becomes `xor ecx, ecx`.
        (b"\xf7\xd1\x01\xc8", b"\x31\xc9", "does something else"),
        // The operation loses its `lock`.
        (b"\xf0\x09", b"\x90", "does something else"),
    ];
    let stubs = section(&output, ".harden.stubs");
    for (old, new, cause) in cases {
        let mut changed = output.clone();
        changed[stubs.clone()].copy_from_slice(&replaced(&output[stubs.clone()], old, new));
        let problems = verdict(&changed, None).problems;
        assert!(
            matches!(&problems[..], [only] if only.text.contains(cause)),
            "{cause}: {problems:?}"
        );
    }
}

#[test]
fn moved_data_must_be_a_true_copy_with_true_references() {
    let workshop = Workshop::new();
    let program = workshop.build("program", "tables.c -Wl,-z,noseparate-code");
    let [stock, output] = pair(&workshop, &program);
    let copy = section(&output, ".harden.moved");
    let mut changed = output.clone();
    changed[copy.end - 2] ^= 1;
    assert_eq!(failed_checks(&changed, None), [Check::Data]);

    let [before, after] = [&stock, &output].map(|bytes| section(bytes, ".text"));
    let repointed = (before.zip(after)).find(|&(old, new)| stock[old] != output[new]);
    let mut changed = output.clone();
    changed[repointed.unwrap().1] ^= 1;
    assert_eq!(failed_checks(&changed, None), [Check::Instruction]);
}

#[test]
fn a_change_without_a_record_shows_against_the_stock_file() {
    let workshop = Workshop::new();
    let [stock, mut output] = pair(&workshop, &workshop.build("program", "stray.c"));
    let image = Image::parse(Path::new("output"), output.clone()).unwrap();
    let entry = image.entry();
    output[image.offset_of(entry).unwrap().0 as usize] ^= 2;
    let problems = verdict(&output, Some(&stock)).problems;
    assert!(matches!(&problems[..], [only] if only.vaddr == Some(entry.0)));
}

#[test]
fn a_lost_damaged_or_newer_record_never_passes() {
    let workshop = Workshop::new();
    let [_, output] = pair(&workshop, &workshop.build("program", "stray.c"));
    for (old, new) in [("harden-ch", "h_"), ("edit 1", "edit 2"), ("; code", "; x")] {
        let changed = replaced(&output, old.as_bytes(), new.as_bytes());
        assert_eq!(failed_checks(&changed, None), [Check::Record], "{new}");
    }
    let newer = Subject {
        bytes: &replaced(&output, b"changes 1", b"changes 2"),
        stock: None,
        runtime: None,
    };
    assert!(matches!(verify(newer), Err(Error::Version)));
}

#[test]
fn damaged_outputs_never_panic() {
    let workshop = Workshop::new();
    let program = workshop.build(
        "program",
        "tables.c stray.c -Wl,-z,noseparate-code,-z,muldefs",
    );
    let [stock, output] = pair(&workshop, &program);
    let used: Vec<_> = (0..output.len()).filter(|&at| output[at] != 0).collect();
    let mut state = 1u64;
    for _ in 0..5000 {
        let mut bytes = output.clone();
        for _ in 0..4 {
            state = state
                .wrapping_mul(6364136223846793005)
                .wrapping_add(1442695040888963407);
            let at = used[(state >> 33) as usize % used.len()];
            match state >> 30 & 3 {
                0 => bytes[at..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
                1 => bytes[at] = b"0123456789abcdef"[(state >> 22) as usize % 16],
                _ => bytes[at] = (state >> 22) as u8,
            }
        }
        for (bytes, stock) in [(&bytes, &stock), (&output, &bytes)] {
            drop(verify(Subject {
                bytes,
                stock: Some(stock),
                runtime: None,
            }));
        }
    }
}
