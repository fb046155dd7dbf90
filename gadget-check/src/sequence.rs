//! The byte patterns of the two instructions.

use std::fmt;

use serde::Serialize;

/// The bytes that make a sequence.
pub const LENGTH: usize = 3;
/// How each instruction starts. A prefix does not matter, since a jump can skip it.
pub(crate) const OPENINGS: [[u8; 2]; 2] = [[0x0f, 0x01], [0x0f, 0xae]];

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

pub(crate) fn classify(code: &[u8]) -> Option<Kind> {
    match code {
        [0x0f, 0x01, 0xef, ..] => Some(Kind::Wrpkru),
        // `0F AE /5` is XRSTOR with a memory operand, and LFENCE with a register.
        [0x0f, 0xae, 0x28..=0x2f | 0x68..=0x6f | 0xa8..=0xaf, ..] => Some(Kind::Xrstor),
        _ => None,
    }
}
