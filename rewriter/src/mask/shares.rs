//! Loads and stores of masked memory, at every width.
//!
//! ```text
//! load:   mov  rax, gs:[rdi]              store:  mov  gs:[rdi + DISTANCE], mask
//!         xor  rax, gs:[rdi + DISTANCE]           xor  rax, mask
//!                                                 mov  gs:[rdi], rax
//! ```
//!
//! Where the flags are live, as in a chain of `adc`, the XOR is made in vector registers. A store of
//! under eight bytes is merged into its word, so that each share gets 64 new bits in one write.

use harden_runtime::mask::{self};
use iced_x86::Code;

use super::address::{Address, Place};
use super::alignment::Low;
use super::emitter::Emitter;
use super::helpers::{Passed, for_size};
use super::registers::{
    ANY, LOAD, XOR, general, sized, vector, vector_load, vector_move, vector_store, vector_xor,
    wide, xmm,
};

pub const WORD: usize = 8;

/// How many low bits of its address must be zero for a store to be made inline.
pub fn alignment_bits(size: usize) -> u8 {
    size.min(WORD).ilog2() as u8
}

impl Emitter<'_> {
    /// Zero-extends to the whole register, which may be part of the address.
    pub fn load_general(&mut self, to: u32, size: usize, place: Place) -> Option<()> {
        let address = match place {
            Place::Inline(address, _) => address,
            Place::Register(from) => return self.extract(to, from, size),
            Place::Shared(address) => {
                return self.call_helper(
                    for_size(mask::LINK_LOAD, size),
                    Some(address),
                    Passed::ToGeneral(to),
                );
            }
            Place::Locked(address) => {
                return self.call_helper(
                    for_size(mask::LINK_ACQUIRE, size),
                    Some(address),
                    Passed::ToGeneral(to),
                );
            }
        };
        let taken = (self.taken_general, self.taken_vectors);
        let whole = general(to, size.max(4));
        if self.has_live_flags() {
            let value = self.take_vector(ANY)?;
            self.load_vector(value, size, place)?;
            self.extract(to, value, size)?;
        } else if address.registers() >> to & 1 == 0 {
            emit!(self, sized(LOAD, size), whole, address.data());
            emit!(self, sized(XOR, size), general(to, size), address.mask());
        } else {
            let mask = general(self.take_general(ANY)?, size.max(4));
            emit!(self, sized(LOAD, size), mask, address.mask());
            emit!(self, sized(LOAD, size), whole, address.data());
            emit!(self, sized(XOR, size.max(4)), whole, mask);
        }
        (self.taken_general, self.taken_vectors) = taken;
        Some(())
    }

    pub fn extract(&mut self, to: u32, from: u32, size: usize) -> Option<()> {
        match size {
            1 => emit!(
                self,
                Code::VEX_Vpextrb_r32m8_xmm_imm8,
                general(to, 4),
                xmm(from),
                0
            ),
            2 => emit!(
                self,
                Code::VEX_Vpextrw_r32_xmm_imm8,
                general(to, 4),
                xmm(from),
                0
            ),
            4 => emit!(self, Code::VEX_Vmovd_rm32_xmm, general(to, 4), xmm(from)),
            _ => emit!(self, Code::VEX_Vmovq_rm64_xmm, wide(to), xmm(from)),
        }
        Some(())
    }

    /// From four bytes up, this zeroes the rest of the register, which is one of the first 16.
    pub fn load_vector(&mut self, to: u32, size: usize, place: Place) -> Option<()> {
        let whole = vector(to, size);
        match place {
            Place::Inline(address, _) if size >= 16 => {
                emit!(self, vector_load(size), whole, address.data());
                emit!(self, vector_xor(size, 0), whole, whole, address.mask());
            }
            // A wider load of the mask could not be forwarded from its store.
            Place::Inline(address, _) => {
                let mask = self.take_vector(ANY)?;
                emit!(self, vector_load(size), whole, address.data());
                emit!(self, vector_load(size), xmm(mask), address.mask());
                emit!(self, vector_xor(size, 0), whole, whole, xmm(mask));
                self.taken_vectors &= !(1 << mask);
            }
            Place::Register(from) => {
                emit!(self, vector_load(size.max(WORD)), whole, xmm(from));
                if size == 4 {
                    emit!(
                        self,
                        Code::VEX_Vinsertps_xmm_xmm_xmmm32_imm8,
                        whole,
                        whole,
                        whole,
                        0b1110
                    );
                }
            }
            Place::Shared(address) => self.call_helper(
                for_size(mask::LINK_LOAD, size),
                Some(address),
                Passed::ToVector(to, size),
            )?,
            Place::Locked(address) => self.call_helper(
                for_size(mask::LINK_ACQUIRE, size),
                Some(address),
                Passed::ToVector(to, size),
            )?,
        }
        Some(())
    }

    /// Makes the store if a helper is needed for it, and otherwise returns where it goes.
    fn store_by_helper(
        &mut self,
        passed: Passed,
        size: usize,
        place: Place,
    ) -> Option<Option<(Address, Low)>> {
        let (table, address) = match place {
            Place::Inline(address, low) if low.zeros() >= alignment_bits(size) => {
                return Some(Some((address, low)));
            }
            Place::Inline(address, _) | Place::Shared(address) => (mask::LINK_STORE, address),
            Place::Locked(address) => (mask::LINK_RELEASE, address),
            Place::Register(_) => return None,
        };
        self.call_helper(for_size(table, size), Some(address), passed)?;
        Some(None)
    }

    /// With `is_spent`, the register need not be kept.
    pub fn store_general(
        &mut self,
        from: u32,
        size: usize,
        place: Place,
        is_spent: bool,
    ) -> Option<()> {
        if let Place::Register(to) = place {
            emit!(self, Code::VEX_Vmovq_xmm_rm64, xmm(to), wide(from));
            return Some(());
        }
        let Some((address, low)) = self.store_by_helper(Passed::FromGeneral(from), size, place)?
        else {
            return Some(());
        };
        if size < WORD {
            return self.keeping_flags(ANY, |this| this.store_narrow(from, size, address, low));
        }
        self.store_word(from, address, is_spent)
    }

    /// Both shares of zero are the mask. `None` if that takes more than two stores.
    pub fn store_zero(&mut self, size: usize, place: Place) -> Option<()> {
        let Place::Inline(address, low) = place else {
            return None;
        };
        (size == WORD && low.zeros() == Low::WORD_BITS).then_some(())?;
        let mask = self.mask_for(address.anchor(), WORD)?;
        for share in [address.mask(), address.data()] {
            match self.mask_in_general() {
                Some(mask) => emit!(self, Code::Mov_rm64_r64, share, wide(mask)),
                None => emit!(self, vector_store(WORD), share, xmm(mask)),
            }
        }
        Some(())
    }

    pub fn store_word(&mut self, from: u32, address: Address, is_spent: bool) -> Option<()> {
        let mask = self.mask_for(address.anchor(), WORD)?;
        let is_usable = !self.has_live_flags() && address.registers() >> from & 1 == 0;
        match is_usable.then(|| self.mask_in_general()).flatten() {
            Some(mask) => {
                emit!(self, Code::Mov_rm64_r64, address.mask(), wide(mask));
                emit!(self, Code::Xor_r64_rm64, wide(from), wide(mask));
                emit!(self, Code::Mov_rm64_r64, address.data(), wide(from));
                if !is_spent {
                    emit!(self, Code::Xor_r64_rm64, wide(from), wide(mask));
                }
            }
            None => {
                let value = xmm(self.take_vector(ANY)?);
                emit!(self, Code::VEX_Vmovq_xmm_rm64, value, wide(from));
                emit!(self, vector_xor(WORD, 0), value, value, xmm(mask));
                emit!(self, vector_store(WORD), address.mask(), xmm(mask));
                emit!(self, vector_store(WORD), address.data(), value);
            }
        }
        Some(())
    }

    /// `from` is one of the first 16. With `is_spent`, it need not be kept.
    pub fn store_vector(
        &mut self,
        from: u32,
        size: usize,
        place: Place,
        is_spent: bool,
    ) -> Option<()> {
        if let Place::Register(to) = place {
            emit!(self, vector_move(16, 0), xmm(to), xmm(from));
            return Some(());
        }
        let Some((address, _)) =
            self.store_by_helper(Passed::FromVector(from, size), size, place)?
        else {
            return Some(());
        };
        if size < WORD {
            let value = self.take_general(ANY)?;
            self.extract(value, from, 4)?;
            return self.store_general(value, size, place, true);
        }
        // It may be dead by now, and making a mask may call a helper.
        self.taken_vectors |= 1 << from;
        let mask = vector(self.mask_for(address.anchor(), size)?, size);
        let wider = if size < 32 {
            self.live.ymm | self.live.zmm
        } else if size < 64 {
            self.live.zmm
        } else {
            0
        };
        let in_place = is_spent || (self.free_vectors() == 0 && wider >> from & 1 == 0);
        let value = vector(
            if in_place {
                from
            } else {
                self.take_vector(ANY)?
            },
            size,
        );
        emit!(self, vector_store(size), address.mask(), mask);
        emit!(self, vector_xor(size, 0), value, vector(from, size), mask);
        emit!(self, vector_store(size), address.data(), value);
        if in_place && !is_spent {
            emit!(self, vector_xor(size, 0), value, value, mask);
        }
        Some(())
    }
}
