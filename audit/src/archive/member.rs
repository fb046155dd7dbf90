//! The bytes of one file inside an archive.

use std::io::{self, ErrorKind, Read};

/// Reads exactly a member's size. It remembers a failure of the archive, so that the damage is
/// reported once, for the archive, and not again for whatever was reading the member.
pub(super) struct Member<'a> {
    archive: &'a mut dyn Read,
    left: u64,
    failure: Option<io::Error>,
}

impl<'a> Member<'a> {
    pub fn new(archive: &'a mut dyn Read, size: u64) -> Self {
        Self {
            archive,
            left: size,
            failure: None,
        }
    }

    /// Passes over what is left, and says whether the archive held the whole member.
    pub fn finish(mut self) -> io::Result<()> {
        let drained = io::copy(&mut self, &mut io::sink());
        self.failure.map_or(drained.map(drop), Err)
    }
}

impl Read for Member<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(self.left as usize);
        if wanted == 0 {
            return Ok(0);
        }
        if self.failure.is_none() {
            match self.archive.read(&mut buffer[..wanted]) {
                Ok(0) => self.failure = Some(ErrorKind::UnexpectedEof.into()),
                Ok(count) => {
                    self.left -= count as u64;
                    return Ok(count);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                Err(error) => self.failure = Some(error),
            }
        }
        Err(io::Error::other("the enclosing archive is damaged"))
    }
}
