//! The instructions whose memory form has no twin on registers, or means something else there.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register, RflagsBits};

use super::access::{Class, is_vector_move, on_shares, with_register};
use super::emitter::Emitter;
use super::facts::Low;
use super::registers::{
    ANY, MOVE, RAX, RBX, RCX, RDX, XOR, general, number, sized, vector, vector_move, vector_xor,
    wide, xmm,
};
use super::routine::Memory;
use super::shares::{Address, Place};

/// It only picks and copies elements, perhaps under a mask that also keeps the others from faulting.
fn only_selects(instruction: &Instruction, memory: Memory) -> bool {
    use Mnemonic::*;
    let copies_blocks = matches!(
        instruction.mnemonic(),
        Vbroadcasti32x4
            | Vbroadcasti64x2
            | Vbroadcasti32x8
            | Vbroadcasti64x4
            | Vbroadcastf32x4
            | Vbroadcastf64x2
            | Vbroadcastf32x8
            | Vbroadcastf64x4
            | Vmaskmovps
            | Vmaskmovpd
            | Vpmaskmovd
            | Vpmaskmovq
            | Vpexpandb
            | Vpexpandw
            | Vpexpandd
            | Vpexpandq
            | Vexpandps
            | Vexpandpd
    );
    !memory.writes
        && (copies_blocks
            || instruction.is_vsib()
            || (is_vector_move(instruction) && instruction.has_op_mask()))
}

/// The load's form on registers, where that has an opcode of its own.
fn twin(load: Code) -> Option<Code> {
    use Code::*;
    Some(match load {
        Movlps_xmm_m64 | Movlpd_xmm_m64 => Movsd_xmm_xmmm64,
        Movhps_xmm_m64 | Movhpd_xmm_m64 => Movlhps_xmm_xmm,
        VEX_Vmovlps_xmm_xmm_m64 | VEX_Vmovlpd_xmm_xmm_m64 => VEX_Vmovsd_xmm_xmm_xmm,
        VEX_Vmovhps_xmm_xmm_m64 | VEX_Vmovhpd_xmm_xmm_m64 => VEX_Vmovlhps_xmm_xmm_xmm,
        EVEX_Vmovlps_xmm_xmm_m64 | EVEX_Vmovlpd_xmm_xmm_m64 => EVEX_Vmovsd_xmm_k1z_xmm_xmm,
        EVEX_Vmovhps_xmm_xmm_m64 | EVEX_Vmovhpd_xmm_xmm_m64 => EVEX_Vmovlhps_xmm_xmm_xmm,
        VEX_Vbroadcastss_xmm_m32 => VEX_Vbroadcastss_xmm_xmm,
        VEX_Vbroadcastss_ymm_m32 => VEX_Vbroadcastss_ymm_xmm,
        VEX_Vbroadcastsd_ymm_m64 => VEX_Vbroadcastsd_ymm_xmm,
        _ => return None,
    })
}

impl Emitter<'_> {
    /// `None` for an instruction that is none of these.
    pub fn lower_special(
        &mut self,
        instruction: &Instruction,
        memory: Memory,
        place: Place,
    ) -> Option<Option<()>> {
        use Mnemonic::*;
        Some(match instruction.mnemonic() {
            _ if only_selects(instruction, memory) => {
                self.select_from_both(instruction, memory, place)
            }
            _ if instruction.is_vsib() => None,
            Movlps | Movlpd | Vmovlps | Vmovlpd if memory.writes => {
                self.move_vector_operand(instruction, memory, place)
            }
            Movhps | Movhpd | Vmovhps | Vmovhpd if memory.writes => {
                self.store_high_half(instruction, place)
            }
            Vbroadcasti128 | Vbroadcastf128 => {
                let to = number(instruction.op0_register());
                self.load_vector(to, 16, place)
                    .and_then(|()| self.widen(to, 32))
            }
            Vmaskmovps | Vpmaskmovd => self.store_selected(instruction, memory, place, false),
            Vmaskmovpd | Vpmaskmovq => self.store_selected(instruction, memory, place, true),
            Movnti => self.store_general(
                number(instruction.op1_register()),
                memory.size,
                place,
                false,
            ),
            Clflush | Clflushopt | Clwb => self.flush_both(instruction, place),
            Movbe => self.move_swapped(instruction, memory, place),
            Bt | Bts | Btr | Btc if instruction.op1_kind() == OpKind::Register => {
                self.reach_bit(instruction, memory, place)
            }
            Cmpxchg8b | Cmpxchg16b => self.exchange_pair(memory.size / 2, place),
            Kmovb | Kmovw | Kmovd | Kmovq => self.move_opmask(instruction, memory, place),
            Movd | Movq if instruction.op_register(1 - memory.operand).is_mm() => {
                self.move_mmx(instruction, memory, place)
            }
            _ => self.load_for_twin(instruction, memory, place, twin(instruction.code())?),
        })
    }

    /// Selecting commutes with XOR, so the instruction runs on each share.
    fn select_from_both(
        &mut self,
        instruction: &Instruction,
        memory: Memory,
        place: Place,
    ) -> Option<()> {
        let (Place::Inline(address, _) | Place::Shared(address)) = place else {
            return None;
        };
        let (result, part) = (instruction.op0_register(), self.take_vector(ANY)?);
        let [data, mut mask] = on_shares(instruction, address);
        let size = result.size();
        mask.set_op0_register(vector(part, size));
        emit!(self, vector_xor(16, 0), xmm(part), xmm(part), xmm(part));
        // A gather clears its selector.
        match (instruction.is_vsib(), instruction.op_mask()) {
            (false, _) => self.code.put(&mask)?,
            (true, Register::None) => {
                let (selector, copy) = (
                    instruction.op_register(memory.operand + 1),
                    self.take_vector(ANY)?,
                );
                let copy = vector(copy, selector.size());
                emit!(self, vector_move(selector.size(), 0), copy, selector);
                mask.set_op_register(memory.operand + 1, copy);
                self.code.put(&mask)?;
            }
            (true, selector) => {
                let copy = general(self.take_general(ANY)?, 4);
                emit!(self, Code::VEX_Kmovw_r32_kr, copy, selector);
                self.code.put(&mask)?;
                emit!(self, Code::VEX_Kmovw_kr_r32, selector, copy);
            }
        }
        self.code.put(&data)?;
        emit!(
            self,
            vector_xor(size, number(result)),
            result,
            result,
            vector(part, size)
        );
        Some(())
    }

    fn flush_both(&mut self, instruction: &Instruction, place: Place) -> Option<()> {
        let (Place::Inline(address, _) | Place::Shared(address)) = place else {
            return None;
        };
        (on_shares(instruction, address).iter()).try_for_each(|share| self.code.put(share))
    }

    fn load_for_twin(
        &mut self,
        instruction: &Instruction,
        memory: Memory,
        place: Place,
        code: Code,
    ) -> Option<()> {
        let value = self.take_vector(ANY)?;
        self.load_vector(value, memory.size, place)?;
        let mut changed = with_register(instruction, memory.operand, xmm(value));
        changed.set_code(code);
        self.code.put(&changed)
    }

    fn store_high_half(&mut self, instruction: &Instruction, place: Place) -> Option<()> {
        let (from, value) = (instruction.op1_register(), self.take_vector(ANY)?);
        let code = match number(from) {
            ..16 => Code::VEX_Vpunpckhqdq_xmm_xmm_xmmm128,
            _ => Code::EVEX_Vpunpckhqdq_xmm_k1z_xmm_xmmm128b64,
        };
        emit!(self, code, xmm(value), from, from);
        self.store_vector(value, 8, place, true)
    }

    /// All of the operand is written again, or a block that stays the same would show the selector.
    fn store_selected(
        &mut self,
        instruction: &Instruction,
        memory: Memory,
        place: Place,
        by_words: bool,
    ) -> Option<()> {
        let code = match (by_words, memory.size) {
            (false, 16) => Code::VEX_Vblendvps_xmm_xmm_xmmm128_xmm,
            (false, _) => Code::VEX_Vblendvps_ymm_ymm_ymmm256_ymm,
            (true, 16) => Code::VEX_Vblendvpd_xmm_xmm_xmmm128_xmm,
            (true, _) => Code::VEX_Vblendvpd_ymm_ymm_ymmm256_ymm,
        };
        let value = self.take_vector(ANY)?;
        self.load_vector(value, memory.size, place)?;
        let whole = vector(value, memory.size);
        emit!(
            self,
            code,
            whole,
            whole,
            instruction.op2_register(),
            instruction.op1_register()
        );
        self.ran();
        self.store_vector(value, memory.size, place, true)
    }

    fn move_swapped(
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
    fn reach_bit(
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
    fn exchange_pair(&mut self, half: usize, place: Place) -> Option<()> {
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

    fn move_opmask(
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

    fn move_mmx(&mut self, instruction: &Instruction, memory: Memory, place: Place) -> Option<()> {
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

/// Whether the instruction works as well on a slot that lives in a register.
pub fn takes_any_place(instruction: &Instruction, memory: Memory) -> bool {
    use Mnemonic::*;
    Class::of(instruction, memory.operand).is_some()
        && !instruction.has_op_mask()
        && !instruction.has_lock_prefix()
        && !only_selects(instruction, memory)
        && !matches!(
            instruction.mnemonic(),
            Bt | Bts | Btr | Btc | Xchg | Call | Jmp | Push | Pop
        )
}
