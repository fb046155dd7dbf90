//! Keeps the bytes that an edit replaces in the edited file, for `harden verify`.
//!
//! Each edit adds one version note, since notes survive `strip` and need no section headers. The
//! originals are the very sequences that must not be executable, and a note may share a page with
//! code, so they are written as text. `docs/formats.md` describes the format.

use std::ops::Range;

use harden_elf::{Editor, Error, Image, Vaddr};

const PREFIX: &str = "harden-changes 1";

#[derive(Clone, Default)]
pub(crate) struct Record {
    entries: Vec<String>,
}

impl Record {
    /// Whole instructions, whose replacement must do the same.
    pub fn code(&mut self, at: Vaddr, original: &[u8], has_red_zone: bool) {
        self.bytes(if has_red_zone { "code" } else { "go" }, at, original);
    }

    /// A `pkey_alloc` system call that now fails.
    pub fn no_keys(&mut self, at: Vaddr, original: &[u8]) {
        self.bytes("nokeys", at, original);
    }

    /// Bytes that nothing runs or reads any more.
    pub fn filler(&mut self, at: Vaddr, original: &[u8]) {
        self.bytes("filler", at, original);
    }

    /// Data that is now read at `copy`.
    pub fn data(&mut self, region: &Range<Vaddr>, copy: Vaddr) {
        self.numbers("data", &[region.start, region.end, copy]);
    }

    /// A word of moved data that holds a distance to code, and so differs in the copy.
    pub fn distance(&mut self, at: Vaddr) {
        self.numbers("distance", &[at]);
    }

    /// A wrapper of the library's pool, and the ordinary one that some of its calls now go to.
    pub fn unpooled(&mut self, pooled: Vaddr, ordinary: Vaddr) {
        self.numbers("unpooled", &[pooled, ordinary]);
    }

    /// The code that the edit adds for the instructions that it moves.
    pub fn stubs(&mut self, range: Range<Vaddr>) {
        self.numbers("stubs", &[range.start, range.end]);
    }

    /// Bytes that a jump to checked code replaces.
    pub fn entrance(&mut self, at: Vaddr, original: &[u8]) {
        self.bytes("entrance", at, original);
    }

    /// The checked copies of the file's functions.
    pub fn copies(&mut self, range: Range<Vaddr>) {
        self.numbers("copies", &[range.start, range.end]);
    }

    fn bytes(&mut self, kind: &str, at: Vaddr, bytes: &[u8]) {
        let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        self.entries.push(format!("{kind} {:x} {digits}", at.0));
    }

    fn numbers(&mut self, kind: &str, numbers: &[Vaddr]) {
        let fields: String = numbers.iter().map(|at| format!(" {:x}", at.0)).collect();
        self.entries.push(format!("{kind}{fields}"));
    }

    /// Adds the note after those that `image` already has. An empty record needs none.
    pub fn write(&self, image: &Image, editor: &mut Editor) -> Result<(), Error> {
        if self.entries.is_empty() {
            return Ok(());
        }
        let heading = |edit| format!("{PREFIX} edit {edit}; ");
        let mut edit = 1;
        while image.version_note(&heading(edit)).is_some() {
            edit += 1;
        }
        editor.add_version_note(&(heading(edit) + &self.entries.join("; ")))
    }
}
