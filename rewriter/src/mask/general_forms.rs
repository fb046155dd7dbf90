//! The special forms that work on general, mask and MMX registers.

use super::address::{Address, Place};
use super::alignment::Low;
use super::emitter::Emitter;
use super::operands::with_register;
use super::registers::{ANY, MOVE, RAX, RBX, RCX, RDX, XOR, general, sized, wide, xmm};
use super::step::Memory;
use iced_x86::{Code, Instruction, RflagsBits};

impl Emitter<'_> {
    pub fn move_swapped(
        &mut self,
        instruction: &Instruction,
        memory: Memory,
        place: Place,
    ) -> Option<()> {
        let (size, value) = (memory.size, self.take_general(ANY)?);
        let register = instruction.op_register(1 - memory.operand);
        match memory.writes {
            true => emit!(
                self,
                Code::Mov_rm64_r64,
                wide(value),
                register.full_register()
            ),
            false => self.load_general(value, size, place)?,
        }
        emit!(self, Code::Bswap_r64, wide(value));
        if size < 8 {
            emit!(
                self,
                Code::VEX_Rorx_r64_rm64_imm8,
                wide(value),
                wide(value),
                64 - 8 * size as u32
            );
        }
        if memory.writes {
            return self.store_general(value, size, place, true);
        }
        emit!(self, sized(MOVE, size), register, general(value, size));
        Some(())
    }

    /// A bit's number may lead far beyond the operand.
    pub fn reach_bit(
        &mut self,
        instruction: &Instruction,
        memory: Memory,
        mut place: Place,
    ) -> Option<()> {
        let (Place::Inline(address, _) | Place::Shared(address) | Place::Locked(address)) =
            &mut place
        else {
            return None;
        };
        let (bit, size) = (instruction.op1_register(), memory.size);
        *address = self.pin(*address)?;
        let (start, value) = (address.base, self.take_general(ANY)?);
        let extend = sized(
            [
                Code::INVALID,
                Code::Movsx_r64_rm16,
                Code::Movsxd_r64_rm32,
                Code::Mov_r64_rm64,
            ],
            size,
        );
        emit!(self, extend, wide(value), bit);
        self.keeping_flags(ANY, |this| {
            emit!(this, Code::Sar_rm64_imm8, wide(value), (8 * size).ilog2());
            Some(())
        })?;
        let word = Address {
            index: wide(value),
            scale: size as u32,
            ..Address::at(start, 0)
        };
        emit!(self, Code::Lea_r64_m, start, word.plain());
        if let Place::Inline(_, low) = &mut place {
            *low = low.plus(Low::aligned(size.ilog2() as u8));
        }
        self.load_general(value, size, place)?;
        self.code
            .put(&with_register(instruction, 0, general(value, size)))?;
        self.ran();
        match memory.writes {
            true => self.store_general(value, size, place, true),
            false => Some(()),
        }
    }

    /// With no branch, and a store in either case, as the instruction itself makes.
    pub fn exchange_pair(&mut self, half: usize, place: Place) -> Option<()> {
        let (extract, insert) = match half {
            4 => (
                Code::VEX_Vpextrd_rm32_xmm_imm8,
                Code::VEX_Vpinsrd_xmm_xmm_rm32_imm8,
            ),
            _ => (
                Code::VEX_Vpextrq_rm64_xmm_imm8,
                Code::VEX_Vpinsrq_xmm_xmm_rm64_imm8,
            ),
        };
        let (value, old) = (self.take_vector(ANY)?, self.take_general(ANY)?);
        let difference = self.take_general(ANY)?;
        self.load_vector(value, 2 * half, place)?;
        let keeps_others = self.step().after.flags & !RflagsBits::ZF != 0;
        self.live.flags = if keeps_others { u32::MAX } else { 0 };
        self.save_flags(ANY)?;
        emit!(self, extract, general(old, half), xmm(value), 0);
        emit!(self, extract, general(difference, half), xmm(value), 1);
        emit!(
            self,
            sized(XOR, half),
            general(old, half),
            general(RAX, half)
        );
        emit!(
            self,
            sized(XOR, half),
            general(difference, half),
            general(RDX, half)
        );
        emit!(self, Code::Or_r64_rm64, wide(difference), wide(old));
        for (lane, (expected, new)) in [(RAX, RBX), (RDX, RCX)].into_iter().enumerate() {
            emit!(self, extract, general(old, half), xmm(value), lane as u32);
            emit!(self, Code::Cmovne_r64_rm64, wide(expected), wide(old));
            emit!(self, Code::Cmove_r64_rm64, wide(old), wide(new));
            emit!(
                self,
                insert,
                xmm(value),
                xmm(value),
                general(old, half),
                lane as u32
            );
        }
        self.restore_flags_but_zero(old)?;
        self.ran();
        self.store_vector(value, 2 * half, place, true)
    }

    pub fn move_opmask(
        &mut self,
        instruction: &Instruction,
        memory: Memory,
        place: Place,
    ) -> Option<()> {
        use Code::*;
        let (size, value) = (memory.size, self.take_general(ANY)?);
        let (opmask, register) = (
            instruction.op_register(1 - memory.operand),
            general(value, size.max(4)),
        );
        if memory.writes {
            let forms = [
                VEX_Kmovb_r32_kr,
                VEX_Kmovw_r32_kr,
                VEX_Kmovd_r32_kr,
                VEX_Kmovq_r64_kr,
            ];
            emit!(self, sized(forms, size), register, opmask);
            return self.store_general(value, size, place, true);
        }
        self.load_general(value, size, place)?;
        let forms = [
            VEX_Kmovb_kr_r32,
            VEX_Kmovw_kr_r32,
            VEX_Kmovd_kr_r32,
            VEX_Kmovq_kr_r64,
        ];
        emit!(self, sized(forms, size), opmask, register);
        Some(())
    }

    pub fn move_mmx(
        &mut self,
        instruction: &Instruction,
        memory: Memory,
        place: Place,
    ) -> Option<()> {
        let (register, value) = (
            instruction.op_register(1 - memory.operand),
            self.take_general(ANY)?,
        );
        if memory.writes {
            emit!(self, Code::Movq_rm64_mm, wide(value), register);
            return self.store_general(value, memory.size, place, true);
        }
        self.load_general(value, memory.size, place)?;
        emit!(self, Code::Movq_mm_rm64, register, wide(value));
        Some(())
    }
}
