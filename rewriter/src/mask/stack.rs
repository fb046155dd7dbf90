//! Pushes, pops, and the value of rsp.
//!
//! rsp holds a real address, and the program sees its alias: it is converted wherever it is read or
//! set. Return addresses are the one thing in a frame that is not masked.

use harden_runtime::mask::BASE;
use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::address::{Address, Place};
use super::alignment::Low;
use super::emitter::{Emitter, based};
use super::registers::{ANY, MOVE, RBP, RSP, general, number, sized, wide};

const WORD: i64 = 8;

pub fn is_return_address(height: Option<i64>) -> bool {
    height.is_some_and(|height| (0..WORD).contains(&height))
}

impl Emitter<'_> {
    /// The word at this distance from rsp, unless it is the return address.
    fn stack_word(&self, distance: i64, height: Option<i64>) -> Option<Place> {
        let height = height.map(|height| height + distance);
        let inline = Place::Inline(Address::at(Register::RSP, distance), Low::exactly(0));
        (!is_return_address(height)).then(|| self.slots.place_at(height).unwrap_or(inline))
    }

    fn move_stack(&mut self, distance: i64) -> Option<()> {
        self.give_back_spills()?;
        self.note_moves(1 << RSP, Some(distance));
        emit!(
            self,
            Code::Lea_r64_m,
            Register::RSP,
            based(Register::RSP, distance)
        );
        Some(())
    }

    /// Loads the instruction's memory operand, which is masked if it has a `place`.
    pub fn load_operand(
        &mut self,
        to: u32,
        instruction: &Instruction,
        place: Option<Place>,
    ) -> Option<()> {
        let Some(place) = place else {
            let mut operand = Address::of(instruction).plain();
            operand.segment_prefix = instruction.segment_prefix();
            emit!(self, Code::Mov_r64_rm64, wide(to), operand);
            return Some(());
        };
        self.load_general(to, WORD as usize, place)
    }

    pub fn lower_push(&mut self, instruction: &Instruction, place: Option<Place>) -> Option<()> {
        (i64::from(instruction.stack_pointer_increment()) == -WORD).then_some(())?;
        let Some(top) = self.stack_word(-WORD, self.step().heights.rsp) else {
            self.give_back_spills()?;
            return place.is_none().then(|| self.code.put(instruction))?;
        };
        let register = instruction.op0_register();
        let is_own = register.is_gpr64() && register != Register::RSP;
        let value = if is_own {
            number(register)
        } else {
            self.take_general(ANY)?
        };
        match instruction.op0_kind() {
            // The flags pass through the clear, in the word that is then masked.
            _ if instruction.mnemonic() == Mnemonic::Pushfq => {
                emit!(self, Code::Pushfq);
                emit!(self, Code::Pop_r64, wide(value));
            }
            _ if is_own => {}
            OpKind::Register if register == Register::RSP => {
                self.load_alias(value, Address::at(register, 0))?
            }
            OpKind::Memory => self.load_operand(value, instruction, place)?,
            _ => emit!(
                self,
                Code::Mov_rm64_imm32,
                wide(value),
                instruction.try_immediate(0).ok()? as i32
            ),
        }
        self.ran();
        self.store_general(
            value,
            WORD as usize,
            top,
            !is_own || self.is_spent(register),
        )?;
        self.move_stack(-WORD)
    }

    pub fn lower_pop(&mut self, instruction: &Instruction, place: Option<Place>) -> Option<()> {
        let register = instruction.op0_register();
        (i64::from(instruction.stack_pointer_increment()) == WORD && register != Register::RSP)
            .then_some(())?;
        let Some(top) = self.stack_word(0, self.step().heights.rsp) else {
            self.give_back_spills()?;
            return place.is_none().then(|| self.code.put(instruction))?;
        };
        let value = if register.is_gpr64() {
            number(register)
        } else {
            self.take_general(ANY)?
        };
        self.load_general(value, WORD as usize, top)?;
        self.ran();
        // An operand that is based on rsp counts from its new value.
        let moved = |address: Address| address.plus(if address.is_real() { WORD } else { 0 });
        match (instruction.mnemonic(), place) {
            _ if register.is_gpr64() => {}
            (Mnemonic::Popfq, _) => {
                emit!(
                    self,
                    Code::Mov_rm64_r64,
                    based(Register::RSP, 0),
                    wide(value)
                );
                self.give_back_spills()?;
                return self.code.put(instruction);
            }
            (_, Some(Place::Inline(address, low))) => {
                self.store_general(value, 8, Place::Inline(moved(address), low), true)?
            }
            (_, Some(Place::Shared(address))) => {
                self.store_general(value, 8, Place::Shared(moved(address)), true)?
            }
            (_, None) if instruction.op0_kind() == OpKind::Memory => {
                let mut operand = moved(Address::of(instruction)).plain();
                operand.segment_prefix = instruction.segment_prefix();
                emit!(self, Code::Mov_rm64_r64, operand, wide(value));
            }
            _ => return None,
        }
        self.move_stack(WORD)
    }

    pub fn lower_leave(&mut self) -> Option<()> {
        self.set_stack(RBP, 0)?;
        self.load_general(
            RBP,
            WORD as usize,
            self.stack_word(0, self.step().heights.rbp)?,
        )?;
        self.move_stack(WORD)
    }

    /// rsp never holds an alias, since a signal may come at any time.
    fn set_stack(&mut self, alias: u32, distance: i64) -> Option<()> {
        let was_parked = self.borrowed.parked() >> alias & 1;
        self.give_back_spills()?;
        (self.borrowed.parked() >> alias & 1 == was_parked).then_some(())?;
        self.note_moves(1 << RSP, None);
        let alias = wide(alias);
        if self.free_general() != 0 {
            let base = wide(self.take_general(ANY)?);
            emit!(self, Code::Mov_r64_imm64, base, BASE);
            let sum = Address {
                index: base,
                ..Address::at(alias, distance)
            };
            emit!(self, Code::Lea_r64_m, Register::RSP, sum.plain());
            return Some(());
        }
        // Rotated, the base fits a displacement. The sum's carry comes round into bit 0.
        let (turn, turned) = (
            BASE.trailing_zeros(),
            (BASE >> BASE.trailing_zeros()) as i64,
        );
        for added in [turned, -turned] {
            emit!(self, Code::VEX_Rorx_r64_rm64_imm8, alias, alias, turn);
            emit!(self, Code::Lea_r64_m, alias, based(alias, added));
            emit!(
                self,
                Code::VEX_Rorx_r64_rm64_imm8,
                alias,
                alias,
                u64::BITS - turn
            );
            if added == turned {
                emit!(
                    self,
                    Code::Lea_r64_m,
                    Register::RSP,
                    based(alias, distance - 1)
                );
            }
        }
        Some(())
    }

    /// For an instruction that has rsp as an operand, or as the base of a `lea`.
    pub fn lower_stack_pointer(
        &mut self,
        instruction: &Instruction,
        place: Option<Place>,
    ) -> Option<()> {
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        let address = match instruction.mnemonic() {
            Mnemonic::Lea => Some(Address::of(instruction)),
            Mnemonic::Mov if first.is_gpr64() && second.is_gpr64() => Some(Address::at(second, 0)),
            _ => None,
        };
        let adjusts = matches!(
            instruction.mnemonic(),
            Mnemonic::Add | Mnemonic::Sub | Mnemonic::And
        ) && self.step().memory.is_none();
        match address {
            _ if first == Register::RSP && address.map_or(adjusts, Address::is_real) => {
                self.give_back_spills()?;
                self.code.put(instruction)
            }
            Some(address)
                if first == Register::RSP
                    && address.index == Register::None
                    && address.base.is_gpr64() =>
            {
                self.set_stack(number(address.base), address.displacement)
            }
            Some(address) if address.is_real() && first.is_gpr64() && address.index != first => {
                self.load_alias(number(first), address)
            }
            Some(address) if address.is_real() => {
                let value = number(self.pin(address)?.base);
                emit!(
                    self,
                    sized(MOVE, first.size()),
                    first,
                    general(value, first.size())
                );
                Some(())
            }
            _ => self.with_stand_in(instruction, place),
        }
    }

    fn with_stand_in(&mut self, instruction: &Instruction, place: Option<Place>) -> Option<()> {
        let (step, stand_in) = (self.step(), self.take_general(ANY)?);
        if step.takes_value_of(Register::RSP) {
            self.load_alias(stand_in, Address::at(Register::RSP, 0))?;
        }
        let mut changed = *instruction;
        for operand in 0..instruction.op_count() {
            let register = instruction.op_register(operand);
            if register.full_register() == Register::RSP {
                changed.set_op_register(operand, general(stand_in, register.size()));
            }
        }
        match place.zip(step.memory) {
            Some((place, memory)) => self.lower_access(&changed, memory, place)?,
            None => self.code.put(&changed)?,
        }
        match step.written >> RSP & 1 {
            0 => Some(()),
            _ => self.set_stack(stand_in, 0),
        }
    }
}
