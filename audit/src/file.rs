//! Audits one file on disk, or standard input.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use harden_gadget_check::{FileSource, inspect};
use rustix::fs::{Mode, OFlags};

use crate::Options;
use crate::archive::{self, Format, Outcome};
use crate::entry::{Entry, Origin};

pub(crate) const STANDARD_INPUT: &str = "-";
const ARCHIVE_ENDINGS: [&str; 12] = [
    ".deb", ".udeb", ".ddeb", ".rpm", ".tar", ".tgz", ".txz", ".tbz2", ".tar.gz", ".tar.xz",
    ".tar.bz2", ".tar.zst",
];

pub(crate) struct Target {
    pub origin: Origin,
    pub path: PathBuf,
    /// Given on the command line, and so owed an entry whatever it is.
    pub is_named: bool,
}

impl Target {
    fn is_input(&self) -> bool {
        self.is_named && self.path == Path::new(STANDARD_INPUT)
    }

    fn should_be_archive(&self) -> bool {
        let has_ending = |ending: &&str| self.origin.path.ends_with(ending);
        self.is_input() || ARCHIVE_ENDINGS.iter().any(has_ending)
    }

    fn stream(
        &self,
        input: &mut dyn Read,
        options: &Options,
        emit: &mut dyn FnMut(Entry),
    ) -> Outcome {
        archive::audit(&self.origin, self.should_be_archive(), input, options, emit)
    }
}

pub(crate) fn audit(target: Target, options: &Options, emit: &mut dyn FnMut(Entry)) {
    match target.is_input() {
        true => stream(&mut io::stdin().lock(), options, emit),
        false => conclude(target, emit, |target, emit| read(target, options, emit)),
    }
}

/// Audits a file or an archive that can be read only once, under the name of standard input.
pub fn stream(input: &mut dyn Read, options: &Options, mut emit: impl FnMut(Entry)) {
    let target = Target {
        origin: Origin::new(STANDARD_INPUT.into(), STANDARD_INPUT.into()),
        path: STANDARD_INPUT.into(),
        is_named: true,
    };
    conclude(target, &mut emit, |target, emit| {
        Ok(target.stream(input, options, emit))
    });
}

/// Reads a target, and adds an entry for the target itself if it is owed one.
fn conclude(
    target: Target,
    emit: &mut dyn FnMut(Entry),
    read: impl FnOnce(&Target, &mut dyn FnMut(Entry)) -> io::Result<Outcome>,
) {
    let mut entries = 0usize;
    let outcome = read(&target, &mut |entry| {
        entries += 1;
        emit(entry);
    });
    let (is_named, should_be_archive) = (target.is_named, target.should_be_archive());
    let origin = target.origin;
    emit(match outcome {
        Err(error) => unreadable(origin, &error),
        Ok(Outcome::Failed(reason)) => Entry::error(origin, reason),
        Ok(Outcome::Unsupported(name)) if is_named => Entry::error(
            origin,
            format!("{name} is not a format that can be read; unpack it, and audit the folder"),
        ),
        Ok(Outcome::Unsupported(name)) => archive::unopened(origin, name),
        Ok(Outcome::Other) if should_be_archive => Entry::error(
            origin,
            "should be an archive, but is empty or starts like none; fetch or build it again",
        ),
        Ok(_) if entries > 0 || !is_named => return,
        Ok(Outcome::Read) => Entry::skipped(origin, "holds no ELF file to scan"),
        Ok(Outcome::Other) => Entry::skipped(
            origin,
            "not an ELF program, a library or an archive of them",
        ),
    });
}

fn read(target: &Target, options: &Options, emit: &mut dyn FnMut(Entry)) -> io::Result<Outcome> {
    let special = || {
        let reason = "not a regular file or a folder; to audit a stream, pipe it in and name `-`";
        Ok(Outcome::Failed(reason.into()))
    };
    // Opening a device can have effects, and opening a pipe would wait for its writer.
    if target.is_named && !fs::metadata(&target.path)?.is_file() {
        return special();
    }
    let mut flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    flags.set(OFlags::NOFOLLOW, !target.is_named);
    let file = File::from(rustix::fs::open(&target.path, flags, Mode::empty())?);
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return special();
    }
    let head = archive::read_head(&mut &file)?;
    if Format::of(&head) == Format::Elf {
        let size = metadata.len();
        let result = inspect::elf(&FileSource { file, size });
        emit(Entry::of(target.origin.clone(), result));
        return Ok(Outcome::Read);
    }
    let mut whole = head.as_slice().chain(BufReader::new(file));
    Ok(target.stream(&mut whole, options, emit))
}

pub(crate) fn unreadable(origin: Origin, error: &io::Error) -> Entry {
    let fix = match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => "check the path",
        ErrorKind::PermissionDenied => "run as a user who may read it, or pass --exclude",
        _ => "repair it, or pass --exclude",
    };
    Entry::error(origin, format!("cannot be read: {error}; {fix}"))
}
