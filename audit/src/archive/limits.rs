//! What keeps a small hostile archive from using up the machine.

use std::cell::Cell;
use std::io::{self, Read};

/// Limits for each archive on disk.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The bytes that it may unpack to, summed over every level of compression.
    pub unpacked: u64,
    /// How many archives and compressions may lie one inside another.
    pub depth: u32,
}

/// The bytes that may still be read. Once overdrawn, it stays so.
pub(super) struct Allowance(Cell<Option<u64>>);

impl Allowance {
    pub fn new(bytes: u64) -> Self {
        Self(Cell::new(Some(bytes)))
    }

    pub fn renew(&self, bytes: u64) {
        self.0.set(Some(bytes));
    }

    pub fn is_overdrawn(&self) -> bool {
        self.0.get().is_none()
    }

    pub fn spend(&self, bytes: u64) -> io::Result<()> {
        self.0
            .set(self.0.get().and_then(|left| left.checked_sub(bytes)));
        if self.is_overdrawn() {
            return Err(io::Error::other("a header is too large, or is only zeroes"));
        }
        Ok(())
    }

    /// Fails now if spending this much would fail later.
    pub fn expect(&self, bytes: u64) -> io::Result<()> {
        match self.0.get() {
            Some(left) if bytes <= left => Ok(()),
            _ => self.spend(bytes),
        }
    }

    pub fn meter<R: Read>(&self, inner: R) -> Metered<'_, R> {
        Metered {
            inner,
            allowance: self,
        }
    }
}

pub(super) struct Metered<'a, R> {
    inner: R,
    allowance: &'a Allowance,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.allowance.spend(count as u64).map(|()| count)
    }
}
