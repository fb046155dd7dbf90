//! Where an operand is, and how its shares are addressed.

use super::alignment::Low;
use super::emitter::Emitter;
use super::registers::{ANY, RBX, RDI, RSI, is_high_byte, number, wide};
use harden_runtime::mask::{BASE, DISTANCE};
use iced_x86::{Code, Instruction, MemoryOperand, Register};

/// An alias, unless it is based on rsp.
#[derive(Clone, Copy)]
pub struct Address {
    pub base: Register,
    pub index: Register,
    pub scale: u32,
    pub displacement: i64,
}

impl Address {
    pub fn of(instruction: &Instruction) -> Self {
        Self {
            base: instruction.memory_base(),
            index: instruction.memory_index(),
            scale: instruction.memory_index_scale(),
            displacement: instruction.memory_displacement64() as i64,
        }
    }

    pub fn at(base: Register, displacement: i64) -> Self {
        Self {
            base,
            index: Register::None,
            scale: 1,
            displacement,
        }
    }

    pub fn plus(self, distance: i64) -> Self {
        let displacement = self.displacement + distance;
        Self {
            displacement,
            ..self
        }
    }

    pub fn is_real(self) -> bool {
        self.base == Register::RSP
    }

    pub fn registers(self) -> u32 {
        let general = [self.base, self.index]
            .into_iter()
            .filter(|register| register.is_gpr());
        general.fold(0, |set, register| set | 1 << number(register))
    }

    fn operand(self, segment: Register) -> MemoryOperand {
        let size = match self.base {
            Register::None => 8,
            _ => u32::from(self.displacement != 0),
        };
        MemoryOperand::new(
            self.base,
            self.index,
            self.scale,
            self.displacement,
            size,
            false,
            segment,
        )
    }

    /// As the original instruction has it.
    pub fn plain(self) -> MemoryOperand {
        self.operand(Register::None)
    }

    pub fn data(self) -> MemoryOperand {
        self.operand(if self.is_real() {
            Register::None
        } else {
            Register::GS
        })
    }

    pub fn mask(self) -> MemoryOperand {
        self.plus(DISTANCE).data()
    }

    pub fn anchor(self) -> Option<(Register, i64)> {
        (self.index == Register::None).then_some((self.base, self.displacement))
    }
}

/// How an operand's masked bytes are reached.
#[derive(Clone, Copy)]
pub enum Place {
    Inline(Address, Low),
    Shared(Address),
    /// Through the helpers that make a load and a store one step.
    Locked(Address),
    /// It is a slot of the frame that lives in this vector register.
    Register(u32),
}

impl Emitter<'_> {
    /// `to` is not the index of an address that is based on rsp.
    pub fn load_alias(&mut self, to: u32, address: Address) -> Option<()> {
        let to = wide(to);
        if !address.is_real() {
            emit!(self, Code::Lea_r64_m, to, address.plain());
            return Some(());
        }
        (address.index != to).then_some(())?;
        emit!(self, Code::Mov_r64_imm64, to, BASE.wrapping_neg());
        emit!(
            self,
            Code::Lea_r64_m,
            to,
            Address {
                index: to,
                scale: 1,
                ..address
            }
            .plain()
        );
        if address.index != Register::None {
            emit!(
                self,
                Code::Lea_r64_m,
                to,
                Address {
                    base: to,
                    displacement: 0,
                    ..address
                }
                .plain()
            );
        }
        Some(())
    }

    /// Puts an address in a register that the instruction leaves alone.
    pub fn pin(&mut self, address: Address) -> Option<Address> {
        let register = self.take_pointer()?;
        self.load_alias(register, address)?;
        Some(Address::at(wide(register), 0))
    }

    /// A register that the instruction can have as a base. One with `ah` takes no REX prefix.
    pub fn take_pointer(&mut self) -> Option<u32> {
        let instruction = &self.step().instruction;
        let has_high_byte =
            (0..instruction.op_count()).any(|n| is_high_byte(instruction.op_register(n)));
        let without_rex =
            || (1 << RSI | 1 << RDI | 1 << RBX) & !self.step().general & !self.taken_general;
        self.take_general(if has_high_byte && without_rex() != 0 {
            without_rex()
        } else {
            ANY
        })
    }
}
