//! The rewriter's side of `mask/layout.h`, which explains these.

pub const BASE: u64 = 0x7fff_fc00_0000;
pub const DISTANCE: i64 = 0x4000_0800;

/// Where masks come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Generator {
    #[default]
    Aes,
    Xorshift,
    Rdrand,
}

impl Generator {
    /// As `--mask-generator` takes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Aes => "aes",
            Self::Xorshift => "xorshift",
            Self::Rdrand => "rdrand",
        }
    }
}

/// Distances from the thread pointer.
pub const PAD_16: i64 = 0x180;
pub const PAD_KEY: i64 = 0x190;
pub const PAD_32: i64 = 0x1a0;
pub const PAD_64: i64 = 0x1c0;
pub const STEP_KEY: i64 = 0x200;

pub const SPILL_DEPTH: i64 = 2048;

/// Offsets in a masked file's page of links.
pub const LINK_ALONE: u64 = 0;
pub const LINK_CALL: u64 = 8;
pub const LINK_CALL_KEEPING: u64 = 16;
pub const LINK_STOP: u64 = 24;
pub const LINK_FRESH: u64 = 32;
pub const LINK_COPY: u64 = 40;
pub const LINK_FILL: u64 = 48;
pub const LINK_JUMP: u64 = 56;
pub const LINK_LOAD: u64 = 64;
pub const LINK_STORE: u64 = 128;
pub const LINK_ACQUIRE: u64 = 192;
pub const LINK_RELEASE: u64 = 256;

pub const STOP_INSTRUCTION: u32 = 0;
pub const STOP_JUMP: u32 = 1;
pub const STOP_SYSTEM_CALL: u32 = 2;

/// How the note of a masked file begins; the format's version follows.
pub const NOTE_PREFIX: &str = "harden-mask ";

/// The note of a file whose `struct mask_image` is at `address`.
pub fn note(address: u64) -> String {
    format!("{NOTE_PREFIX}1 at {address:x}")
}

/// The bytes of a `struct mask_call`.
pub fn call_mark(stack_words: u8, registers: u8, vectors: bool) -> [u8; 7] {
    let arguments = registers | u8::from(vectors) << 3;
    [0x0f, 0x1f, 0x80, stack_words, arguments, b'm', b'k']
}
