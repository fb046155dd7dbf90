//! Compares the resolver with what the real loader does.

use std::path::{Path, PathBuf};

use harden_elf::{Image, find_library, resolve_with};

use crate::support::Scratch;

const MAIN: &str = "int main(void) { return 0; }";

/// Resolves a program, and checks the files and their order against the loader's own listing.
#[track_caller]
fn agree(scratch: &Scratch, program: &Path, library_path: &str) -> Vec<PathBuf> {
    // This is what ldd does, except that the program is started as it would really be.
    let listing = scratch.run(&format!(
        "LD_LIBRARY_PATH='{library_path}' LD_TRACE_LOADED_OBJECTS=1 {}",
        program.display()
    ));
    let paths = listing
        .lines()
        .filter_map(|line| line.split_whitespace().rfind(|word| word.starts_with('/')));
    let expected: Vec<_> = paths
        .map(|path| Path::new(path).canonicalize().unwrap())
        .collect();
    let libraries = resolve_with(&Image::open(program).unwrap(), library_path).unwrap();
    let found: Vec<_> = libraries
        .iter()
        .map(|library| library.image.path().canonicalize().unwrap())
        .collect();
    assert_eq!(found, expected);
    found
}

fn link(scratch: &Scratch, name: &str, flags: &str) -> Image {
    let shared = if name.ends_with(".so") {
        "-shared -fPIC"
    } else {
        ""
    };
    scratch.gcc(name, MAIN, &format!("{shared} -Wl,--no-as-needed {flags}"))
}

#[test]
fn system_programs() {
    for program in [
        "/bin/ls",
        "/usr/bin/openssl",
        "/usr/bin/curl",
        "/usr/bin/gdb",
    ] {
        assert!(agree(&Scratch::new(), Path::new(program), "").len() > 2);
    }
}

#[test]
fn rpath_comes_before_the_environment_and_runpath_after() {
    let scratch = Scratch::new();
    link(&scratch, "own/liba.so", "");
    link(&scratch, "env/liba.so", "");
    for (tags, winner) in [("disable", "own/liba.so"), ("enable", "env/liba.so")] {
        let program = link(
            &scratch,
            "main",
            &format!("-Lown -la -Wl,--{tags}-new-dtags,-rpath,'$ORIGIN/own'"),
        );
        assert_eq!(
            agree(&scratch, program.path(), "/nowhere;$ORIGIN/env")[0],
            scratch.path(winner)
        );
    }
}

#[test]
fn rpath_is_inherited_and_runpath_is_not() {
    let scratch = Scratch::new();
    link(&scratch, "lib/libb.so", "");
    link(&scratch, "lib/liba.so", "-Llib -lb");
    let flags =
        |tags| format!("-Llib -la -Wl,-rpath-link,lib,--{tags}-new-dtags,-rpath,'$ORIGIN/lib'");
    let inherited = link(&scratch, "main", &flags("disable"));
    assert!(agree(&scratch, inherited.path(), "").contains(&scratch.path("lib/libb.so")));

    let message = resolve_with(&link(&scratch, "main", &flags("enable")), "")
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("liba.so: needs the library libb.so")
            && message.contains("LD_LIBRARY_PATH"),
        "{message}"
    );
}

#[test]
fn origin_follows_a_link_to_the_program() {
    let scratch = Scratch::new();
    link(&scratch, "app/lib/liba.so", "");
    link(
        &scratch,
        "app/bin/main",
        "-Lapp/lib -la -Wl,-rpath,'$ORIGIN/../lib'",
    );
    scratch.run("ln -s app/bin/main link");
    assert_eq!(
        agree(&scratch, &scratch.path("link"), "")[0],
        scratch.path("app/lib/liba.so")
    );
    assert!(
        find_library(&scratch.open("link"), "liba.so")
            .unwrap()
            .is_some()
    );
    assert!(
        find_library(&scratch.open("link"), "libabsent.so")
            .unwrap()
            .is_none()
    );
}

#[test]
fn tokens_and_processor_subfolders() {
    let scratch = Scratch::new();
    link(&scratch, "liba.so", "");
    scratch.run(
        "for folder in lib lib64 lib/x86_64-linux-gnu x86_64 haswell caps caps/glibc-hwcaps/x86-64-v2 \
            caps/glibc-hwcaps/x86-64-v3 caps/glibc-hwcaps/x86-64-v4 legacy legacy/tls legacy/x86_64
        do install -D liba.so $folder/liba.so; done",
    );
    for folder in ["$LIB", "${PLATFORM}", "caps", "legacy"] {
        let program = link(
            &scratch,
            "main",
            &format!("-L. -la -Wl,-rpath,'$ORIGIN/{folder}'"),
        );
        agree(&scratch, program.path(), "");
    }
}

#[test]
fn files_for_other_machines_are_passed_over() {
    let scratch = Scratch::new();
    link(&scratch, "good/liba.so", "");
    scratch.run(
        r"change() { install -D good/liba.so $1/liba.so; printf $3 | dd of=$1/liba.so bs=1 seek=$2 conv=notrunc; }
        change arm 18 '\267'; change narrow 4 '\1'",
    );
    let program = link(&scratch, "main", "-Lgood -la");
    assert_eq!(
        agree(
            &scratch,
            program.path(),
            "$ORIGIN/arm:$ORIGIN/narrow:$ORIGIN/good"
        )[0],
        scratch.path("good/liba.so")
    );
}

#[test]
fn a_loaded_soname_or_file_is_not_loaded_again() {
    let scratch = Scratch::new();
    link(&scratch, "liba.so", "");
    link(&scratch, "bundled/liba.so", "");
    scratch.run("ln -s libb.so libalias.so");
    link(&scratch, "libb.so", "");
    let bundled = scratch.path("bundled/liba.so");
    let program = link(
        &scratch,
        "main",
        &format!(
            "{} -L. -la -lb -lalias -Wl,-rpath,'$ORIGIN'",
            bundled.display()
        ),
    );
    link(&scratch, "bundled/liba.so", "-Wl,-soname,liba.so");
    let found = agree(&scratch, program.path(), "");
    assert_eq!(found[..2], [bundled, scratch.path("libb.so")]);
    assert_eq!(found.len(), 4);
}

#[test]
fn default_folders_can_be_ruled_out() {
    let scratch = Scratch::new();
    let program = link(&scratch, "main", "-Wl,-z,nodefaultlib");
    assert!(scratch.run("./main || true").contains("libc.so.6"));
    assert!(
        resolve_with(&program, "")
            .unwrap_err()
            .to_string()
            .contains("libc.so.6")
    );
}

#[test]
fn a_static_program_needs_nothing_and_a_missing_interpreter_is_named() {
    let scratch = Scratch::new();
    assert!(
        resolve_with(&link(&scratch, "static", "-static"), "")
            .unwrap()
            .is_empty()
    );
    let program = link(&scratch, "main", "-Wl,--dynamic-linker,/nowhere/ld.so");
    assert!(
        resolve_with(&program, "")
            .unwrap_err()
            .to_string()
            .contains("interpreter /nowhere/ld.so")
    );
}
