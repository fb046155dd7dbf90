//! Calls the runtime for the accesses that are not made inline: among threads, unaligned, or cold.

use harden_runtime::mask;
use iced_x86::{Code, Register};

use super::address::Address;
use super::emitter::{Emitter, based};
use super::registers::{
    ANY, HELPER_GENERAL, HELPER_VALUE, HELPER_VECTORS, R11, members, vector, vector_move, wide, xmm,
};
use crate::mover::RED_ZONE;

/// The value that a helper takes or gives. A vector has a size.
#[derive(Clone, Copy)]
pub enum Passed {
    Nothing,
    FromGeneral(u32),
    FromVector(u32, usize),
    ToGeneral(u32),
    ToVector(u32, usize),
}

/// The link of the helper for `size` bytes in one of the tables.
pub fn for_size(table: u64, size: usize) -> u64 {
    table + 8 * u64::from(size.ilog2())
}

impl Emitter<'_> {
    fn move_vector(&mut self, to: u32, from: u32, size: usize) -> Option<()> {
        if to != from {
            emit!(
                self,
                vector_move(size, to.max(from)),
                vector(to, size),
                vector(from, size)
            );
        }
        Some(())
    }

    /// Keeps every register but that of a result. What it borrows for that, it gives back, so that
    /// it may stand on one arm of a branch.
    pub fn call_helper(
        &mut self,
        link: u64,
        address: Option<Address>,
        mut passed: Passed,
    ) -> Option<()> {
        let taken = (self.taken_general, self.taken_vectors);
        let borrowed = (self.borrowed.parked(), self.borrowed.spilled());
        let changes_general = link != mask::LINK_FRESH;
        self.forget_mask_in(
            if changes_general { HELPER_GENERAL } else { 0 },
            HELPER_VECTORS,
        );
        if let Passed::FromVector(from, size) = passed
            && (HELPER_VECTORS & self.vectors_in_use()) >> from & 1 != 0
        {
            let copy = self.take_vector(ANY & !HELPER_VECTORS)?;
            self.move_vector(copy, from, size)?;
            passed = Passed::FromVector(copy, size);
        }
        let (general_result, vector_result) = match passed {
            Passed::ToGeneral(register) => (1 << register, 0),
            Passed::ToVector(register, _) => (0, 1 << register),
            _ => (0, 0),
        };
        let call = |this: &mut Self| {
            let mut kept = Vec::new();
            if changes_general {
                let changed = if address.is_some() {
                    HELPER_GENERAL
                } else {
                    HELPER_GENERAL & !(1 << R11)
                };
                for register in members(changed & this.general_in_use() & !general_result) {
                    let home = this.take_vector(ANY & !HELPER_VECTORS)?;
                    emit!(this, Code::VEX_Vmovq_xmm_rm64, xmm(home), wide(register));
                    kept.push((register, home));
                }
            }
            let vectors = HELPER_VECTORS & this.vectors_in_use() & !vector_result;
            this.keeping_vectors(vectors, |this| this.call_with(link, address, passed))?;
            for (register, home) in kept {
                emit!(this, Code::VEX_Vmovq_rm64_xmm, wide(register), xmm(home));
            }
            Some(())
        };
        match changes_general {
            true => self.keeping_flags(ANY & !HELPER_GENERAL, call)?,
            false => call(self)?,
        }
        (self.taken_general, self.taken_vectors) = taken;
        self.give_back(
            self.borrowed.parked() & !borrowed.0,
            self.borrowed.spilled() & !borrowed.1,
        )
    }

    fn call_with(&mut self, link: u64, address: Option<Address>, passed: Passed) -> Option<()> {
        match passed {
            Passed::FromGeneral(from) => emit!(
                self,
                Code::VEX_Vmovq_xmm_rm64,
                xmm(HELPER_VALUE),
                wide(from)
            ),
            Passed::FromVector(from, size) => self.move_vector(HELPER_VALUE, from, size)?,
            _ => {}
        }
        if let Some(mut address) = address {
            if address.is_real() && address.index == Register::R11 {
                emit!(self, Code::Mov_rm64_r64, Register::R10, Register::R11);
                address.index = Register::R10;
            }
            self.load_alias(R11, address)?;
        }
        emit!(
            self,
            Code::Lea_r64_m,
            Register::RSP,
            based(Register::RSP, -RED_ZONE)
        );
        emit!(self, Code::Call_rm64, self.link(link));
        match passed {
            Passed::ToGeneral(to) => {
                emit!(self, Code::VEX_Vmovq_rm64_xmm, wide(to), xmm(HELPER_VALUE))
            }
            Passed::ToVector(to, size) => self.move_vector(to, HELPER_VALUE, size)?,
            _ => {}
        }
        Some(())
    }
}
