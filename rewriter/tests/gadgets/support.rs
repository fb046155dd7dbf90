//! Builds, rewrites and runs programs in a folder that lasts for one test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use harden_elf::{Image, Vaddr};
use harden_gadget_check::verify::{Subject, Verdict, verify};
use harden_rewriter::gadgets::{Fix, Remedy, remove_gadgets};

pub struct Workshop(tempfile::TempDir);

impl Workshop {
    pub fn new() -> Workshop {
        Workshop(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `arguments` are gcc's, with sources relative to `fixtures/`.
    pub fn build(&self, name: &str, arguments: &str) -> PathBuf {
        let mut gcc = Command::new("gcc");
        gcc.current_dir(fixtures())
            .arg("-O2")
            .args(arguments.split_whitespace());
        succeed(gcc.arg("-o").arg(self.path(name)));
        self.path(name)
    }

    /// Also checks that the result verifies, and that a second pass changes nothing.
    pub fn rewrite(&self, input: &Path, name: &str) -> (PathBuf, Vec<Fix>) {
        let result = remove_gadgets(&Image::open(input).unwrap()).unwrap_or_else(|e| panic!("{e}"));
        let output = self.install(name, &result.bytes);
        let image = Image::open(&output).unwrap();
        let guarded = result
            .fixes
            .iter()
            .filter(|fix| fix.remedy == Remedy::Guarded)
            .count();
        assert_eq!(sequences(&image).len(), guarded, "{}", input.display());
        let problems = verdict(&result.bytes, Some(&fs::read(input).unwrap())).problems;
        assert!(problems.is_empty(), "{}: {problems:#?}", input.display());
        let again = remove_gadgets(&image).unwrap();
        assert!(again.fixes.is_empty() && again.bytes == result.bytes);
        (output, result.fixes)
    }

    /// A child process writes the program. Were it written here, another test's fork could hold
    /// it open, and running it would fail with ETXTBSY.
    pub fn install(&self, name: &str, bytes: &[u8]) -> PathBuf {
        fs::write(self.path("staged"), bytes).unwrap();
        succeed(
            Command::new("install")
                .arg(self.path("staged"))
                .arg(self.path(name)),
        );
        self.path(name)
    }

    /// Rewrites `program`, and checks that both versions succeed and print the same.
    pub fn rewrite_and_compare(&self, program: &Path) -> (PathBuf, Vec<Fix>) {
        let (output, fixes) = self.rewrite(program, "rewritten");
        let [before, after] = [program, &output].map(|path| succeed(&mut Command::new(path)));
        for (before, after) in before.lines().zip(after.lines()) {
            assert_eq!(before, after, "{}", program.display());
        }
        assert_eq!(before.len(), after.len());
        (output, fixes)
    }
}

pub fn fixtures() -> &'static Path {
    Path::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/gadgets/fixtures"
    ))
}

/// Returns standard output.
pub fn succeed(command: &mut Command) -> String {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    assert!(
        status.success(),
        "{command:?}: {status}\n{}",
        String::from_utf8_lossy(&stderr)
    );
    String::from_utf8_lossy(&stdout).into_owned()
}

pub fn refusal(program: &Path) -> String {
    let error = remove_gadgets(&Image::open(program).unwrap())
        .map(|done| done.fixes)
        .unwrap_err();
    let message = error.to_string();
    assert!(
        message.contains(program.to_str().unwrap()) && message.contains(" at 0x"),
        "{message}"
    );
    message
}

pub fn symbol(image: &Image, name: &str) -> Vaddr {
    image
        .static_symbols()
        .iter()
        .find(|symbol| symbol.name == name)
        .expect(name)
        .value
}

pub fn verdict(bytes: &[u8], stock: Option<&[u8]>) -> Verdict {
    let subject = Subject {
        bytes,
        stock,
        runtime: None,
    };
    verify(subject).unwrap()
}

/// What the independent checker finds, safe or not.
pub fn sequences(image: &Image) -> Vec<Vaddr> {
    let findings = harden_gadget_check::scan_elf(image.bytes()).unwrap();
    findings
        .iter()
        .map(|finding| Vaddr(finding.vaddr))
        .collect()
}
