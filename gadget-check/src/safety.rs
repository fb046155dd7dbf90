//! The uses of each instruction that give nothing to a jump which lands on it.
//!
//! The attacker chooses every register, so only what comes after the instruction can be a proof.

use std::io;

use crate::code::Code;
use crate::sequence::{self, Kind};
use crate::xed::{self, Instruction};

/// Longer than any check, with the code that it leads to.
const WINDOW: u64 = 48;
const UD2: [u8; 2] = [0x0f, 0x0b];
const HLT: u8 = 0xf4;
const SYS_EXIT: u8 = 60;
const SYS_EXIT_GROUP: u8 = 231;
// Conditions, as the low four bits of a jump's opcode. The lowest bit inverts one.
const IF_NO_CARRY: u8 = 3;
const IF_EQUAL: u8 = 4;

/// Why a sequence is safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// A WRPKRU that traps unless it wrote the value that these two words of memory describe.
    Harden([u64; 2]),
    /// A WRPKRU whose value is compared with a constant.
    Erim,
    /// An XRSTOR that traps if it was asked to load PKRU.
    GuardedXrstor,
}

impl Proof {
    pub fn name(self) -> &'static str {
        match self {
            Self::Harden(_) => "harden",
            Self::Erim => "erim",
            Self::GuardedXrstor => "guarded-xrstor",
        }
    }
}

pub(crate) fn prove(code: &Code, vaddr: u64, kind: Kind) -> io::Result<Option<Proof>> {
    let bytes = code.read(vaddr..vaddr + WINDOW)?;
    Ok(match kind {
        Kind::Wrpkru => match harden_gate(&bytes, vaddr) {
            Some(operands) => Some(Proof::Harden(operands)),
            None => is_erim_gate(code, &bytes, vaddr)?.then_some(Proof::Erim),
        },
        Kind::Xrstor => is_guarded(code, &bytes, vaddr)?.then_some(Proof::GuardedXrstor),
    })
}

/// `wrpkru; and eax, [rip + mask]; cmp eax, [rip + expected]; je 1f; ud2; 1:`
fn harden_gate(bytes: &[u8], vaddr: u64) -> Option<[u64; 2]> {
    let mut after = xed::sweep(bytes, vaddr).skip(1);
    let mut operand = |opening: [u8; 2]| {
        let instruction = after.next().filter(|i| i.bytes().starts_with(&opening))?;
        instruction.rip_target()
    };
    let operands = [operand([0x23, 0x05])?, operand([0x3b, 0x05])?];
    (after.next()?.bytes() == [0x74, 0x02] && after.next()?.bytes() == UD2).then_some(operands)
}

/// `wrpkru; cmp eax, VALUE`, and on a mismatch either death or another try with that value.
fn is_erim_gate(code: &Code, bytes: &[u8], vaddr: u64) -> io::Result<bool> {
    let mut after = xed::sweep(bytes, vaddr).skip(1);
    let value = match after.next().as_ref().map(Instruction::bytes) {
        Some(&[0x3d, a, b, c, d] | &[0x81, 0xf8, a, b, c, d]) => [a, b, c, d],
        Some(&[0x83, 0xf8, small]) => i32::from(small as i8).to_le_bytes(),
        _ => return Ok(false),
    };
    // A gate that insists on opening every key is the very thing to find.
    let opens_all = value == [0; 4];
    match after.next().and_then(|jump| path_unless(IF_EQUAL, &jump)) {
        Some(mismatch) if !opens_all => {
            Ok(is_fatal(code, mismatch)? || writes_again(code, mismatch, vaddr, value)?)
        }
        _ => Ok(false),
    }
}

/// XRSTOR loads PKRU only if bit 9 of eax is set, and leaves eax as it was.
fn is_guarded(code: &Code, bytes: &[u8], vaddr: u64) -> io::Result<bool> {
    let mut after = xed::sweep(bytes, vaddr).skip(1);
    let if_clear = match after.next().as_ref().map(Instruction::bytes) {
        Some([0xa9, 0x00, 0x02, 0x00, 0x00]) => IF_EQUAL, // test eax, 0x200
        Some([0x0f, 0xba, 0xe0, 9]) => IF_NO_CARRY,       // bt eax, 9
        _ => return Ok(false),
    };
    let if_set = after.next().and_then(|jump| path_unless(if_clear, &jump));
    if_set.map_or(Ok(false), |path| is_fatal(code, path))
}

/// Where control goes if `condition` is false, given a jump on it or on its inverse.
fn path_unless(condition: u8, jump: &Instruction) -> Option<u64> {
    let tested = match *jump.bytes() {
        [opcode @ 0x70..=0x7f, _] | [0x0f, opcode @ 0x80..=0x8f, ..] => opcode & 0xf,
        _ => return None,
    };
    match tested ^ condition {
        0 => Some(jump.end()),
        1 => jump.branch_target(),
        _ => None,
    }
}

/// Whether the code here traps or exits, and does nothing else.
fn is_fatal(code: &Code, vaddr: u64) -> io::Result<bool> {
    let bytes = code.read(vaddr..vaddr.saturating_add(WINDOW))?;
    let mut call = None;
    for instruction in xed::sweep(&bytes, vaddr) {
        match *instruction.bytes() {
            [0x0f, 0x0b] | [HLT] => return Ok(true),
            [0x0f, 0x05] => return Ok(matches!(call, Some(SYS_EXIT | SYS_EXIT_GROUP))),
            [0xb8, number, 0, 0, 0] | [0x48, 0xc7, 0xc0, number, 0, 0, 0] => call = Some(number),
            // The exit status, in edi.
            [0xbf, ..] | [0x48, 0xc7, 0xc7, ..] | [0x31, 0xff] | [0x48, 0x31, 0xff] => {}
            _ => break,
        }
    }
    Ok(false)
}

/// Whether the code from `start` to the WRPKRU only sets up its operands, with `value` in eax.
fn writes_again(code: &Code, start: u64, wrpkru: u64, value: [u8; 4]) -> io::Result<bool> {
    if wrpkru.wrapping_sub(start) > WINDOW {
        return Ok(false);
    }
    let bytes = code.read(start..wrpkru + sequence::LENGTH as u64)?;
    let mut has_value = false;
    for instruction in xed::sweep(&bytes, start) {
        match instruction.bytes() {
            _ if instruction.address() == wrpkru => return Ok(has_value),
            [0xb8, constant @ ..] => has_value = constant == value,
            // Zero in ecx or edx.
            [0x31 | 0x33, 0xc9 | 0xd2] | [0xb9 | 0xba, 0, 0, 0, 0] => {}
            _ => break,
        }
    }
    Ok(false)
}
