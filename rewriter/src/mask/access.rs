//! Replaces an instruction on masked memory by a load, the same instruction on a register, and a store.

use iced_x86::{Code, EncodingKind, Instruction, Mnemonic, Register};

use super::address::Place;
use super::emitter::Emitter;
use super::facts::constant;
use super::operands::{Class, explicit_registers, on_shares, with_register};
use super::registers::{
    ANY, LEGACY_BYTES, general, is_high_byte, number, vector, vector_move, xmm,
};
use super::step::{Memory, live_vectors};

/// It copies its operand to or from the low bytes of a vector register, and a load zeroes the rest.
pub fn is_vector_move(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Movaps
            | Movapd
            | Movups
            | Movupd
            | Movdqa
            | Movdqu
            | Lddqu
            | Movd
            | Movq
            | Movss
            | Movsd
            | Movntdq
            | Movntdqa
            | Movntps
            | Movntpd
            | Vmovaps
            | Vmovapd
            | Vmovups
            | Vmovupd
            | Vmovdqa
            | Vmovdqu
            | Vlddqu
            | Vmovd
            | Vmovq
            | Vmovss
            | Vmovsd
            | Vmovntdq
            | Vmovntdqa
            | Vmovntps
            | Vmovntpd
            | Vmovdqa32
            | Vmovdqa64
            | Vmovdqu8
            | Vmovdqu16
            | Vmovdqu32
            | Vmovdqu64
    ) && explicit_registers(instruction).any(Register::is_vector_register)
}

fn is_xor(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    !instruction.has_op_mask()
        && matches!(
            instruction.mnemonic(),
            Xor | Pxor | Xorps | Xorpd | Vpxor | Vxorps | Vxorpd | Vpxord | Vpxorq
        )
}

impl Emitter<'_> {
    pub fn lower_access(
        &mut self,
        instruction: &Instruction,
        memory: Memory,
        mut place: Place,
    ) -> Option<()> {
        if let Place::Inline(address, _) | Place::Shared(address) | Place::Locked(address) =
            &mut place
            && memory.writes
            && address.registers() & self.step().written != 0
            && !address.is_real()
        {
            *address = self.pin(*address)?;
        }
        if let Some(done) = self.lower_special(instruction, memory, place) {
            return done;
        }
        (memory.size.is_power_of_two() && memory.size <= 64).then_some(())?;
        if is_vector_move(instruction) && !instruction.has_op_mask() {
            return self.move_vector_operand(instruction, memory, place);
        }
        if let Place::Inline(address, _) = place
            && is_xor(instruction)
            && !memory.writes
            && (!instruction.op0_register().is_gpr()
                || address.registers() >> number(instruction.op0_register()) & 1 == 0)
        {
            let [first, mut second] = on_shares(instruction, address);
            if instruction.op_count() == 3 {
                second.set_op1_register(instruction.op0_register());
            }
            self.code.put(&first)?;
            return self.code.put(&second);
        }
        match Class::of(instruction, memory.operand)? {
            Class::General(size) => self.through_general(instruction, memory, size, place),
            Class::Vector(size) => self.through_vector(instruction, memory, size, place),
        }
    }

    /// The instruction's own result register, if the operand can be loaded there first.
    fn early_result(&self, instruction: &Instruction) -> Option<Register> {
        let first = instruction.op0_register();
        let is_other = |other: Register| other.full_register() != first.full_register();
        let is_implied =
            instruction.mnemonic() == Mnemonic::Mulx && first.full_register() == Register::RDX;
        (self.step().only_writes_first
            && !is_implied
            && explicit_registers(instruction).skip(1).all(is_other))
        .then_some(first)
    }

    pub fn is_spent(&self, register: Register) -> bool {
        let live = match register.is_gpr() {
            true => self.step().after.general.into(),
            false => live_vectors(self.step().after),
        };
        live >> number(register) & 1 == 0
    }

    fn through_general(
        &mut self,
        instruction: &Instruction,
        memory: Memory,
        size: usize,
        place: Place,
    ) -> Option<()> {
        let has_high_byte = explicit_registers(instruction).any(is_high_byte);
        let is_move = matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Movzx);
        if is_move && memory.writes && !has_high_byte {
            let from = instruction.op1_register();
            if from.is_gpr() {
                self.ran();
                return self.store_general(number(from), size, place, self.is_spent(from));
            }
            if constant(instruction) == Some(0) && self.store_zero(size, place).is_some() {
                return Some(());
            }
        }
        let early = self
            .early_result(instruction)
            .filter(|first| first.is_gpr32() || first.is_gpr64());
        let value = match early {
            Some(first) => number(first),
            None => self.take_general(if has_high_byte { LEGACY_BYTES } else { ANY })?,
        };
        if memory.reads {
            self.load_general(value, memory.size, place)?;
        }
        if early.is_none() || !is_move {
            self.code.put(&with_register(
                instruction,
                memory.operand,
                general(value, size),
            ))?;
        }
        self.ran();
        match memory.writes {
            true => self.store_general(value, memory.size, place, true),
            false => Some(()),
        }
    }

    /// Whether a VEX instruction may stand in for this one as the writer of a register.
    fn may_overwrite(&self, instruction: &Instruction, register: Register) -> bool {
        let after = self.step().after;
        register.is_vector_register()
            && number(register) < 16
            && (instruction.encoding() != EncodingKind::Legacy
                || (after.ymm | after.zmm) >> number(register) & 1 == 0)
    }

    fn through_vector(
        &mut self,
        instruction: &Instruction,
        memory: Memory,
        size: usize,
        place: Place,
    ) -> Option<()> {
        let early = self
            .early_result(instruction)
            .filter(|&first| self.may_overwrite(instruction, first));
        let value = match early {
            Some(first) => number(first),
            None => self.take_vector(ANY)?,
        };
        self.taken_vectors |= 1 << value;
        if memory.reads {
            self.load_vector(value, memory.size, place)?;
        }
        if instruction.is_broadcast() {
            emit!(
                self,
                broadcast(memory.size, size)?,
                vector(value, size),
                xmm(value)
            );
        }
        let mut changed = with_register(instruction, memory.operand, vector(value, size));
        if matches!(
            instruction.mnemonic(),
            Mnemonic::Insertps | Mnemonic::Vinsertps
        ) {
            // These bits pick a lane of a register, and are ignored for memory.
            changed.set_immediate8(instruction.immediate8() & 0x3f);
        }
        self.code.put(&changed)?;
        self.ran();
        match memory.writes {
            true => self.store_vector(value, memory.size, place, true),
            false => Some(()),
        }
    }

    pub fn move_vector_operand(
        &mut self,
        instruction: &Instruction,
        memory: Memory,
        place: Place,
    ) -> Option<()> {
        let (register, size) = (instruction.op_register(1 - memory.operand), memory.size);
        let own = number(register);
        if memory.writes && own < 16 {
            self.ran();
            return self.store_vector(own, size, place, self.is_spent(register));
        }
        if self.may_overwrite(instruction, register) {
            return self.load_vector(own, size, place);
        }
        let value = self.take_vector(ANY)?;
        if memory.writes {
            emit!(
                self,
                vector_move(size, own),
                vector(value, size),
                vector(own, size)
            );
            self.ran();
            return self.store_vector(value, size, place, true);
        }
        self.load_vector(value, size, place)?;
        let code = match instruction.encoding() {
            EncodingKind::Legacy => Code::Movaps_xmm_xmmm128,
            _ => vector_move(size, own),
        };
        emit!(self, code, vector(own, size), vector(value, size));
        Some(())
    }
}

fn broadcast(element: usize, size: usize) -> Option<Code> {
    use Code::*;
    let forms = match element {
        2 => [
            EVEX_Vpbroadcastw_xmm_k1z_xmmm16,
            EVEX_Vpbroadcastw_ymm_k1z_xmmm16,
            EVEX_Vpbroadcastw_zmm_k1z_xmmm16,
        ],
        4 => [
            EVEX_Vpbroadcastd_xmm_k1z_xmmm32,
            EVEX_Vpbroadcastd_ymm_k1z_xmmm32,
            EVEX_Vpbroadcastd_zmm_k1z_xmmm32,
        ],
        8 => [
            EVEX_Vpbroadcastq_xmm_k1z_xmmm64,
            EVEX_Vpbroadcastq_ymm_k1z_xmmm64,
            EVEX_Vpbroadcastq_zmm_k1z_xmmm64,
        ],
        _ => return None,
    };
    forms.get(size / 32).copied()
}
