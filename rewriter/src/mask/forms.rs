//! The instructions whose memory form has no twin on registers, or means something else there.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::access::is_vector_move;
use super::address::Place;
use super::emitter::Emitter;
use super::operands::{Class, on_shares, with_register};
use super::registers::{ANY, general, number, vector, vector_move, vector_xor, xmm};
use super::step::Memory;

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
