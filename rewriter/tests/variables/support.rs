//! Builds programs in a folder that lasts for one test, and moves their variables.

use std::fs;
use std::ops::Range;
use std::process::Command;

use harden_analysis::plan::variables::{Evidence, Variables, plan};
use harden_cfg::Cfg;
use harden_elf::{Editor, Image, Symbol, Vaddr, abi};
use harden_gadget_check::verify::{Check, Subject, verify};
use harden_rewriter::domain::variables::apply;

pub type Bytes = (bool, Range<u64>);

pub struct Workshop(tempfile::TempDir);

pub struct Program<'a> {
    workshop: &'a Workshop,
    pub image: Image,
    /// From before it was stripped.
    symbols: Vec<Symbol>,
}

impl Workshop {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Returns standard output.
    pub fn shell(&self, command: &str) -> String {
        let mut shell = Command::new("timeout");
        shell.args(["60", "sh", "-ec", command]);
        let output = shell.current_dir(self.0.path()).output().unwrap();
        assert!(output.status.success(), "{command}: {output:?}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    pub fn build(&self, compiler: &str, source: &str) -> Program<'_> {
        let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/variables/fixtures");
        self.shell(&format!("{compiler} -w '{fixtures}/{source}' -o built"));
        let image = self.open("built");
        Program {
            workshop: self,
            symbols: image.static_symbols().to_vec(),
            image,
        }
    }

    fn open(&self, name: &str) -> Image {
        Image::open(&self.0.path().join(name)).unwrap()
    }
}

fn bytes(symbol: &Symbol) -> Bytes {
    let start = symbol.value.0;
    (symbol.kind == abi::STT_TLS, start..start + symbol.size)
}

impl Program<'_> {
    pub fn path(&self) -> &str {
        self.image.path().to_str().unwrap()
    }

    pub fn run(&self) -> String {
        self.workshop.shell(self.path())
    }

    fn derive(&self, name: &str, command: &str) -> Self {
        self.workshop.shell(command);
        Self {
            workshop: self.workshop,
            image: self.workshop.open(name),
            symbols: self.symbols.clone(),
        }
    }

    pub fn stripped(&self) -> Self {
        self.derive("stripped", &format!("strip {} -o stripped", self.path()))
    }

    pub fn variable(&self, name: &str) -> Bytes {
        let is_named = |own: &&Symbol| own.name.split('@').next() == Some(name);
        bytes(self.symbols.iter().find(is_named).expect(name))
    }

    /// Of each variable that is named `v_*`.
    pub fn first_bytes(&self) -> Vec<Bytes> {
        let marked = self.symbols.iter().filter(|own| own.name.starts_with("v_"));
        marked
            .map(bytes)
            .map(|(local, all)| (local, all.start..all.start + 1))
            .collect()
    }

    pub fn plan(&self, secret: &[Bytes], touches: &[(Vaddr, bool, Range<u64>)]) -> Variables {
        let evidence = Evidence {
            secret: secret.to_vec(),
            touches: touches.to_vec(),
        };
        plan(&self.image, &Cfg::recover(&self.image).unwrap(), &evidence)
    }

    /// Also checks that the result verifies.
    pub fn rewrite(&self, variables: &Variables) -> Self {
        let mut editor = Editor::new(&self.image).unwrap();
        apply(&mut editor, &self.image, variables).unwrap();
        let bytes = editor.finish().unwrap();
        assert_eq!(self.problems(&bytes), []);
        // A child writes the program, since another test's fork could hold it open here.
        fs::write(self.workshop.0.path().join("staged"), bytes).unwrap();
        self.derive("moved", "install staged moved")
    }

    /// What `verify` finds in a file made from this one, but for the C library's own sequences.
    pub fn problems(&self, bytes: &[u8]) -> Vec<(Check, Option<u64>)> {
        let subject = Subject {
            bytes,
            stock: Some(self.image.bytes()),
            runtime: None,
        };
        let problems = verify(subject).unwrap().problems.into_iter();
        let problems = problems.filter(|own| own.check != Check::Sequence);
        problems.map(|own| (own.check, own.vaddr)).collect()
    }
}
