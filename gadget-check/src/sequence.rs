//! The byte patterns of the two instructions, and of the safe use of each.

use std::fmt;

use serde::Serialize;

/// The first byte of both instructions. A prefix does not matter, since a jump can skip it.
pub(crate) const ESCAPE: u8 = 0x0f;

/// An instruction that writes PKRU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Wrpkru,
    Xrstor,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Wrpkru => "WRPKRU",
            Self::Xrstor => "XRSTOR",
        })
    }
}

pub(crate) fn classify(mut code: impl Iterator<Item = u8>) -> Option<Kind> {
    match [code.next()?, code.next()?, code.next()?] {
        [ESCAPE, 0x01, 0xef] => Some(Kind::Wrpkru),
        // `0F AE /5` is XRSTOR with a memory operand, and LFENCE with a register.
        [ESCAPE, 0xae, 0x28..=0x2f | 0x68..=0x6f | 0xa8..=0xaf] => Some(Kind::Xrstor),
        _ => None,
    }
}

/// Each instruction of a gate: its fixed bytes, and the length of the displacement after them.
const GATE: [(&[u8], usize); 5] = [
    (&[0x0f, 0x01, 0xef], 0), // wrpkru
    (&[0x23, 0x05], 4),       // and eax, [rip + mask]
    (&[0x3b, 0x05], 4),       // cmp eax, [rip + expected]
    (&[0x74, 0x02], 0),       // je past the trap
    (&[0x0f, 0x0b], 0),       // ud2
];

/// XRSTOR loads PKRU only if bit 9 of eax is set, and this traps right afterwards if it was.
const GUARDED_XRSTOR: [u8; 12] = [
    0x0f, 0xae, 0x29, // xrstor [rcx]
    0xa9, 0x00, 0x02, 0x00, 0x00, // test eax, 0x200
    0x74, 0x02, // jz past the trap
    0x0f, 0x0b, // ud2
];

pub(crate) fn is_safe(kind: Kind, code: impl Iterator<Item = u8>) -> bool {
    match kind {
        Kind::Wrpkru => is_gate(code),
        Kind::Xrstor => code.take(GUARDED_XRSTOR.len()).eq(GUARDED_XRSTOR),
    }
}

fn is_gate(mut code: impl Iterator<Item = u8>) -> bool {
    GATE.iter().all(|&(fixed, displacement)| {
        fixed.iter().all(|&byte| code.next() == Some(byte))
            && code.by_ref().take(displacement).count() == displacement
    })
}
