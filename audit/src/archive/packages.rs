//! The wrappers that Debian and RPM packages put around their archives.

use std::io::{self, ErrorKind, Read};

use super::member::Member;
use super::{Level, Unpacker, number, skip};

const AR_MAGIC: u64 = 8;
const AR_HEADER: usize = 60;
const RPM_LEAD: u64 = 96;
const RPM_INDEX_ENTRY: u64 = 16;

/// An `ar` archive. Its `data.tar` is the package's root, and is left out of paths.
pub(super) fn deb(unpacker: &mut Unpacker, level: &Level, input: &mut dyn Read) -> io::Result<()> {
    skip(input, AR_MAGIC)?;
    let mut has_data = false;
    loop {
        let mut header = Vec::new();
        input.take(AR_HEADER as u64).read_to_end(&mut header)?;
        if header.is_empty() && has_data {
            return Ok(());
        } else if header.len() < AR_HEADER {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let name = header[..16].trim_ascii_end();
        let name = name.strip_suffix(b"/").unwrap_or(name);
        let size = number(&header[48..58], 10)?;
        if name.starts_with(b"data.tar") {
            has_data = true;
            let mut data = Member::new(input, size);
            unpacker.payload(level, &mut data)?;
            data.finish()?;
        } else {
            unpacker.member(&level.member(name), size, input, Unpacker::file)?;
        }
        // Some tools leave out the last member's padding.
        io::copy(&mut input.take(size % 2), &mut io::sink())?;
    }
}

/// A lead, a signature that is padded to eight bytes, a header, and the payload.
pub(super) fn rpm(unpacker: &mut Unpacker, level: &Level, input: &mut dyn Read) -> io::Result<()> {
    skip(input, RPM_LEAD)?;
    for alignment in [8, 1] {
        let mut start = [0; 16];
        input.read_exact(&mut start)?;
        let [0x8e, 0xad, 0xe8, _, _, _, _, _, a, b, c, d, e, f, g, h] = start else {
            return Err(io::Error::other("an RPM header is not valid"));
        };
        let [entries, data] =
            [[a, b, c, d], [e, f, g, h]].map(|n| u64::from(u32::from_be_bytes(n)));
        skip(
            input,
            (entries * RPM_INDEX_ENTRY + data).next_multiple_of(alignment),
        )?;
    }
    unpacker.payload(level, input)
}
