//! What can go wrong with a file, in words that name the fix.

use std::io;
use std::path::{Path, PathBuf};

use harden_limits::{Exceeded, ReadError};

/// A failure, and the file that it is about.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", printable(&path.to_string_lossy()))]
pub struct Error {
    pub path: PathBuf,
    pub cause: Cause,
}

impl Error {
    pub(crate) fn new(path: &Path, cause: Cause) -> Self {
        Self {
            path: path.to_owned(),
            cause,
        }
    }
}

/// Why a file cannot be read, resolved or edited.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    #[error("no such file; check the path")]
    Missing,
    #[error("cannot be read: {0}; check the path and its permissions")]
    Unreadable(io::Error),
    #[error("is {0}, not a regular file; name an executable or a shared library")]
    NotAFile(&'static str),
    #[error("the file is empty; name an executable or a shared library")]
    Empty,
    #[error("is a script, not an ELF file; name the program that it starts, or its interpreter ({})", printable(.0))]
    Script(String),
    #[error("not an ELF file; name an x86-64 Linux executable or shared library")]
    NotElf,
    #[error(
        "truncated: the file ends at byte {size}, before the end of {part}; copy or install it again"
    )]
    Truncated { part: &'static str, size: usize },
    #[error("unsupported architecture: built for {0}; use a 64-bit x86-64 Linux build")]
    Foreign(String),
    #[error("is a relocatable object; link it, and name the executable or shared library")]
    Relocatable,
    #[error("is a core dump; name the program that produced it")]
    Core,
    #[error("holds only debug information; name the program that it belongs to")]
    DebugOnly,
    #[error("corrupt ELF file: {0}; rebuild or reinstall it")]
    Corrupt(String),
    #[error(transparent)]
    TooLarge(#[from] Exceeded),
    #[error("needs the library {}, which was not found; install it, or add its folder to LD_LIBRARY_PATH", printable(.0))]
    MissingLibrary(String),
    #[error("needs the program interpreter {}, which was not found; install the C library that it was built for", printable(.0))]
    MissingInterpreter(String),
    #[error("is not a folder; give --sysroot an unpacked package or image")]
    NotASysroot,
    #[error("cannot be rewritten: {0}")]
    CannotEdit(String),
}

impl From<ReadError> for Cause {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Io(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Self::Missing,
                _ => Self::Unreadable(error),
            },
            ReadError::NotAFile(kind) => Self::NotAFile(kind),
            ReadError::TooLarge(limit) => Self::TooLarge(limit),
        }
    }
}

impl Cause {
    pub(crate) fn corrupt(what: impl Into<String>) -> Self {
        Self::Corrupt(what.into())
    }
}

/// Escapes what could drive a terminal, reorder a line or hide in it, for names from outside.
pub fn printable(name: &str) -> String {
    let mut text = String::with_capacity(name.len());
    for c in name.chars() {
        if c.is_control() || !c.is_ascii() && c.escape_debug().len() > 1 {
            text.extend(c.escape_default());
        } else {
            text.push(c);
        }
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_cannot_drive_a_terminal() {
        let name = "é'\\\x1b[2J\n\u{9b}\u{61c}\u{200b}\u{200f}\u{2028}\u{202e}\u{2069}";
        assert_eq!(
            super::printable(name),
            r"é'\\u{1b}[2J\n\u{9b}\u{61c}\u{200b}\u{200f}\u{2028}\u{202e}\u{2069}"
        );
    }
}
