//! Tells formats apart by their first bytes. Names say little: an image's layers are named by hash.

use std::io::{self, Read};

/// One tar header.
const HEAD: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Bzip2,
    Gzip,
    Lzip,
    Lzma,
    Xz,
    Zstd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Elf,
    Compressed(Compression),
    Tar,
    Cpio,
    Deb,
    Rpm,
    /// An archive that may hold programs, in a format that is not read.
    Unsupported(&'static str),
    /// Starts with zeroes, as an empty tar archive does.
    Blank,
    Other,
}

pub(crate) fn read_head(reader: &mut dyn Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::with_capacity(HEAD);
    reader.take(HEAD as u64).read_to_end(&mut head)?;
    Ok(head)
}

impl Format {
    pub fn of(head: &[u8]) -> Self {
        use Compression::*;
        let starts = |magic: &[u8]| head.starts_with(magic);
        match head {
            [0x7f, b'E', b'L', b'F', ..] => Self::Elf,
            // A tar archive starts with a file's name, which may look like any magic number.
            _ if is_tar_header(head) => Self::Tar,
            [0x1f, 0x8b, 8, ..] => Self::Compressed(Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Compressed(Xz),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Self::Compressed(Zstd)
            }
            [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => Self::Compressed(Bzip2),
            [b'L', b'Z', b'I', b'P', 1, ..] => Self::Compressed(Lzip),
            [0xed, 0xab, 0xee, 0xdb, ..] => Self::Rpm,
            _ if is_lzma_header(head) => Self::Compressed(Lzma),
            _ if starts(b"!<arch>\ndebian-binary") => Self::Deb,
            _ if super::cpio::is_header(head) => Self::Cpio,
            _ if starts(b"07070X") => Self::Unsupported("RPM's cpio for large files"),
            _ if starts(b"PK\x03\x04") => Self::Unsupported("zip"),
            _ if starts(b"7z\xbc\xaf\x27\x1c") => Self::Unsupported("7z"),
            _ if starts(b"Rar!\x1a\x07") => Self::Unsupported("RAR"),
            _ if starts(b"hsqs") => Self::Unsupported("SquashFS"),
            _ if starts(b"\x04\x22\x4d\x18") => Self::Unsupported("LZ4"),
            _ if starts(b"\x89LZO\0") => Self::Unsupported("lzop"),
            _ if starts(b"\x1f\x9d\x90") => Self::Unsupported("compress"),
            _ if head == [0; HEAD] => Self::Blank,
            _ => Self::Other,
        }
    }
}

/// The oldest tar format has no magic number, only a checksum.
fn is_tar_header(head: &[u8]) -> bool {
    if head.len() != HEAD {
        return false;
    }
    let header = tar::Header::from_byte_slice(head);
    let has_magic = header.as_ustar().is_some() || header.as_gnu().is_some();
    has_magic
        || header.cksum().is_ok_and(|stated| {
            let mut copy = header.clone();
            copy.set_cksum();
            copy.cksum().is_ok_and(|actual| actual == stated)
        })
}

/// The format has no magic number either: the usual properties, a dictionary size that is a power
/// of two, an unknown or sane length, and the zero that starts the data.
fn is_lzma_header(head: &[u8]) -> bool {
    let Some(&[0x5d, 0, 0, low, high, ref length @ .., 0]) = head.first_chunk::<14>() else {
        return false;
    };
    let length = u64::from_le_bytes(*length);
    u16::from_le_bytes([low, high]).is_power_of_two()
        && (length == u64::MAX || (1..1 << 40).contains(&length))
}
