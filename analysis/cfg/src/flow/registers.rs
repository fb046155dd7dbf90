//! Sets of registers and flags.

use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

use iced_x86::Register;

use crate::liveness::STATUS_FLAGS;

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
    /// The six status flags, as [`iced_x86::RflagsBits`].
    pub flags: u32,
}

pub(super) const RAX: u16 = 1;
pub(super) const RSP: u16 = 1 << 4;
pub(super) const R10_R11: u16 = 0b11 << 10;
/// rbx, rsp, rbp and r12 to r15.
pub(super) const CALLEE_SAVED: u16 = 0xf038;
/// rdi, rsi, rdx, rcx, r8 and r9.
pub(super) const ARGUMENTS: [u16; 6] = [1 << 7, 1 << 6, 1 << 2, 1 << 1, 1 << 8, 1 << 9];
pub(super) const VECTOR_ARGUMENTS: u32 = 0xff;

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

    pub(super) const fn general(general: u16) -> Registers {
        Registers {
            general,
            ..Registers::NONE
        }
    }

    pub(super) const fn flags(flags: u32) -> Registers {
        Registers {
            flags,
            ..Registers::NONE
        }
    }

    /// These vector registers, at every width.
    pub(super) const fn vectors(set: u32) -> Registers {
        Registers {
            xmm: set,
            ymm: set,
            zmm: set,
            ..Registers::NONE
        }
    }

    /// The parts that `register` overlaps.
    pub(super) fn of(register: Register) -> Registers {
        if register.is_gpr() {
            return Registers::general(1 << register.full_register().number());
        }
        if !register.is_vector_register() {
            return Registers::NONE;
        }
        let part = |size| u32::from(register.size() >= size) << register.number();
        Registers {
            xmm: part(16),
            ymm: part(32),
            zmm: part(64),
            ..Registers::NONE
        }
    }

    /// Only what lies above bit 127 of vector registers.
    pub(super) const fn upper(self) -> Registers {
        Registers {
            ymm: self.ymm,
            zmm: self.zmm,
            ..Registers::NONE
        }
    }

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
