//! Assembles one stub, and the unwind rules that go with it.
//!
//! A stub is described as a frame of no size, called from the instruction that it stands for. An
//! unwinder that starts in a stub therefore continues at the original address, with the original
//! function's unwind rules and exception table, so neither needs copying.

use std::ops::Range;

use gimli::X86_64;
use gimli::write::{CallFrameInstruction, Expression};
use harden_elf::Vaddr;
use iced_x86::{Encoder, Instruction, Register};

use super::{NOP, Rules};

/// The state of the original program that an instruction of a stub corresponds to.
#[derive(Debug, Clone)]
pub(crate) enum Place {
    /// A call has just pushed its return address.
    Called,
    Before {
        original: Vaddr,
        /// How far the stub has lowered rsp.
        depth: i32,
        /// The registers that the stub has saved, with their distance below the original rsp.
        saved: Vec<(Register, i32)>,
    },
}

impl Place {
    pub fn before(original: Vaddr) -> Place {
        Place::Before {
            original,
            depth: 0,
            saved: Vec::new(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Stub {
    start: Vaddr,
    bytes: Vec<u8>,
    rules: Rules,
    pub(super) red_zone: i32,
    pub(super) place: Place,
    /// The offsets of its call, if it has one.
    call: Option<Range<u32>>,
    /// The offset of each instruction.
    rows: Vec<(u32, Place)>,
}

impl Stub {
    pub(super) fn new(start: Vaddr, rules: Rules, red_zone: i32) -> Stub {
        Stub {
            start,
            bytes: Vec::new(),
            rules,
            red_zone,
            place: Place::Called,
            call: None,
            rows: Vec::new(),
        }
    }

    pub fn start(&self) -> Vaddr {
        self.start
    }

    pub fn end(&self) -> Vaddr {
        self.start + self.bytes.len() as u64
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn instruction_starts(&self) -> impl Iterator<Item = Vaddr> {
        self.rows.iter().map(|row| self.start + u64::from(row.0))
    }

    /// Then it must be described as a signal's frame. An unwinder knows frames by their stack
    /// pointer, and would otherwise take this one for the function that catches an exception.
    pub fn has_call(&self) -> bool {
        self.call.is_some()
    }

    /// The last instruction is a call.
    pub(super) fn note_call(&mut self) {
        self.call = self.rows.last().map(|row| row.0..self.bytes.len() as u32);
    }

    /// Applies to the instructions that follow.
    pub(super) fn describe(&mut self, place: Place) {
        self.place = place;
    }

    /// Fails when the instruction cannot be encoded here, or would hold a forbidden pattern.
    pub fn emit(&mut self, instruction: Instruction) -> Option<()> {
        self.emit_with(|at| {
            let mut encoder = Encoder::new(64);
            encoder.encode(&instruction, at.0).ok()?;
            Some(encoder.take_buffer())
        })
    }

    pub(super) fn emit_with(&mut self, encode: impl Fn(Vaddr) -> Option<Vec<u8>>) -> Option<()> {
        // A `nop` breaks up a pattern that starts in the previous instruction.
        let (gap, bytes) = [&[][..], &[NOP]].into_iter().find_map(|gap| {
            let bytes = encode(self.end() + gap.len() as u64)?;
            let tail = &self.bytes[self.bytes.len().saturating_sub(self.rules.pattern_len - 1)..];
            self.rules
                .allow(&[tail, gap, &bytes].concat())
                .then_some((gap, bytes))
        })?;
        self.emit_unchecked(gap);
        self.emit_unchecked(&bytes);
        Some(())
    }

    /// Appends one instruction, even a forbidden one.
    pub fn emit_unchecked(&mut self, instruction: &[u8]) {
        if !instruction.is_empty() {
            self.rows
                .push((self.bytes.len() as u32, self.place.clone()));
            self.bytes.extend(instruction);
        }
    }

    /// Keeps what `emit` adds only if it succeeds.
    pub fn attempt(&mut self, emit: impl FnOnce(&mut Stub) -> Option<()>) -> Option<()> {
        let mut trial = self.clone();
        emit(&mut trial)?;
        *self = trial;
        Some(())
    }

    /// The rules by offset, starting from those of a function's entry.
    pub fn unwind_rules(&self) -> Vec<(u32, CallFrameInstruction)> {
        let mut rules = Vec::new();
        let mut were_saved: &[(Register, i32)] = &[];
        for (offset, place) in &self.rows {
            let Place::Before {
                original,
                depth,
                saved,
            } = place
            else {
                continue;
            };
            // Unwinders look up the byte before a return address.
            let resume_from = |offset: u32| {
                let mut resume = Expression::new();
                let distance = (*original + 1) - (self.start + u64::from(offset));
                resume.op_breg(X86_64::RA, distance as i64);
                CallFrameInstruction::ValExpression(X86_64::RA, resume)
            };
            let mut row = vec![
                CallFrameInstruction::CfaOffset(*depth),
                resume_from(*offset),
            ];
            for (register, _) in were_saved.iter().filter(|slot| !saved.contains(slot)) {
                row.push(CallFrameInstruction::Restore(dwarf_number(*register)));
            }
            for (register, below) in saved.iter().filter(|slot| !were_saved.contains(slot)) {
                row.push(CallFrameInstruction::Offset(
                    dwarf_number(*register),
                    -below,
                ));
            }
            were_saved = saved;
            rules.extend(row.into_iter().map(|rule| (*offset, rule)));
            let call = self.call.as_ref().filter(|call| call.start == *offset);
            rules.extend(call.map(|call| (call.start + 1, resume_from(call.end))));
        }
        rules
    }
}

fn dwarf_number(register: Register) -> gimli::Register {
    const FIRST_EIGHT: [u16; 8] = [0, 2, 1, 3, 7, 6, 4, 5];
    gimli::Register(
        FIRST_EIGHT
            .get(register.number())
            .copied()
            .unwrap_or(register.number() as u16),
    )
}
