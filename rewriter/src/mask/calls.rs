//! Calls, and jumps that leave a function.

use harden_cfg::{CallFacts, Target};
use harden_elf::Vaddr;
use harden_runtime::mask::{self, call_mark};
use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::assembly::{Aim, Origin};
use super::emitter::{Emitter, relative};
use super::lower::Way;
use super::registers::{
    R11, RAX, RCX, RDI, RDX, RSI, general, members, number, vector_xor, wide, xmm,
};
use super::source::Call;
use super::step::live_vectors;

const ARGUMENTS: [u32; 6] = [RDI, RSI, RDX, RCX, 8, 9];
/// `nop [rax + distance]`.
const LONG_NOP: [u8; 3] = [0x0f, 0x1f, 0x80];

impl Emitter<'_> {
    fn call_facts(&self) -> CallFacts {
        let mut facts = self.source.flow.call(self.step().at());
        let target = Vaddr(self.step().instruction.near_branch_target());
        facts.vectors &= self.source.stubs.takes_vectors(target);
        facts
    }

    /// Puts the target of an indirect branch in `to`, unless it is in a register already.
    pub fn load_target(&mut self, to: u32, way: Way) -> Option<u32> {
        if self.step().instruction.op0_kind() == OpKind::Register {
            return Some(number(self.step().instruction.op0_register()));
        }
        self.give_back(1 << to & !self.taken_general, 0)?;
        self.taken_general |= 1 << to;
        let (instruction, place) = self.locate(way)?;
        (instruction.memory_size().size() == 8).then_some(())?;
        self.load_operand(to, &instruction, place)?;
        Some(to)
    }

    /// Leaves the target in r11 for the runtime, with nothing borrowed.
    pub fn aim_with(&mut self, target: u32) -> Option<()> {
        self.borrowed.abandon(R11);
        if target != R11 {
            emit!(self, Code::Mov_rm64_r64, Register::R11, wide(target));
        }
        self.give_back_all()
    }

    fn aim_at(&mut self, call: &Call) -> Option<()> {
        match *call {
            Call::Slot(slot) => emit!(self, Code::Mov_r64_rm64, Register::R11, relative(slot)),
            Call::Stub(stub) => emit!(self, Code::Lea_r64_m, Register::R11, relative(stub)),
            Call::Copy(_) | Call::KeepingStub(_) => {}
        }
        Some(())
    }

    fn note_return_address(&mut self) {
        let original = Vaddr(self.step().instruction.next_ip());
        self.code.note(Origin {
            offset: self.code.len(),
            original,
            describes_frame: false,
            depth: 0,
            is_listed: true,
        });
    }

    fn call_through(&mut self, link: u64) -> Option<()> {
        emit!(self, Code::Call_rm64, self.link(link));
        self.note_return_address();
        let facts = self.call_facts();
        self.code.put_bytes(&call_mark(
            facts.stack_words,
            facts.registers,
            facts.vectors,
        ));
        Some(())
    }

    fn call_keeping(&mut self, stub: Vaddr) -> Option<()> {
        // The gate saves the registers of a result in the clear, so dead secrets must leave them.
        let live = self.step().before;
        for dead in members(!u32::from(live.general) & (1 << RAX | 1 << RDX)) {
            emit!(self, Code::Mov_r32_imm32, general(dead, 4), 0);
        }
        let needed = match self.source.stubs.takes_vectors(stub) {
            true => live_vectors(live),
            false => live_vectors(live) & live_vectors(self.step().after),
        };
        for dead in members(!needed & 0b11).map(xmm) {
            emit!(self, vector_xor(16, 0), dead, dead, dead);
        }
        self.call_through(mask::LINK_CALL_KEEPING)?;
        self.code.put_relative(&LONG_NOP, Aim::File(stub));
        Some(())
    }

    fn is_descriptor_call(&self, instruction: &Instruction) -> bool {
        let earlier = self.routine.steps[..self.index].iter().rev();
        let mut writers = earlier
            .map(|step| &step.instruction)
            .filter(|i| i.op0_register() == Register::RAX);
        instruction.memory_base() == Register::RAX
            && writers.next().is_some_and(|lea| {
                lea.mnemonic() == Mnemonic::Lea
                    && lea.is_ip_rel_memory_operand()
                    && self
                        .source
                        .descriptors
                        .contains(&Vaddr(lea.memory_displacement64()))
            })
    }

    pub fn lower_call(&mut self, way: Way) -> Option<()> {
        let instruction = &self.step().instruction;
        if self.is_descriptor_call(instruction) {
            self.give_back_all()?;
            self.code.put(instruction)?;
            self.note_return_address();
        } else if instruction.is_call_near() {
            let call = self.source.call(Vaddr(instruction.near_branch64()));
            self.give_back_all()?;
            self.aim_at(&call)?;
            match call {
                Call::Copy(entry) => self.call_copy(entry)?,
                Call::KeepingStub(stub) => self.call_keeping(stub)?,
                Call::Slot(_) | Call::Stub(_) => self.call_through(mask::LINK_CALL)?,
            }
        } else {
            let target = self.load_target(R11, way)?;
            self.aim_with(target)?;
            self.call_through(mask::LINK_CALL)?;
        }
        self.borrowed.mask = None;
        Some(())
    }

    fn call_copy(&mut self, entry: Vaddr) -> Option<()> {
        // A call of the next instruction asks for the program counter.
        let is_real = entry.0 != self.step().instruction.next_ip()
            || self.source.cfg.function_at(entry).is_some();
        (self.source.has_copy(entry) && is_real).then_some(())?;
        self.code.call(Aim::Copy(entry));
        self.note_return_address();
        // The callee may pass them on by a jump.
        let stack_words = self.call_facts().stack_words;
        if stack_words > 0 {
            self.code
                .put_bytes(&call_mark(stack_words, ARGUMENTS.len() as u8, true));
        }
        Some(())
    }

    /// A tail call of the target in r11. Foreign code may write any argument register to its frame.
    pub fn jump_through_runtime(&mut self) -> Option<()> {
        let facts = self.call_facts();
        let is_import = self
            .source
            .cfg
            .branch_at(self.step().at())
            .is_some_and(|branch| branch.target != Target::Unknown);
        for &unused in ARGUMENTS.iter().skip(facts.registers.into()) {
            emit!(
                self,
                Code::Xor_r32_rm32,
                general(unused, 4),
                general(unused, 4)
            );
        }
        for unused in (0..8).filter(|_| is_import && !facts.vectors) {
            emit!(
                self,
                vector_xor(16, 0),
                xmm(unused),
                xmm(unused),
                xmm(unused)
            );
        }
        emit!(self, Code::Jmp_rm64, self.link(mask::LINK_JUMP));
        Some(())
    }

    /// Goes on at an address outside the function. Nothing is borrowed.
    pub fn leave_for(&mut self, target: Vaddr) -> Option<()> {
        let call = self.source.call(target);
        self.aim_at(&call)?;
        match call {
            Call::Copy(entry) if self.source.has_copy(entry) => self.code.jump(Aim::Copy(entry)),
            Call::Copy(_) => self.stop(mask::STOP_JUMP)?,
            Call::KeepingStub(stub) => {
                self.call_keeping(stub)?;
                emit!(self, Code::Retnq);
            }
            Call::Slot(_) | Call::Stub(_) => self.jump_through_runtime()?,
        }
        Some(())
    }
}
