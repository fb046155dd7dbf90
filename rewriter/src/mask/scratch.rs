//! Finds registers for a replacement to work in, where a push would write a secret in the clear.
//!
//! A dead register is simply used. A live general one is *parked* in a vector register, and a live
//! vector register is *spilled*, masked, to the mask shares below the red zone, which no frame or
//! signal uses. Either stays borrowed until its owner names it again, or control flow joins.

use harden_runtime::mask::{self, DISTANCE};
use iced_x86::{Code, MemoryOperand, Mnemonic, Register};

use super::emitter::{Emitter, based, thread_local};
use super::flags::SavedFlags;
use super::masks::Mask;
use super::registers::{
    ANY, RBP, RSP, members, vector, vector_load, vector_store, vector_xor, wide, xmm,
};
use super::step::{Step, live_vectors};
use crate::mover::RED_ZONE;

/// Each has room for the widest register.
const CELL: i64 = 64;
const CELLS: u32 = ((mask::SPILL_DEPTH - RED_ZONE) / CELL) as u32;
/// How far ahead the next use of a register is looked for.
const HORIZON: usize = 48;
const MOST_PARKED: usize = 4;
const MOST_SPILLED: usize = 2;

#[derive(Clone, Copy)]
struct Spill {
    register: u32,
    size: usize,
    data: u32,
    mask: u32,
}

#[derive(Clone, Default)]
pub struct Borrowed {
    /// General registers, each with the vector register that has its value.
    parked: Vec<(u32, u32)>,
    spilled: Vec<Spill>,
    pub flags: Option<SavedFlags>,
    pub mask: Option<Mask>,
}

fn cell(index: u32) -> MemoryOperand {
    based(
        Register::RSP,
        DISTANCE - RED_ZONE - CELL * i64::from(index + 1),
    )
}

impl Borrowed {
    /// A parked register's value is no longer needed.
    pub fn abandon(&mut self, register: u32) {
        self.parked.retain(|parked| parked.0 != register);
    }

    pub fn parked(&self) -> u32 {
        self.parked.iter().map(|&(register, _)| 1 << register).sum()
    }

    fn homes(&self) -> u32 {
        self.parked.iter().map(|&(_, home)| 1 << home).sum()
    }

    pub fn spilled(&self) -> u32 {
        self.spilled.iter().map(|spill| 1 << spill.register).sum()
    }
}

impl Emitter<'_> {
    /// Gives back what the instruction at `index` names.
    pub fn begin(&mut self, index: usize) -> Option<()> {
        self.index = index;
        let step = self.step();
        (self.live, self.taken_general, self.taken_vectors) = (step.before, 0, 0);
        let vectors = match step.instruction.mnemonic() {
            Mnemonic::Vzeroupper => {
                self.narrow_mask();
                self.borrowed.spilled()
            }
            _ => step.vectors,
        };
        // The oldest loans end, so that this instruction finds room for its own.
        let parked = self.borrowed.parked.iter().rev().skip(MOST_PARKED);
        let spilled = self.borrowed.spilled.iter().rev().skip(MOST_SPILLED);
        self.give_back(
            parked.fold(step.general, |set, old| set | 1 << old.0),
            spilled.fold(vectors, |set, old| set | 1 << old.register),
        )
    }

    pub fn give_back(&mut self, general: u32, vectors: u32) -> Option<()> {
        self.forget_mask_in(general, vectors);
        let is_named = |&mut (register, home): &mut (u32, u32)| {
            (general >> register | vectors >> home) & 1 != 0
        };
        let parked: Vec<_> = self.borrowed.parked.extract_if(.., is_named).collect();
        for (register, home) in parked {
            self.forget_mask_in(1 << register, 0);
            self.note_moves(1 << register, None);
            emit!(self, Code::VEX_Vmovq_rm64_xmm, wide(register), xmm(home));
        }
        let is_named = |spill: &mut Spill| vectors >> spill.register & 1 != 0;
        let spilled: Vec<_> = self.borrowed.spilled.extract_if(.., is_named).collect();
        self.read_back(&spilled)
    }

    fn read_back(&mut self, spills: &[Spill]) -> Option<()> {
        for spill in spills {
            let register = vector(spill.register, spill.size);
            emit!(self, vector_load(spill.size), register, cell(spill.data));
            emit!(
                self,
                vector_xor(spill.size, 0),
                register,
                register,
                cell(spill.mask)
            );
        }
        Some(())
    }

    /// Spills are found from rsp, so this comes before it changes.
    pub fn give_back_spills(&mut self) -> Option<()> {
        self.give_back(0, self.borrowed.spilled())
    }

    /// Changes no flag that is not borrowed.
    pub fn give_back_all(&mut self) -> Option<()> {
        self.restore_flags()?;
        self.give_back(self.borrowed.parked(), self.borrowed.spilled())
    }

    /// The general registers whose contents matter now.
    pub fn general_in_use(&self) -> u32 {
        u32::from(self.live.general) & !self.borrowed.parked() | self.taken_general | 1 << RSP
    }

    pub fn vectors_in_use(&self) -> u32 {
        live_vectors(self.live) & !self.borrowed.spilled()
            | self.taken_vectors
            | self.borrowed.homes()
    }

    pub fn free_general(&self) -> u32 {
        let step = self.step();
        let passing = u32::from(step.before.general | step.after.general) & !self.borrowed.parked();
        ANY & !(self.general_in_use() | step.general | passing | self.mask_registers().0)
    }

    pub fn free_vectors(&self) -> u32 {
        let step = self.step();
        let passing =
            (live_vectors(step.before) | live_vectors(step.after)) & !self.borrowed.spilled();
        let reserved = self.slots.generator.map_or(0, |register| 1 << register);
        ANY & !(self.vectors_in_use() | step.vectors | passing | self.mask_registers().1 | reserved)
    }

    /// Of `choices`, the register that is named last.
    pub fn least_needed(&self, mut choices: u32, named: fn(&Step) -> u32) -> Option<u32> {
        for step in self.routine.steps[self.index..].iter().take(HORIZON) {
            if choices & !named(step) == 0 {
                break;
            }
            choices &= !named(step);
            if step.exit.is_some() {
                break;
            }
        }
        members(choices).next_back()
    }

    pub fn take_general(&mut self, allowed: u32) -> Option<u32> {
        if self.free_general() & allowed == 0 {
            self.forget_mask_in(allowed & !self.taken_general, 0);
        }
        let register = match self.least_needed(self.free_general() & allowed, |step| step.general) {
            Some(register) => register,
            None => {
                // Unwinders may count on the frame pointer.
                let busy = self.step().general | self.taken_general | 1 << RSP | 1 << RBP;
                let register = self.least_needed(allowed & !busy, |step| step.general)?;
                self.park(register, ANY)?;
                register
            }
        };
        self.taken_general |= 1 << register;
        self.note_moves(1 << register, None);
        Some(register)
    }

    fn park(&mut self, register: u32, homes: u32) -> Option<()> {
        let home = self.take_vector(homes)?;
        self.taken_vectors &= !(1 << home);
        self.borrowed.parked.push((register, home));
        emit!(self, Code::VEX_Vmovq_xmm_rm64, xmm(home), wide(register));
        Some(())
    }

    pub fn take_vector(&mut self, allowed: u32) -> Option<u32> {
        if self.free_vectors() & allowed == 0 && self.slots.generator.is_none() {
            self.forget_mask_in(0, allowed & !self.taken_vectors);
        }
        let register = match self.least_needed(self.free_vectors() & allowed, |step| step.vectors) {
            Some(register) => register,
            None => {
                let busy = self.step().vectors
                    | self.taken_vectors
                    | self.borrowed.homes()
                    | self.borrowed.spilled();
                let live = live_vectors(self.live);
                let register = self.least_needed(allowed & live & !busy, |step| step.vectors)?;
                self.spill(1 << register)?;
                register
            }
        };
        self.taken_vectors |= 1 << register;
        Some(register)
    }

    /// How many bytes of these registers matter.
    fn size_in_use(&self, set: u32) -> usize {
        let step = self.step();
        let operands =
            (0..step.instruction.op_count()).map(|n| step.instruction.op_register(n).size());
        let temporary = operands.max().filter(|_| set & self.taken_vectors != 0);
        let live = match (self.live.zmm & set, self.live.ymm & set) {
            (0, 0) => 16,
            (0, _) => 32,
            _ => 64,
        };
        temporary.unwrap_or(0).max(live)
    }

    /// The registers are masked in place by the thread's pad, so this needs none of its own.
    fn write_out(&mut self, set: u32, others: &[Spill]) -> Option<Vec<Spill>> {
        let size = self.size_in_use(set);
        let pad = thread_local(match size {
            16 => mask::PAD_16,
            32 => mask::PAD_32,
            _ => mask::PAD_64,
        });
        let is_free = |index: &u32| {
            others
                .iter()
                .all(|other| other.data != *index && other.mask != *index)
        };
        let mut cells = (0..CELLS).filter(is_free);
        let mask = cells.next()?;
        let mut spills = Vec::new();
        for register in members(set) {
            let (data, whole) = (cells.next()?, vector(register, size));
            emit!(self, vector_xor(size, 0), whole, whole, pad);
            emit!(self, vector_store(size), cell(data), whole);
            spills.push(Spill {
                register,
                size,
                data,
                mask,
            });
        }
        let first = members(set).next()?;
        emit!(self, vector_load(size), vector(first, size), pad);
        emit!(self, vector_store(size), cell(mask), vector(first, size));
        self.advance_pad(first)?;
        self.widen(first, size)?;
        emit!(self, vector_store(size), pad, vector(first, size));
        Some(spills)
    }

    fn spill(&mut self, set: u32) -> Option<()> {
        let spills = self.write_out(set, &self.borrowed.spilled.clone())?;
        self.borrowed.spilled.extend(spills);
        Some(())
    }

    /// Runs `work`, which may change the vector registers in `set`, and puts their contents back.
    pub fn keeping_vectors(
        &mut self,
        set: u32,
        work: impl FnOnce(&mut Self) -> Option<()>,
    ) -> Option<()> {
        if set == 0 {
            return work(self);
        }
        let spills = self.write_out(set, &self.borrowed.spilled.clone())?;
        work(self)?;
        self.read_back(&spills)
    }
}
