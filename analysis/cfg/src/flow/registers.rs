//! Sets of registers and flags.

use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

use iced_x86::RflagsBits;

/// Bit `n` stands for the register with iced's number `n`. Mask, x87 and MMX registers are not
/// tracked.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Registers {
    pub general: u16,
    /// Bits 0 to 127 of each vector register.
    pub xmm: u32,
    /// Bits 128 to 255.
    pub ymm: u32,
    /// Bits 256 to 511.
    pub zmm: u32,
    /// The six status flags, as [`RflagsBits`].
    pub flags: u32,
}

pub(crate) const STATUS_FLAGS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::CF
    | RflagsBits::PF;

impl Registers {
    pub const NONE: Registers = Registers {
        general: 0,
        xmm: 0,
        ymm: 0,
        zmm: 0,
        flags: 0,
    };
    pub const ALL: Registers = Registers {
        general: u16::MAX,
        xmm: u32::MAX,
        ymm: u32::MAX,
        zmm: u32::MAX,
        flags: STATUS_FLAGS,
    };

    fn combine(self, other: Registers, by: impl Fn(u32, u32) -> u32) -> Registers {
        Registers {
            general: by(self.general.into(), other.general.into()) as u16,
            xmm: by(self.xmm, other.xmm),
            ymm: by(self.ymm, other.ymm),
            zmm: by(self.zmm, other.zmm),
            flags: by(self.flags, other.flags),
        }
    }
}

impl BitOr for Registers {
    type Output = Registers;

    fn bitor(self, other: Registers) -> Registers {
        self.combine(other, |a, b| a | b)
    }
}

impl BitOrAssign for Registers {
    fn bitor_assign(&mut self, other: Registers) {
        *self = *self | other;
    }
}

impl BitAnd for Registers {
    type Output = Registers;

    fn bitand(self, other: Registers) -> Registers {
        self.combine(other, |a, b| a & b)
    }
}

impl Sub for Registers {
    type Output = Registers;

    fn sub(self, other: Registers) -> Registers {
        self.combine(other, |a, b| a & !b)
    }
}
