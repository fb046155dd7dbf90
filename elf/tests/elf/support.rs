//! Builds inputs in a scratch folder, and runs tools on outputs.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use harden_elf::{Access, Editor, Image, Symbol, Vaddr};

pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    /// Runs a shell command in the folder, with `$FIXTURES` set, and returns what it printed.
    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", command])
            .current_dir(self.path(""))
            .env("FIXTURES", fixtures)
            .env_remove("LD_LIBRARY_PATH");
        let output = shell.output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(
            output.status.success(),
            "`{command}` ended with {}:\n{text}",
            output.status
        );
        text
    }

    /// Compiles C text to `name`.
    #[track_caller]
    pub fn gcc(&self, name: &str, source: &str, flags: &str) -> Image {
        fs::write(self.path("source.c"), source).unwrap();
        self.run(&format!(
            "mkdir -p $(dirname {name}); gcc -O1 source.c -o {name} {flags}"
        ));
        self.open(name)
    }

    pub fn open(&self, name: &str) -> Image {
        Image::open(&self.path(name)).unwrap()
    }

    /// Writes an executable file. A child makes it, since a file that this process has open for
    /// writing cannot be run while another test's fork holds the descriptor.
    #[track_caller]
    pub fn save(&self, name: &str, editor: Editor) -> Image {
        fs::write(self.path("staged"), editor.finish().unwrap()).unwrap();
        self.run(&format!("install -D staged {name}"));
        self.open(name)
    }

    /// The linter's messages, without the numbers that an edit changes.
    fn lint(&self, file: &Path) -> BTreeSet<String> {
        let report = self.run(&format!(
            "eu-elflint --gnu-ld --quiet {} || [ $? = 1 ]",
            file.display()
        ));
        report
            .lines()
            .map(|line| line.replace(|c: char| c.is_ascii_digit() || c == ' ', ""))
            .collect()
    }

    /// Checks that an output adds no lint, and that `command` prints `expected`, also after each strip.
    #[track_caller]
    pub fn check(&self, input: &Image, output: &Image, command: &str, expected: &str) {
        let known = self.lint(input.path());
        let added: Vec<_> = self
            .lint(output.path())
            .difference(&known)
            .cloned()
            .collect();
        assert!(added.is_empty(), "{output:?} adds {added:#?}");
        assert_eq!(self.run(command), expected);
        if output.sections().is_empty() {
            return;
        }
        let file = output.path().display();
        self.run(&format!("cp {file} unstripped"));
        for strip in ["strip", "eu-strip"] {
            assert_eq!(self.run(&format!("{strip} {file}")), "", "{strip} warns");
            assert_eq!(self.run(command), expected, "after {strip}");
            let stripped = Image::open(output.path()).unwrap();
            assert_eq!(
                stripped.version_note(""),
                output.version_note(""),
                "after {strip}"
            );
            self.run(&format!("cp unstripped {file}"));
        }
    }
}

#[track_caller]
pub fn symbol<'a>(symbols: &'a [Symbol], name: &str) -> &'a Symbol {
    symbols
        .iter()
        .find(|symbol| symbol.name == name)
        .expect(name)
}

/// A `jmp` (0xe9) or `call` (0xe8).
pub fn branch(opcode: u8, from: Vaddr, to: Vaddr) -> Vec<u8> {
    [&[opcode][..], &((to - (from + 5)) as u32).to_le_bytes()].concat()
}

/// Adds a function that returns a constant.
pub fn add_constant(editor: &mut Editor, value: u32) -> Vaddr {
    let code = editor
        .add_section(".harden.text", Access::Execute, 6, 16)
        .unwrap();
    editor
        .patch(code, &[&[0xb8][..], &value.to_le_bytes(), &[0xc3]].concat())
        .unwrap();
    editor.add_leaf_unwind(code..code + 6).unwrap();
    code
}

pub fn gadgets(image: &Image) -> usize {
    harden_gadget_check::scan_elf(image.bytes()).unwrap().len()
}
