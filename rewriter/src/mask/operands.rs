//! Changes an instruction's memory operand to a register or to another address.

use super::address::Address;
use iced_x86::{Instruction, OpCodeOperandKind, OpKind, Register};

/// The registers that an instruction would take in place of its memory operand, and their size.
#[derive(Clone, Copy)]
pub enum Class {
    General(usize),
    Vector(usize),
}

impl Class {
    pub fn of(instruction: &Instruction, operand: u32) -> Option<Self> {
        Some(match instruction.op_code().try_op_kind(operand).ok()? {
            OpCodeOperandKind::r8_or_mem => Self::General(1),
            OpCodeOperandKind::r16_or_mem => Self::General(2),
            OpCodeOperandKind::r32_or_mem => Self::General(4),
            OpCodeOperandKind::r64_or_mem => Self::General(8),
            OpCodeOperandKind::xmm_or_mem => Self::Vector(16),
            OpCodeOperandKind::ymm_or_mem => Self::Vector(32),
            OpCodeOperandKind::zmm_or_mem => Self::Vector(64),
            _ => return None,
        })
    }
}

pub fn explicit_registers(instruction: &Instruction) -> impl Iterator<Item = Register> {
    (0..instruction.op_count()).map(|operand| instruction.op_register(operand))
}

pub fn with_register(instruction: &Instruction, operand: u32, register: Register) -> Instruction {
    let mut changed = *instruction;
    changed.set_op_kind(operand, OpKind::Register);
    changed.set_op_register(operand, register);
    changed.set_memory_base(Register::None);
    changed.set_memory_index(Register::None);
    changed.set_segment_prefix(Register::None);
    changed.set_has_lock_prefix(false);
    changed.set_has_xacquire_prefix(false);
    changed.set_has_xrelease_prefix(false);
    changed.set_is_broadcast(false);
    changed
}

pub fn with_address(instruction: &Instruction, address: Address, segment: Register) -> Instruction {
    let mut changed = *instruction;
    changed.set_memory_base(address.base);
    changed.set_memory_index(address.index);
    changed.set_memory_index_scale(address.scale);
    changed.set_memory_displacement64(address.displacement as u64);
    changed.set_memory_displ_size(if address.base == Register::None { 8 } else { 1 });
    changed.set_segment_prefix(segment);
    changed
}

/// The instruction on the data share, and on the mask share.
pub fn on_shares(instruction: &Instruction, address: Address) -> [Instruction; 2] {
    [address.data(), address.mask()].map(|share| {
        let address = Address {
            displacement: share.displacement,
            ..address
        };
        with_address(instruction, address, share.segment_prefix)
    })
}
