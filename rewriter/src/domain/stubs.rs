//! The code that leads from a library into the runtime's gate.
//!
//! ```text
//! stub:   mov  r11, [links.level_offset]      ; only for a hot function: a caller that has
//!         cmp  byte fs:[r11], level           ;   the right domains open goes straight on
//!         je   function                       ;   (`jne` with level 0, if either will do)
//!         mov  r11d, number
//!         jmp  shared
//! shared: jmp  [links.gate]
//! ```
//!
//! A stub is entered as a function is, so r11 and the flags are free.

use std::ops::Range;

use anyhow::{Result, anyhow};
use harden_analysis::plan::Change;
use harden_elf::{Access, Editor, Vaddr};
use harden_runtime::{
    LEVEL_CONNECTION, LEVEL_LONG_TERM, LEVEL_OUTSIDE, LINK_GATE, LINK_LEVEL_OFFSET,
};

use crate::mover::INT3;

pub const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const JE: [u8; 2] = [0x0f, 0x84];
const JNE: [u8; 2] = [0x0f, 0x85];
/// A hot stub then lies within one cache line.
const HOT_ALIGNMENT: usize = 32;

pub struct Request {
    /// Indirect branches may land on it.
    pub has_landing_pad: bool,
    /// The function, if calls that need no gate should skip the runtime.
    pub hot: Option<Vaddr>,
    pub change: Change,
}

#[derive(Clone, Copy)]
pub struct Stub {
    pub start: Vaddr,
    pub size: u64,
}

/// The bytes of an instruction at `at` that is `opcode` and then the distance to `target`.
pub fn relative(at: Vaddr, opcode: &[u8], target: Vaddr) -> Result<Vec<u8>> {
    let next = at.0 + opcode.len() as u64 + 4;
    let distance = i32::try_from(target.0.wrapping_sub(next) as i64)
        .map_err(|_| anyhow!("{target} is more than 2 GB from the instruction at {at}"))?;
    Ok([opcode, &distance.to_le_bytes()].concat())
}

struct Code {
    start: Vaddr,
    bytes: Vec<u8>,
}

impl Code {
    fn here(&self) -> Vaddr {
        self.start + self.bytes.len() as u64
    }

    fn relative(&mut self, opcode: &[u8], target: Vaddr) -> Result<()> {
        self.bytes.extend(relative(self.here(), opcode, target)?);
        Ok(())
    }
}

fn assemble(
    requests: &[Request],
    first_number: u32,
    start: Vaddr,
    links: Vaddr,
) -> Result<(Vec<u8>, Vec<Stub>)> {
    let mut code = Code {
        start,
        bytes: Vec::new(),
    };
    let mut stubs = Vec::new();
    code.relative(&[0xff, 0x25], links + LINK_GATE)?;
    for (request, number) in requests.iter().zip(first_number..) {
        if request.hot.is_some() {
            let aligned = code.bytes.len().next_multiple_of(HOT_ALIGNMENT);
            code.bytes.resize(aligned, INT3);
        }
        let stub = code.here();
        if request.has_landing_pad {
            code.bytes.extend(ENDBR64);
        }
        if let Some(function) = request.hot {
            let (level, condition) = match request.change {
                Change::Keep => (LEVEL_OUTSIDE, JNE),
                Change::Raise => (LEVEL_LONG_TERM, JE),
                Change::Lower => (LEVEL_CONNECTION, JE),
            };
            code.relative(&[0x4c, 0x8b, 0x1d], links + LINK_LEVEL_OFFSET)?;
            code.bytes.extend([0x64, 0x41, 0x80, 0x3b, level]);
            code.relative(&condition, function)?;
        }
        code.bytes.extend([0x41, 0xbb]);
        code.bytes.extend(number.to_le_bytes());
        code.relative(&[0xe9], start)?;
        stubs.push(Stub {
            start: stub,
            size: code.here() - stub,
        });
    }
    Ok((code.bytes, stubs))
}

/// Returns where all the code lies, too. The stubs' gates are numbered in the order of the requests.
pub fn add(
    editor: &mut Editor,
    requests: &[Request],
    first_number: u32,
    links: Vaddr,
) -> Result<(Range<Vaddr>, Vec<Stub>)> {
    // No instruction's size depends on where it lies, so any place will do for measuring.
    let size = assemble(requests, first_number, links, links)?.0.len() as u64;
    let start = editor.add_section(".harden.text", Access::Execute, size, HOT_ALIGNMENT as u64)?;
    let (code, stubs) = assemble(requests, first_number, start, links)?;
    editor.patch(start, &code)?;
    editor.add_leaf_unwind(start..start + size)?;
    Ok((start..start + size, stubs))
}
