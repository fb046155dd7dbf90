//! The code that leads from a library into the runtime's gate.
//!
//! ```text
//! stub:   mov  r11, [links.inside_offset]     ; only for a hot function:
//!         cmp  byte fs:[r11], 0               ;   a caller inside the domain
//!         jne  function                       ;   goes straight on
//!         mov  r11d, number
//!         jmp  shared
//! shared: jmp  [links.gate]
//! ```
//!
//! A stub is entered as a function is, so r11 and the flags are free.

use std::collections::HashMap;

use anyhow::{Result, anyhow};
use harden_analysis::plan::Gate;
use harden_elf::{Access, Editor, Image, Vaddr};
use harden_runtime::{LINK_GATE, LINK_INSIDE_OFFSET};

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const INT3: u8 = 0xcc;
/// A hot stub then lies within one cache line.
const HOT_ALIGNMENT: usize = 32;

/// Where each function's stub starts, and its size.
pub type Stubs = HashMap<Vaddr, (Vaddr, u64)>;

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
    image: &Image,
    gates: &[Gate],
    first_number: u32,
    start: Vaddr,
    links: Vaddr,
) -> Result<(Vec<u8>, Stubs)> {
    let mut code = Code {
        start,
        bytes: Vec::new(),
    };
    let mut stubs = Stubs::new();
    code.relative(&[0xff, 0x25], links + LINK_GATE)?;
    for (gate, number) in gates.iter().zip(first_number..) {
        if gate.hot {
            let aligned = code.bytes.len().next_multiple_of(HOT_ALIGNMENT);
            code.bytes.resize(aligned, INT3);
        }
        let stub = code.here();
        if image.read(gate.entry, ENDBR64.len()) == Some(&ENDBR64) {
            code.bytes.extend(ENDBR64);
        }
        if gate.hot {
            code.relative(&[0x4c, 0x8b, 0x1d], links + LINK_INSIDE_OFFSET)?;
            code.bytes.extend([0x64, 0x41, 0x80, 0x3b, 0x00]);
            code.relative(&[0x0f, 0x85], gate.entry)?;
        }
        code.bytes.extend([0x41, 0xbb]);
        code.bytes.extend(number.to_le_bytes());
        code.relative(&[0xe9], start)?;
        stubs.insert(gate.entry, (stub, code.here() - stub));
    }
    Ok((code.bytes, stubs))
}

pub fn add(
    editor: &mut Editor,
    image: &Image,
    gates: &[Gate],
    first_number: u32,
    links: Vaddr,
) -> Result<Stubs> {
    // No instruction's size depends on where it lies, so any place will do for measuring.
    let size = assemble(image, gates, first_number, links, links)?.0.len() as u64;
    let start = editor.add_section(".harden.text", Access::Execute, size, HOT_ALIGNMENT as u64)?;
    let (code, stubs) = assemble(image, gates, first_number, start, links)?;
    editor.patch(start, &code)?;
    editor.add_leaf_unwind(start..start + size)?;
    Ok(stubs)
}
