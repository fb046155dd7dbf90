//! Real WRPKRU and XRSTOR instructions, and unwinding through moved code.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use harden_elf::Image;
use harden_rewriter::gadgets::Remedy;

use crate::support::{Workshop, fixtures, refusal, sequences, succeed, symbol};

const KEYS: &str = "keys.c -mpku -mxsave";
const SIGILL: i32 = 4;

#[test]
fn real_instructions_can_no_longer_change_pkru() {
    let workshop = Workshop::new();
    let program = workshop.build("program", KEYS);
    let (output, fixes) = workshop.rewrite(&program, "rewritten");
    for remedy in [Remedy::Guarded, Remedy::Neutralised] {
        assert!(fixes.iter().any(|fix| fix.remedy == remedy));
    }
    // SAFETY: allocating a key touches no memory, and no page here carries it.
    if unsafe { libc::syscall(libc::SYS_pkey_alloc, 0, 0) } < 0 {
        return eprintln!("skipped: pkey_alloc fails, so this machine has no protection keys");
    }
    let run = |path: &Path, how| succeed(Command::new(path).arg(how));
    for how in ["wrpkru", "xrstor"] {
        assert_eq!(
            [run(&program, how), run(&output, how)],
            ["changed\n", "same\n"]
        );
    }
    let image = Image::open(&output).unwrap();
    let offset = sequences(&image)[0] - symbol(&image, "main");
    let mut jump = Command::new(&output);
    jump.current_dir(workshop.path("")).arg(offset.to_string());
    assert_eq!(jump.status().unwrap().signal(), Some(SIGILL));
}

#[test]
fn exceptions_pass_through_and_out_of_moved_code() {
    for flags in ["", "-static"] {
        let workshop = Workshop::new();
        let program = workshop.build(
            "program",
            &format!("throws.cc -fnon-call-exceptions -lstdc++ {flags}"),
        );
        let (output, _) = workshop.rewrite(&program, "rewritten");
        let printed = succeed(&mut Command::new(output));
        assert_eq!(
            printed, "destroyed\ncaught ef010f\ndestroyed\ncaught b\n",
            "{flags}"
        );
    }
}

#[test]
fn every_instruction_of_a_stub_unwinds() {
    let workshop = Workshop::new();
    let (_, fixes) = workshop
        .rewrite_and_compare(&workshop.build("program", "stepping.c -fno-omit-frame-pointer"));
    let remedies: Vec<_> = fixes.iter().map(|fix| fix.remedy).collect();
    assert_eq!(remedies, [Remedy::Moved, Remedy::Moved, Remedy::Rerouted]);
}

#[test]
fn short_instructions_that_a_computed_jump_may_enter_are_refused() {
    let message =
        refusal(&Workshop::new().build("program", "unprovable.s -Wa,--defsym,COMPUTED_JUMP=1"));
    assert!(message.contains("cannot be moved safely"), "{message}");
}

#[test]
fn go_keeps_its_stack_traces_and_panics() {
    let workshop = Workshop::new();
    let program = workshop.path("program");
    let mut go = Command::new("go");
    succeed(
        go.args(["build", "-ldflags=-s", "-o"])
            .arg(&program)
            .arg(fixtures().join("hashes.go")),
    );
    assert!(workshop.rewrite_and_compare(&program).1.len() >= 2);
}
