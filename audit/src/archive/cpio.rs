//! The "new ASCII" cpio format, of RPM payloads and initial RAM disks.

use std::io::{self, BufRead, BufReader, Read};

use super::compression::skip_padding;
use super::{Level, Unpacker, number, skip};

const HEADER: usize = 110;
// Each field is eight hexadecimal digits, at these offsets.
const MODE: usize = 14;
const FILE_SIZE: usize = 54;
const NAME_SIZE: usize = 94;
const FILE_TYPE: u64 = 0o170_000;
const REGULAR_FILE: u64 = 0o100_000;
const TRAILER: &[u8] = b"TRAILER!!!";

pub(super) fn is_header(head: &[u8]) -> bool {
    (head.starts_with(b"070701") || head.starts_with(b"070702"))
        && (head.get(..HEADER)).is_some_and(|fields| fields.iter().all(u8::is_ascii_hexdigit))
}

pub(super) fn read(unpacker: &mut Unpacker, level: &Level, input: &mut dyn Read) -> io::Result<()> {
    let mut input = BufReader::new(input);
    let padding = |length: u64| length.next_multiple_of(4) - length;
    loop {
        let mut header = [0; HEADER];
        input.read_exact(&mut header)?;
        let field = |offset: usize| number(&header[offset..][..8], 16);
        let (name_size, size) = (field(NAME_SIZE)?, field(FILE_SIZE)?);
        if !is_header(&header) || name_size > harden_limits::MEMBER_PATH.most {
            return Err(io::Error::other("a cpio header is not valid"));
        }
        let mut name = vec![0; name_size as usize];
        input.read_exact(&mut name)?;
        skip(&mut input, padding(HEADER as u64 + name_size))?;
        let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
        if name == TRAILER {
            if !skip_padding(&mut input)? {
                return Ok(());
            }
            // An initial RAM disk is several archives in a row, of which the last is compressed.
            if input.fill_buf()?.starts_with(b"0") {
                continue;
            }
            return unpacker.payload(level, &mut input);
        }
        if field(MODE)? & FILE_TYPE == REGULAR_FILE {
            unpacker.member(&level.member(name), size, &mut input, Unpacker::file)?;
        } else {
            skip(&mut input, size)?;
        }
        skip(&mut input, padding(size))?;
    }
}
