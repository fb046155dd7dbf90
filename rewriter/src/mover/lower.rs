//! Says the same as one instruction in several, so that its constants appear in other bytes.
//!
//! Everything added here (`mov`, `lea`, `not`, `bswap`, `push`, `pop`) leaves the flags alone, and
//! the operation itself stays a single instruction, so a locked one stays atomic.

use iced_x86::{
    Code, Instruction, InstructionInfoFactory, MemoryOperand, Mnemonic, OpKind, Register,
};

use super::{Place, Stub};

/// Caller-saved, so that no unwinder expects a value in them; those without REX come first.
pub(super) const SCRATCH: [Register; 9] = {
    use Register::*;
    [RCX, RDX, RSI, RDI, RAX, R8, R9, R10, R11]
};

/// What is left of a displacement after the rest has gone into a register.
const REMAINDERS: [i64; 6] = [0x11, -0x11, 0x1111, 0x11_1111, 0x1111_1111, -0x1111_1111];

#[derive(Clone, Copy)]
enum Disguise {
    Inverted,
    Swapped,
}

/// Registers that a stub has pushed, below the red zone. [`Register::None`] stands for the flags.
pub(crate) struct Spill(Vec<Register>);

impl Stub {
    /// Emits `instruction` itself if that is allowed, and otherwise the cheapest equivalent.
    pub(super) fn emit_equivalent(
        &mut self,
        instruction: &Instruction,
        bytes: &[u8],
        dead: &[Register],
    ) -> Option<()> {
        let mut near = *instruction;
        near.as_near_branch();
        let relative = near.is_ip_rel_memory_operand() || near.op0_kind() == OpKind::NearBranch64;
        let plain = if relative {
            self.emit(near)
        } else {
            self.emit_with(|_| Some(bytes.to_vec()))
        };
        if plain.is_some() || instruction.mnemonic() == Mnemonic::Nop {
            return Some(());
        }
        let disguises = [Some(Disguise::Inverted), Some(Disguise::Swapped), None];
        let remainders = [None].into_iter().chain(REMAINDERS.map(Some));
        let mut splits =
            remainders.flat_map(|remainder| disguises.map(|disguise| (disguise, remainder)));
        splits.find_map(|(disguise, remainder)| {
            [dead, &[]].into_iter().find_map(|dead| {
                self.attempt(|stub| stub.emit_split(instruction, dead, disguise, remainder))
            })
        })
    }

    fn emit_split(
        &mut self,
        original: &Instruction,
        dead: &[Register],
        disguise: Option<Disguise>,
        remainder: Option<i64>,
    ) -> Option<()> {
        let mut instruction = *original;
        let constant = match disguise {
            Some(disguise) => Some((
                original
                    .try_immediate(original.op_count().checked_sub(1)?)
                    .ok()?,
                disguise,
            )),
            None => None,
        };
        match (original.mnemonic(), constant) {
            (Mnemonic::Mov, Some((value, disguise))) if original.op0_kind() == OpKind::Register => {
                return self.load_constant(original.op0_register(), value, disguise);
            }
            (Mnemonic::Push, Some((value, _))) if original.code() == Code::Pushq_imm32 => {
                self.emit(Instruction::with1(Code::Pushq_imm32, !(value as i32)).ok()?)?;
                self.deepen(8, None);
                return self.emit(
                    Instruction::with1(Code::Not_rm64, MemoryOperand::with_base(Register::RSP))
                        .ok()?,
                );
            }
            _ => {}
        }

        let used = registers_of(original);
        let unused = dead
            .iter()
            .chain(SCRATCH.iter().filter(|r| !dead.contains(r)))
            .filter(|r| !used.contains(r));
        let mut scratch: Vec<_> = unused
            .copied()
            .take(constant.iter().len() + remainder.iter().len())
            .collect();
        let live: Vec<_> = scratch
            .iter()
            .copied()
            .filter(|register| !dead.contains(register))
            .collect();
        let leaves_or_moves_stack = !super::window::falls_through(original)
            || original.is_stack_instruction()
            || (0..original.op_count())
                .any(|n| original.op_register(n).full_register() == Register::RSP);
        if !live.is_empty() && leaves_or_moves_stack {
            return None;
        }
        let spill = self.spill(&live)?;
        self.rebase(&mut instruction)?;
        if let Some(remainder) = remainder {
            self.split_address(&mut instruction, scratch.pop()?, remainder)?;
        }
        match constant {
            Some((value, disguise)) => {
                self.emit_with_register(instruction, scratch.pop()?, value, disguise)?
            }
            None => self.emit(instruction)?,
        }
        self.restore(spill)
    }

    /// Moves all but `remainder` of the base and displacement into `scratch`.
    fn split_address(
        &mut self,
        instruction: &mut Instruction,
        scratch: Register,
        remainder: i64,
    ) -> Option<()> {
        let base = instruction.memory_base();
        let wide =
            (base.is_gpr64() || base == Register::None) && !instruction.memory_index().is_gpr32();
        // An absolute address of four bytes may also be a 32-bit one, which is not sign-extended.
        let signed = i32::try_from(instruction.memory_displacement64() as i64).ok()?;
        if !wide || instruction.op_kinds().all(|kind| kind != OpKind::Memory) {
            return None;
        }
        let most = MemoryOperand::with_base_displ_size(base, i64::from(signed) - remainder, 8);
        self.emit(Instruction::with2(Code::Lea_r64_m, scratch, most).ok()?)?;
        instruction.set_memory_base(scratch);
        instruction.set_memory_displacement64(remainder as u64);
        instruction.set_memory_displ_size(1);
        Some(())
    }

    fn emit_with_register(
        &mut self,
        mut instruction: Instruction,
        scratch: Register,
        value: u64,
        disguise: Disguise,
    ) -> Option<()> {
        let destination = instruction.op0_register();
        let size = if destination == Register::None {
            instruction.memory_size().size()
        } else {
            destination.size()
        };
        let width = width(size)?;
        let scratch = [Register::AX, Register::EAX, Register::RAX][width] + scratch.number() as u32;
        self.load_constant(scratch, value, disguise)?;
        if instruction.mnemonic() == Mnemonic::Imul {
            instruction.set_code(
                [
                    Code::Imul_r16_rm16,
                    Code::Imul_r32_rm32,
                    Code::Imul_r64_rm64,
                ][width],
            );
            instruction.set_op0_register(scratch);
            self.emit(instruction)?;
            return self.emit(
                Instruction::with2(register_forms(Mnemonic::Mov)?[width], destination, scratch)
                    .ok()?,
            );
        }
        instruction.set_code(register_forms(instruction.mnemonic())?[width]);
        instruction.set_op1_kind(OpKind::Register);
        instruction.set_op1_register(scratch);
        self.emit(instruction)
    }

    fn load_constant(&mut self, register: Register, value: u64, disguise: Disguise) -> Option<()> {
        let width = width(register.size())?;
        let unused_bits = 64 - 8 * register.size();
        let (hidden, reveal) = match disguise {
            Disguise::Inverted => (
                !value << unused_bits >> unused_bits,
                [Code::Not_rm16, Code::Not_rm32, Code::Not_rm64][width],
            ),
            Disguise::Swapped => (
                value.swap_bytes() >> unused_bits,
                [None, Some(Code::Bswap_r32), Some(Code::Bswap_r64)][width]?,
            ),
        };
        let load = [
            Code::Mov_r16_imm16,
            Code::Mov_r32_imm32,
            Code::Mov_r64_imm64,
        ][width];
        self.emit(Instruction::with2(load, register, hidden).ok()?)?;
        self.emit(Instruction::with1(reveal, register).ok()?)
    }

    /// Pushes registers, and the flags for [`Register::None`], without touching the red zone.
    pub fn spill(&mut self, registers: &[Register]) -> Option<Spill> {
        if !registers.is_empty() {
            self.move_stack(self.red_zone)?;
        }
        for &register in registers {
            let saved = Some(register).filter(|&register| register != Register::None);
            self.emit(
                saved
                    .map_or(Ok(Instruction::with(Code::Pushfq)), |r| {
                        Instruction::with1(Code::Push_r64, r)
                    })
                    .ok()?,
            )?;
            self.deepen(8, saved);
        }
        Some(Spill(registers.to_vec()))
    }

    pub fn restore(&mut self, Spill(registers): Spill) -> Option<()> {
        for &register in registers.iter().rev() {
            let saved = Some(register).filter(|&register| register != Register::None);
            self.emit(
                saved
                    .map_or(Ok(Instruction::with(Code::Popfq)), |r| {
                        Instruction::with1(Code::Pop_r64, r)
                    })
                    .ok()?,
            )?;
            self.deepen(-8, None);
        }
        if registers.is_empty() {
            Some(())
        } else {
            self.move_stack(-self.red_zone)
        }
    }

    /// Makes an operand that is based on rsp name the same memory as it did before a spill.
    pub fn rebase(&self, instruction: &mut Instruction) -> Option<()> {
        match (&self.place, instruction.memory_base()) {
            (Place::Before { depth: 1.., .. }, Register::ESP) => None,
            (&Place::Before { depth, .. }, Register::RSP) => displace(instruction, depth),
            _ => Some(()),
        }
    }

    fn move_stack(&mut self, down: i32) -> Option<()> {
        if down != 0 {
            let target = MemoryOperand::with_base_displ(Register::RSP, (-down).into());
            self.emit(Instruction::with2(Code::Lea_r64_m, Register::RSP, target).ok()?)?;
            self.deepen(down, None);
        }
        Some(())
    }

    fn deepen(&mut self, bytes: i32, pushed: Option<Register>) {
        if let Place::Before { depth, saved, .. } = &mut self.place {
            *depth += bytes;
            saved.retain(|(_, below)| below <= depth);
            saved.extend(pushed.map(|register| (register, *depth)));
        }
    }
}

pub(super) fn displace(instruction: &mut Instruction, by: i32) -> Option<()> {
    let displacement = i32::try_from(instruction.memory_displacement64() as i64)
        .ok()?
        .checked_add(by)?;
    instruction.set_memory_displacement64(i64::from(displacement) as u64);
    instruction.set_memory_displ_size(1);
    Some(())
}

fn registers_of(instruction: &Instruction) -> Vec<Register> {
    let mut factory = InstructionInfoFactory::new();
    let accessed = factory
        .info(instruction)
        .used_registers()
        .iter()
        .map(|used| used.register());
    accessed
        .chain([instruction.memory_base(), instruction.memory_index()])
        .map(Register::full_register)
        .collect()
}

/// An index into the tables of 16-, 32- and 64-bit forms.
fn width(size: usize) -> Option<usize> {
    [2, 4, 8].iter().position(|&candidate| candidate == size)
}

/// The forms that take from a register what another form takes as an immediate.
fn register_forms(mnemonic: Mnemonic) -> Option<[Code; 3]> {
    use Code::*;
    Some(match mnemonic {
        Mnemonic::Adc => [Adc_rm16_r16, Adc_rm32_r32, Adc_rm64_r64],
        Mnemonic::Add => [Add_rm16_r16, Add_rm32_r32, Add_rm64_r64],
        Mnemonic::And => [And_rm16_r16, And_rm32_r32, And_rm64_r64],
        Mnemonic::Cmp => [Cmp_rm16_r16, Cmp_rm32_r32, Cmp_rm64_r64],
        Mnemonic::Mov => [Mov_rm16_r16, Mov_rm32_r32, Mov_rm64_r64],
        Mnemonic::Or => [Or_rm16_r16, Or_rm32_r32, Or_rm64_r64],
        Mnemonic::Sbb => [Sbb_rm16_r16, Sbb_rm32_r32, Sbb_rm64_r64],
        Mnemonic::Sub => [Sub_rm16_r16, Sub_rm32_r32, Sub_rm64_r64],
        Mnemonic::Test => [Test_rm16_r16, Test_rm32_r32, Test_rm64_r64],
        Mnemonic::Xor => [Xor_rm16_r16, Xor_rm32_r32, Xor_rm64_r64],
        _ => return None,
    })
}
