//! Reads a user's file, which may be a pipe, a device or a terabyte of holes.

use std::fs::{self, File, FileType};
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use crate::{Exceeded, Limit};

/// The caller knows the file's name and adds it.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("is {0}, not a regular file; check the path")]
    NotAFile(&'static str),
    #[error(transparent)]
    TooLarge(#[from] Exceeded),
}

fn refuse(kind: FileType) -> ReadError {
    ReadError::NotAFile(match kind {
        _ if kind.is_dir() => "a directory",
        _ if kind.is_fifo() => "a pipe (FIFO)",
        _ if kind.is_socket() => "a socket",
        _ => "a device",
    })
}

/// Opening a pipe would otherwise wait for its writer.
fn open_at_once(path: &Path) -> io::Result<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    File::options().read(true).custom_flags(flags).open(path)
}

fn wait_for_data(file: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and this only clears its O_NONBLOCK.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, 0) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Opens a regular file, and nothing else.
pub fn open(path: &Path) -> Result<File, ReadError> {
    let regular = |kind: FileType| kind.is_file().then_some(()).ok_or_else(|| refuse(kind));
    // Opening a device can have effects, so look first. The path may then lead elsewhere.
    regular(fs::metadata(path)?.file_type())?;
    let file = open_at_once(path)?;
    regular(file.metadata()?.file_type())?;
    Ok(file)
}

/// `start`, which has been read from `file`, and all that follows it.
pub fn read_rest(file: &File, mut start: Vec<u8>, limit: Limit) -> Result<Vec<u8>, ReadError> {
    let size = file.metadata()?.len();
    limit.check(size)?;
    let left = (size as usize).saturating_sub(start.len());
    (start.try_reserve_exact(left)).map_err(|_| io::Error::from(ErrorKind::OutOfMemory))?;
    // A pipe states no size, and a file may grow.
    file.take(limit.most + 1).read_to_end(&mut start)?;
    limit.check(start.len())?;
    Ok(start)
}

/// A whole regular file.
pub fn read(path: &Path, limit: Limit) -> Result<Vec<u8>, ReadError> {
    read_rest(&open(path)?, Vec::new(), limit)
}

/// As [`read`], for what is needed only once. That may also come from a pipe which has a writer, as
/// a shell's `<(command)` does, or from the terminal.
pub fn read_stream(path: &Path, limit: Limit) -> Result<Vec<u8>, ReadError> {
    let kind = fs::metadata(path)?.file_type();
    let is_typed =
        io::stdin().is_terminal() && ["/dev/stdin", "/dev/tty"].map(Path::new).contains(&path);
    if !kind.is_fifo() && !is_typed {
        return read(path, limit);
    }
    let file = open_at_once(path)?;
    wait_for_data(&file)?;
    // Without a writer, a pipe is at its end.
    match read_rest(&file, Vec::new(), limit)? {
        bytes if bytes.is_empty() && kind.is_fifo() => {
            Err(ReadError::NotAFile("a pipe (FIFO) that nothing writes to"))
        }
        bytes => Ok(bytes),
    }
}
