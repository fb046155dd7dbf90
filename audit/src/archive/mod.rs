//! Audits what an archive holds, as a stream.
//!
//! Nothing is unpacked under its own name, so no name or link in an archive can lead anywhere. An
//! ELF member is held in memory or, if it is large, in a temporary file that has no name.

mod compression;
mod cpio;
mod format;
mod limits;
mod member;
mod packages;
mod tarball;

use std::io::{self, ErrorKind, Read, Write};

use harden_gadget_check::{FileSource, inspect};
use harden_limits::{ARCHIVE_FINDINGS, Exceeded, MEMBER_PATH};

pub(crate) use format::{Format, read_head};
pub use limits::Limits;

use crate::entry::{Entry, Origin};
use crate::{Options, names};
use limits::Allowance;
use member::Member;

const LARGEST_IN_MEMORY: u64 = 8 << 20;

/// What a stream turned out to be.
pub(crate) enum Outcome {
    /// An ELF file or an archive, whose entries have been emitted.
    Read,
    Unsupported(&'static str),
    Other,
    /// The cause and the fix.
    Failed(String),
}

/// A failure that is not damage, and whose text already has the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

fn refuse(text: String) -> io::Error {
    io::Error::other(Refusal(text))
}

fn exceeded(limit: Exceeded) -> io::Error {
    refuse(limit.to_string())
}

fn explain(error: &io::Error) -> String {
    match error.kind() {
        _ if error.get_ref().is_some_and(|inner| inner.is::<Refusal>()) => error.to_string(),
        ErrorKind::UnexpectedEof => "the archive is cut short; fetch or build it again".into(),
        _ => format!("cannot be unpacked ({error}); fetch or build it again"),
    }
}

pub(crate) fn unopened(origin: Origin, format: &str) -> Entry {
    let reason = format!("{format} is not opened; unpack it to audit what it holds");
    Entry::skipped(origin, reason)
}

pub(crate) fn audit(
    origin: &Origin,
    should_be_archive: bool,
    input: &mut dyn Read,
    options: &Options,
    emit: &mut dyn FnMut(Entry),
) -> Outcome {
    let allowance = Allowance::new(options.limits.unpacked);
    let mut unpacker = Unpacker {
        options,
        allowance: &allowance,
        emit,
        reported: 0,
    };
    let level = Level {
        origin: origin.clone(),
        depth: 0,
        should_be_archive,
    };
    match unpacker.stream(&level, input) {
        _ if allowance.is_overdrawn() => Outcome::Failed(format!(
            "unpacks to more than the size limit of {} bytes; if you trust it, raise --max-unpacked",
            options.limits.unpacked
        )),
        Err(error) => Outcome::Failed(explain(&error)),
        Ok(outcome) => outcome,
    }
}

/// A stream, and how many archives and compressions lie around it.
#[derive(Clone)]
struct Level {
    origin: Origin,
    depth: u32,
    /// If so, zeroes at its start are an empty or a damaged tar archive, and not some other file.
    should_be_archive: bool,
}

impl Level {
    fn member(&self, name: &[u8]) -> Self {
        let name = names::from_bytes(name);
        let parts: Vec<_> = (name.split('/').filter(|part| !matches!(*part, "" | "."))).collect();
        let relative = parts.join("/");
        let outer = &self.origin;
        let origin = Origin {
            path: format!("{}!/{relative}", outer.path),
            package: (outer.package.clone()).or_else(|| Some(outer.file_name().to_owned())),
            relative,
            on_disk: outer.on_disk,
        };
        Self {
            origin,
            depth: self.depth,
            should_be_archive: false,
        }
    }

    fn as_package(&self) -> Self {
        let mut level = self.clone();
        level.origin.package = Some(self.origin.file_name().to_owned());
        level
    }
}

struct Unpacker<'a> {
    options: &'a Options,
    allowance: &'a Allowance,
    emit: &'a mut dyn FnMut(Entry),
    /// Entries and their findings. Each takes memory in the ledger, and few bytes in an archive.
    reported: usize,
}

impl Unpacker<'_> {
    fn emit(&mut self, entry: Entry) {
        self.reported += 1 + entry.findings.len() + entry.hazards.len();
        (self.emit)(entry);
    }

    fn stream(&mut self, level: &Level, input: &mut dyn Read) -> io::Result<Outcome> {
        let head = read_head(input)?;
        let input = &mut head.as_slice().chain(input);
        match Format::of(&head) {
            Format::Other => return Ok(Outcome::Other),
            Format::Blank if !level.should_be_archive => return Ok(Outcome::Other),
            Format::Unsupported(name) => return Ok(Outcome::Unsupported(name)),
            Format::Compressed(compression) => {
                let inner = self.deeper(level)?;
                let decoder = compression::decoder(compression, input)?;
                return self.stream(&inner, &mut self.allowance.meter(decoder));
            }
            Format::Elf => self.elf(&level.origin, input)?,
            Format::Tar | Format::Blank => tarball::read(self, &self.deeper(level)?, input)?,
            Format::Cpio => cpio::read(self, &self.deeper(level)?, input)?,
            Format::Deb => packages::deb(self, &self.deeper(level)?.as_package(), input)?,
            Format::Rpm => packages::rpm(self, &self.deeper(level)?.as_package(), input)?,
        }
        Ok(Outcome::Read)
    }

    fn deeper(&self, level: &Level) -> io::Result<Level> {
        let limit = self.options.limits.depth;
        if level.depth >= limit {
            return Err(refuse(format!(
                "is nested deeper than the limit of {limit}; if you trust it, raise --max-depth"
            )));
        }
        Ok(Level {
            depth: level.depth + 1,
            ..level.clone()
        })
    }

    /// A stream that must be an archive.
    fn payload(&mut self, level: &Level, input: &mut dyn Read) -> io::Result<()> {
        let level = Level {
            should_be_archive: true,
            ..level.clone()
        };
        match self.stream(&level, input)? {
            Outcome::Read => Ok(()),
            Outcome::Unsupported(name) => Err(refuse(format!(
                "its contents are in a format that is not read, {name}; \
                 unpack it, and audit the folder"
            ))),
            _ => Err(io::Error::other("its contents are in no known format")),
        }
    }

    /// A stream that may be anything.
    fn file(&mut self, level: &Level, input: &mut dyn Read) -> io::Result<()> {
        if let Outcome::Unsupported(name) = self.stream(level, input)? {
            self.emit(unopened(level.origin.clone(), name));
        }
        Ok(())
    }

    /// Gives the next `size` bytes of `archive` to `visit`. Only damage to the archive itself is an
    /// error; a bad member gets an entry, and the rest is still read.
    fn member(
        &mut self,
        level: &Level,
        size: u64,
        archive: &mut dyn Read,
        visit: impl FnOnce(&mut Self, &Level, &mut dyn Read) -> io::Result<()>,
    ) -> io::Result<()> {
        MEMBER_PATH
            .check(level.origin.path.len())
            .map_err(exceeded)?;
        self.allowance.expect(size)?;
        let mut member = Member::new(archive, size);
        let is_wanted = size > 0 && !self.options.exclusions.cover(&level.origin);
        let visited = is_wanted.then(|| visit(self, level, &mut member));
        self.allowance.spend(0)?;
        ARCHIVE_FINDINGS.check(self.reported).map_err(exceeded)?;
        member.finish()?;
        if let Some(Err(error)) = visited {
            self.emit(Entry::error(level.origin.clone(), explain(&error)));
        }
        Ok(())
    }

    fn elf(&mut self, origin: &Origin, input: &mut dyn Read) -> io::Result<()> {
        let mut bytes = Vec::new();
        input.take(LARGEST_IN_MEMORY).read_to_end(&mut bytes)?;
        let result = if (bytes.len() as u64) < LARGEST_IN_MEMORY {
            inspect::elf(&bytes.as_slice())
        } else {
            inspect::elf(&spill(bytes, input)?)
        };
        self.emit(Entry::of(origin.clone(), result));
        Ok(())
    }
}

/// A temporary file with `buffer` and the rest of `input` in it.
fn spill(mut buffer: Vec<u8>, input: &mut dyn Read) -> io::Result<FileSource> {
    let no_room = |error| {
        refuse(format!(
            "cannot be held in a temporary file ({error}); set TMPDIR to a folder with room"
        ))
    };
    let mut file = tempfile::tempfile().map_err(no_room)?;
    let mut size = 0;
    while !buffer.is_empty() {
        file.write_all(&buffer).map_err(no_room)?;
        size += buffer.len() as u64;
        buffer.clear();
        input.take(LARGEST_IN_MEMORY).read_to_end(&mut buffer)?;
    }
    Ok(FileSource { file, size })
}

fn skip(input: &mut dyn Read, length: u64) -> io::Result<()> {
    Member::new(input, length).finish()
}

/// A number in a header, as text that may be padded with spaces.
fn number(field: &[u8], radix: u32) -> io::Result<u64> {
    let text = str::from_utf8(field.trim_ascii()).ok();
    text.and_then(|text| u64::from_str_radix(text, radix).ok())
        .ok_or_else(|| io::Error::other("a size in a header is not a number"))
}
