//! Merges a store of under eight bytes into its word.

use super::address::{Address, Place};
use super::alignment::Low;
use super::emitter::Emitter;
use super::registers::{ANY, LOAD, MOVE, general, sized, wide};
use super::shares::WORD;
use iced_x86::{Code, Register};

impl Emitter<'_> {
    pub fn store_narrow(
        &mut self,
        from: u32,
        size: usize,
        address: Address,
        low: Low,
    ) -> Option<()> {
        let word = self.take_general(ANY)?;
        let start = match low.bits {
            Low::WORD_BITS => self.merge_at(word, from, size, address, low.value)?,
            _ => self.merge_anywhere(word, from, size, address)?,
        };
        self.store_word(word, start, true)
    }

    /// Leaves the word as it is to be in `word`, and returns its address.
    fn merge_at(
        &mut self,
        word: u32,
        from: u32,
        size: usize,
        address: Address,
        offset: u8,
    ) -> Option<Address> {
        let start = address.plus(-i64::from(offset));
        if size == 4 {
            let new = self.take_general(ANY)?;
            self.load_general(
                word,
                4,
                Place::Inline(start.plus(4 - i64::from(offset)), Low::default()),
            )?;
            emit!(self, Code::Mov_rm32_r32, general(new, 4), general(from, 4));
            emit!(
                self,
                Code::Shl_rm64_imm8,
                wide(if offset == 0 { word } else { new }),
                32
            );
            emit!(self, Code::Or_r64_rm64, wide(word), wide(new));
            self.taken_general &= !(1 << new);
            return Some(start);
        }
        self.load_general(word, WORD, Place::Inline(start, Low::default()))?;
        let bits = 8 * u32::from(offset);
        if bits != 0 {
            emit!(self, Code::Ror_rm64_imm8, wide(word), bits);
        }
        emit!(
            self,
            sized(MOVE, size),
            general(word, size),
            general(from, size)
        );
        if bits != 0 {
            emit!(self, Code::Rol_rm64_imm8, wide(word), bits);
        }
        Some(start)
    }

    fn merge_anywhere(
        &mut self,
        word: u32,
        from: u32,
        size: usize,
        address: Address,
    ) -> Option<Address> {
        let start = self.pin(address)?;
        let (shift, part) = (self.take_general(ANY)?, self.take_general(ANY)?);
        let in_bits = Address {
            base: Register::None,
            index: start.base,
            scale: 8,
            displacement: 0,
        };
        emit!(self, Code::Lea_r32_m, general(shift, 4), in_bits.plain());
        emit!(self, Code::And_rm64_imm8, start.base, -(WORD as i32));
        emit!(
            self,
            Code::Mov_r32_imm32,
            general(part, 4),
            u32::MAX >> (32 - 8 * size)
        );
        emit!(
            self,
            Code::VEX_Shlx_r64_rm64_r64,
            wide(part),
            wide(part),
            wide(shift)
        );
        self.load_general(word, WORD, Place::Inline(start, Low::default()))?;
        emit!(
            self,
            Code::VEX_Andn_r64_r64_rm64,
            wide(word),
            wide(part),
            wide(word)
        );
        emit!(
            self,
            sized(LOAD, size),
            general(part, 4),
            general(from, size)
        );
        emit!(
            self,
            Code::VEX_Shlx_r64_rm64_r64,
            wide(part),
            wide(part),
            wide(shift)
        );
        emit!(self, Code::Or_r64_rm64, wide(word), wide(part));
        self.taken_general &= !(1 << shift | 1 << part);
        Some(start)
    }
}
