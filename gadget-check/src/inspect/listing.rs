//! The lines of disassembly that go with a sequence.

use std::io;

use serde::{Serialize, Serializer};

use crate::code::Code;
use crate::xed::{self, Instruction};

/// Outside code, a listing has this many bytes before the sequence, and instructions from it on.
const BYTES_BEFORE: u64 = 8;
const INSTRUCTIONS_AFTER: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Line {
    pub vaddr: u64,
    #[serde(serialize_with = "as_hex")]
    pub bytes: Vec<u8>,
    /// Intel syntax, or empty for bytes that are not decoded.
    pub text: String,
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn as_hex<S: Serializer>(bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&hex(bytes))
}

pub(super) fn of_instructions(instructions: &[Instruction]) -> Vec<Line> {
    let line = |instruction: &Instruction| Line {
        vaddr: instruction.address(),
        bytes: instruction.bytes().to_vec(),
        text: instruction.to_string(),
    };
    instructions.iter().map(line).collect()
}

/// For bytes that the program does not run: what a jump to the sequence would.
pub(super) fn of_bytes(code: &Code, vaddr: u64) -> io::Result<Vec<Line>> {
    let raw = |vaddr, bytes| Line {
        vaddr,
        bytes,
        text: String::new(),
    };
    let start = (vaddr.saturating_sub(BYTES_BEFORE)).max(code.region_start(vaddr));
    let mut lines = Vec::new();
    if start < vaddr {
        lines.push(raw(start, code.read(start..vaddr)?));
    }
    let after = code.read(vaddr..vaddr + (INSTRUCTIONS_AFTER * xed::MAX_LENGTH) as u64)?;
    let decoded: Vec<_> = xed::sweep(&after, vaddr).take(INSTRUCTIONS_AFTER).collect();
    if decoded.is_empty() {
        lines.push(raw(vaddr, after));
    }
    lines.extend(of_instructions(&decoded));
    Ok(lines)
}
