//! What instructions read and overwrite.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::Registers;
use super::registers::{ARGUMENTS, RAX, RSP};
use crate::liveness::{may_keep_flags, writes};

/// Of one instruction or a sequence. That of a call leaves out the callee.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Effect {
    /// The values from before that it may read.
    pub reads: Registers,
    /// Nothing of their earlier values is left.
    pub kills: Registers,
    /// It may put a value in them. Clearing the upper part of a vector does not count.
    pub makes: Registers,
}

impl Effect {
    pub fn of(instruction: &Instruction, info: &mut InstructionInfoFactory) -> Effect {
        let mut effect = Effect::default();
        effect.reads.general = RSP;
        let low_vectors = Registers::vectors(0xffff);
        match instruction.mnemonic() {
            Mnemonic::Vzeroupper => effect.kills = low_vectors.upper(),
            Mnemonic::Vzeroall => (effect.kills, effect.makes.xmm) = (low_vectors, low_vectors.xmm),
            Mnemonic::Syscall => {
                let [rdi, rsi, rdx, rcx, r8, r9] = ARGUMENTS;
                effect.reads.general |=
                    RAX | rdi | rsi | rdx | r8 | r9 | Registers::of(Register::R10).general;
                effect.kills = Registers::general(RAX | rcx) | Registers::of(Register::R11);
                effect.makes = effect.kills;
            }
            Mnemonic::Sysenter | Mnemonic::Int => {
                (effect.reads, effect.makes) = (Registers::ALL, Registers::general(RAX))
            }
            _ if instruction.is_save_restore_instruction() => {
                effect.makes = Registers::vectors(u32::MAX);
                effect.reads |= effect.makes;
                effect.add_operands(instruction, info);
            }
            _ => effect.add_operands(instruction, info),
        }
        effect
    }

    fn add_operands(&mut self, instruction: &Instruction, info: &mut InstructionInfoFactory) {
        self.reads |= Registers::flags(instruction.rflags_read()) & Registers::ALL;
        if !may_keep_flags(instruction) {
            self.kills |= Registers::flags(instruction.rflags_modified()) & Registers::ALL;
        }
        // A bit scan of zero leaves its destination as it was.
        let may_keep = matches!(instruction.mnemonic(), Mnemonic::Bsf | Mnemonic::Bsr);
        let ignored = ignored_input(instruction);
        let named = Registers::of(instruction.op0_register());
        for used in info.info(instruction).used_registers() {
            let (register, access) = (used.register(), used.access());
            let parts = Registers::of(register);
            if !matches!(access, OpAccess::Write | OpAccess::CondWrite) {
                self.reads |= parts - ignored;
            }
            if writes(access) {
                self.makes |= parts - (parts.upper() - named);
            }
            let is_whole = !register.is_gpr8() && !register.is_gpr16();
            if matches!(access, OpAccess::Write | OpAccess::ReadWrite) && is_whole && !may_keep {
                self.kills |= parts;
            }
        }
    }

    pub fn before(&self, after: Registers) -> Registers {
        (after - self.kills) | self.reads
    }

    pub fn then(self, next: Effect) -> Effect {
        Effect {
            reads: self.before(next.reads),
            kills: self.kills | next.kills,
            makes: (self.makes - next.kills) | next.makes,
        }
    }
}

/// An operand whose value does not matter. The decoder knows of `xor` and `sub` in all their forms.
fn ignored_input(instruction: &Instruction) -> Registers {
    use Mnemonic::*;
    let Some(first) = instruction.op_count().checked_sub(2) else {
        return Registers::NONE;
    };
    let register = instruction.op_register(first);
    let small = (
        instruction.op_kind(first + 1),
        instruction.immediate8() as i8,
    );
    let is_small =
        |value| matches!(small, (OpKind::Immediate8to32 | OpKind::Immediate8to64, v) if v == value);
    let is_ignored = match instruction.mnemonic() {
        Sbb | Pcmpeqb | Pcmpeqw | Pcmpeqd | Pcmpeqq | Vpcmpeqb | Vpcmpeqw | Vpcmpeqd | Vpcmpeqq => {
            register == instruction.op_register(first + 1)
        }
        Or => is_small(-1),
        And => is_small(0),
        _ => false,
    };
    match is_ignored {
        true => Registers::of(register),
        false => Registers::NONE,
    }
}
