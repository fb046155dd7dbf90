//! Bounds the arguments of `printf` and its kin by their format, where that is a constant.

use harden_elf::{Image, Vaddr, abi};
use iced_x86::{Instruction, Mnemonic, OpKind};

use super::registers::ARGUMENTS;

/// The address in the file that each general register is known to hold.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Constants([Option<u32>; 16]);

impl Constants {
    pub fn join(&mut self, other: &Constants) {
        for (own, other) in self.0.iter_mut().zip(other.0) {
            own.take_if(|own| Some(*own) != other);
        }
    }

    pub fn forget(&mut self, registers: u16) {
        for (number, constant) in self.0.iter_mut().enumerate() {
            constant.take_if(|_| registers & 1 << number != 0);
        }
    }

    /// `changed` has the general registers that the instruction may write.
    pub fn run(&mut self, instruction: &Instruction, changed: u16, image: &Image) {
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        let address = match (instruction.mnemonic(), instruction.op1_kind()) {
            (Mnemonic::Lea, _) if first.is_gpr64() && instruction.is_ip_rel_memory_operand() => {
                Some(instruction.memory_displacement64())
            }
            (Mnemonic::Mov, OpKind::Immediate32) if !image.is_position_independent() => {
                Some(instruction.immediate(1))
            }
            (Mnemonic::Mov, _) if second.is_gpr64() => self.0[second.number()].map(u64::from),
            _ => None,
        };
        self.forget(changed);
        if let (Some(address), true) = (address, first.is_gpr64() || first.is_gpr32()) {
            self.0[first.number()] = address.try_into().ok();
        }
    }

    /// The most argument registers of a call whose format is the argument with this index.
    pub fn registers_for(&self, format: u8, image: &Image) -> Option<u8> {
        let register = ARGUMENTS.get(usize::from(format))?.trailing_zeros();
        let at = Vaddr(self.0[register as usize]?.into());
        let mut segments = image.segments().iter();
        segments.find(|s| s.is_load() && s.contains(at) && s.flags & abi::PF_W == 0)?;
        let bytes = image.read_to_end(at)?;
        let text = &bytes[..bytes.iter().position(|&byte| byte == 0)?];
        let marks = text.iter().filter(|byte| b"%*".contains(byte)).count();
        let count = (usize::from(format) + 1 + marks).min(ARGUMENTS.len());
        // With `$`, a conversion names any argument.
        (!text.contains(&b'$')).then_some(count as u8)
    }
}
