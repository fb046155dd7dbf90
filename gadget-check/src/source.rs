//! Where the bytes come from. A scan reads only the parts that it needs, so a file of any size
//! costs the same memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use harden_limits::AUDITED_TABLE_BYTES;
use object::read::{ReadCache, ReadCacheOps, ReadRef};

/// Bytes that can be read at any offset.
pub trait Source {
    fn size(&self) -> u64;
    /// Fills all of `buffer`, or fails.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
}

impl Source for &[u8] {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut rest = self.get(offset as usize..).unwrap_or_default();
        io::Read::read_exact(&mut rest, buffer)
    }
}

/// An open file, with the size that it had when it was opened.
pub struct FileSource {
    pub file: File,
    pub size: u64,
}

impl Source for FileSource {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }
}

/// A source as `object` reads it: each table is fetched when first asked for, and then kept.
pub(crate) struct Tables<'a>(ReadCache<Cursor<'a>>);

pub(crate) fn tables(source: &dyn Source) -> Tables<'_> {
    Tables(ReadCache::new(Cursor {
        source,
        position: 0,
    }))
}

impl<'a> ReadRef<'a> for &'a Tables<'_> {
    fn len(self) -> Result<u64, ()> {
        self.0.len()
    }

    /// A file with holes can hold a table of any size, at no cost to whoever made it.
    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        if size > AUDITED_TABLE_BYTES {
            return Err(());
        }
        self.0.read_bytes_at(offset, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.0.read_bytes_at_until(range, delimiter)
    }
}

struct Cursor<'a> {
    source: &'a dyn Source,
    position: u64,
}

impl ReadCacheOps for Cursor<'_> {
    fn len(&mut self) -> Result<u64, ()> {
        Ok(self.source.size())
    }

    fn seek(&mut self, position: u64) -> Result<u64, ()> {
        self.position = position;
        Ok(position)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ()> {
        let left = self.source.size().saturating_sub(self.position);
        let length = buffer.len().min(left as usize);
        self.read_exact(&mut buffer[..length]).map(|()| length)
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ()> {
        self.source.read_at(self.position, buffer).map_err(drop)?;
        self.position += buffer.len() as u64;
        Ok(())
    }
}
