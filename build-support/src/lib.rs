//! Compiles the C parts for the build scripts.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Cargo's folder for what the running build script makes.
pub fn out_dir() -> PathBuf {
    env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR").into()
}

/// Runs a tool and returns its output, or fails the build and says what the tool `needs`.
pub fn run(command: &mut Command, needs: &str) -> Vec<u8> {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}; install {needs}"));
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{command:?} failed; it needs {needs}\n{messages}"
    );
    output.stdout
}

/// The C and assembly files of a folder, sorted.
pub fn sources(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).expect("the folder of sources exists");
    let mut sources: Vec<PathBuf> = entries
        .map(|entry| entry.expect("the folder is readable").path())
        .filter(|path| path.extension().is_some_and(|end| end == "c" || end == "S"))
        .collect();
    sources.sort();
    sources
}

/// A command that builds the C and assembly files of `folder` into `output` in [`out_dir`], with
/// the flags in the folder's `compile_flags.txt`, which clang-tidy and editors read too.
pub fn compile(folder: impl AsRef<Path>, output: &str) -> Command {
    let folder = folder.as_ref();
    println!("cargo::rerun-if-changed={}", folder.display());
    println!("cargo::rerun-if-env-changed=CC");
    let mut command = Command::new(env::var_os("CC").unwrap_or_else(|| "cc".into()));
    command
        .arg(format!("@{}/compile_flags.txt", folder.display()))
        .args(sources(folder))
        .arg("-o")
        .arg(out_dir().join(output));
    command
}
