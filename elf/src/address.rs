//! Positions in a file and in its memory image, as types that cannot be mixed up.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};

macro_rules! position {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// Arithmetic wraps, as the processor's does, so a value from a damaged file cannot panic.
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl Add<u64> for $name {
            type Output = Self;
            fn add(self, bytes: u64) -> Self {
                Self(self.0.wrapping_add(bytes))
            }
        }

        impl AddAssign<u64> for $name {
            fn add_assign(&mut self, bytes: u64) {
                *self = *self + bytes;
            }
        }

        impl Sub for $name {
            type Output = u64;
            fn sub(self, start: Self) -> u64 {
                self.0.wrapping_sub(start.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!("{:#x}", self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

position! {
    /// A link-time virtual address, before the loader adds its bias.
    Vaddr
}

impl Vaddr {
    pub(crate) fn align_up(self, align: u64) -> Self {
        Self(self.0.next_multiple_of(align.max(1)))
    }

    pub(crate) fn page_start(self) -> Self {
        Self(self.0 - self.0 % crate::PAGE_SIZE)
    }
}

position! {
    /// A distance from the start of a file.
    FileOffset
}
