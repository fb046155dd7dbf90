//! Chooses the replacement of each instruction that is no branch.

use harden_runtime::mask::{self, DISTANCE};
use iced_x86::{Code, CpuidFeature, Instruction, Mnemonic, Register};

use super::address::{Address, Place};
use super::alignment::Low;
use super::assembly::{Aim, Origin};
use super::emitter::{Emitter, based, relative};
use super::operands::with_address;
use super::registers::{RSP, wide};
use super::stack::is_return_address;

const EFAULT: i64 = 14;

/// What a version of the code knows of an instruction's memory operand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Plain,
    Inline(Low),
    Shared,
}

pub fn is_locked(instruction: &Instruction) -> bool {
    instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg
}

/// VIA's ciphers and hashes work on buffers that no operand names.
fn is_padlock(instruction: &Instruction) -> bool {
    use CpuidFeature::*;
    matches!(
        instruction.cpuid_features(),
        [PADLOCK_ACE | PADLOCK_PHE | PADLOCK_PMM | PADLOCK_RNG | PADLOCK_GMI | PADLOCK_UNDOC]
    )
}

impl Emitter<'_> {
    /// The operand's address, with that of a secret variable made its alias.
    fn address(&mut self, instruction: &Instruction) -> Option<Address> {
        let address = Address::of(instruction);
        if address.base == Register::RIP {
            let at = harden_elf::Vaddr(instruction.memory_displacement64());
            let (pages, slot) = self.settings.variable_at(at)?;
            let base = wide(self.take_pointer()?);
            emit!(self, Code::Mov_r64_rm64, base, relative(*slot));
            return Some(Address::at(base, (at - pages.start) as i64));
        }
        match i32::try_from(address.displacement + DISTANCE) {
            Ok(_) => Some(address),
            Err(_) => self.pin(address),
        }
    }

    /// The instruction as it is to be made, and where its operand is if that is masked.
    pub fn locate(&mut self, way: Way) -> Option<(Instruction, Option<Place>)> {
        let step = self.step();
        let instruction = &step.instruction;
        let height = step.height_of(instruction);
        let place = match (way, step.memory) {
            (_, None) => None,
            // A `ret` would leave the copies.
            (_, Some(memory)) if is_return_address(height) && memory.writes && !memory.reads => {
                return None;
            }
            (Way::Plain, _)
                if instruction.memory_base() == Register::RSP
                    && height.is_none()
                    && !instruction.has_segment_prefix() =>
            {
                let address = self.pin(Address::of(instruction))?;
                return Some((with_address(instruction, address, Register::None), None));
            }
            (Way::Plain, _)
                if instruction.memory_base() == Register::RBP && is_return_address(height) =>
            {
                return Some((
                    with_address(instruction, Address::of(instruction), Register::GS),
                    None,
                ));
            }
            (Way::Plain, _) => None,
            _ if self.slots.place_at(height).is_some() => self.slots.place_at(height),
            (Way::Inline(low), _) => Some(Place::Inline(self.address(instruction)?, low)),
            (Way::Shared, _) if is_locked(instruction) => {
                Some(Place::Locked(self.address(instruction)?))
            }
            (Way::Shared, _) => Some(Place::Shared(self.address(instruction)?)),
        };
        Some((*instruction, place))
    }

    /// The very bytes, where they can move.
    fn copy(&mut self, instruction: &Instruction) -> Option<()> {
        if instruction.is_ip_rel_memory_operand() || *instruction != self.step().instruction {
            return self.code.put(instruction);
        }
        self.code.put_bytes(
            self.source
                .image
                .read(self.step().at(), instruction.len())?,
        );
        Some(())
    }

    pub fn lower(&mut self, way: Way) -> Option<()> {
        use Mnemonic::*;
        let step = self.step();
        (step.instruction.segment_prefix() != Register::GS).then_some(())?;
        let (instruction, place) = self.locate(way)?;
        let names_stack = step.takes_value_of(Register::RSP)
            || instruction.op0_register().full_register() == Register::RSP;
        match (instruction.mnemonic(), place.zip(step.memory)) {
            (Nop | Endbr64 | Reservednop, _) => {}
            // Prefetching an alias would only walk the kernel's page tables.
            (Prefetchnta | Prefetcht0 | Prefetcht1 | Prefetcht2 | Prefetchw | Prefetch, _) => {}
            (Push | Pushfq, _) => return self.lower_push(&instruction, place),
            (Pop | Popfq, _) => return self.lower_pop(&instruction, place),
            (Leave, _) if instruction.code() == Code::Leaveq => self.lower_leave()?,
            (Syscall, _) => self.lower_system_call()?,
            _ if is_padlock(&instruction) => self.stop(mask::STOP_INSTRUCTION)?,
            _ if instruction.is_string_instruction() => self.lower_string(&instruction)?,
            _ if names_stack => self.lower_stack_pointer(&instruction, place)?,
            _ if step.written >> RSP & 1 != 0 => return None,
            (_, Some((place, memory))) => self.lower_access(&instruction, memory, place)?,
            (_, None) => self.copy(&instruction)?,
        }
        self.note_moves(step.written, None);
        Some(())
    }

    /// The kernel raises no fault for an alias.
    fn lower_system_call(&mut self) -> Option<()> {
        let (failed, done) = (self.code.label(), self.code.label());
        self.give_back_all()?;
        // A signal that was held back here would wait for as long as the call does.
        self.code.note(Origin {
            offset: self.code.len(),
            original: self.step().at(),
            describes_frame: true,
            depth: 0,
            is_listed: true,
        });
        emit!(self, Code::Syscall);
        emit!(
            self,
            Code::Lea_r64_m,
            Register::RCX,
            based(Register::RAX, EFAULT)
        );
        self.code
            .jump_like(Code::Jrcxz_rel8_64, Aim::Label(failed))?;
        self.code.jump(Aim::Label(done));
        self.code.bind(failed);
        self.stop(mask::STOP_SYSTEM_CALL)?;
        self.code.bind(done);
        Some(())
    }

    /// An instruction that cannot be masked is given the alias. It then faults, and the runtime
    /// carries it out or stops the program.
    pub fn leave_to_runtime(&mut self) -> Option<()> {
        let step = self.step();
        let instruction = &step.instruction;
        let is_simple = step.memory.is_some()
            && step.written >> RSP & 1 == 0
            && !step.takes_value_of(Register::RSP)
            && instruction.segment_prefix() != Register::GS
            && !is_return_address(step.height_of(instruction));
        is_simple.then_some(())?;
        let mut address = self.address(instruction)?;
        if address.is_real() {
            let base = self.pin(Address::at(Register::RSP, 0))?.base;
            address = Address { base, ..address };
        }
        self.code
            .put(&with_address(instruction, address, Register::None))?;
        self.note_moves(step.written, None);
        Some(())
    }
}
