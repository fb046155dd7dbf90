//! The state in which one function's masked code is written.

use std::ops::Range;

use harden_cfg::Registers;
use harden_elf::Vaddr;
use harden_runtime::mask::{self, Generator};
use iced_x86::{Code, MemoryOperand, Register};

use super::assembly::Assembly;
use super::routine::Routine;
use super::scratch::Borrowed;
use super::slots::Slots;
use super::source::Source;
use super::step::Step;

/// What all the copies of a file have in common.
pub struct Settings<'a> {
    pub generator: Generator,
    pub links: Vaddr,
    /// Pages of secret variables, each with the word that holds their alias.
    pub variables: &'a [(Range<Vaddr>, Vaddr)],
}

impl Settings<'_> {
    pub fn variable_at(&self, at: Vaddr) -> Option<&(Range<Vaddr>, Vaddr)> {
        self.variables.iter().find(|(pages, _)| pages.contains(&at))
    }
}

pub struct Emitter<'a> {
    pub source: &'a Source<'a>,
    pub settings: &'a Settings<'a>,
    pub routine: &'a Routine,
    pub slots: &'a Slots,
    pub code: Assembly,
    pub borrowed: Borrowed,
    pub index: usize,
    /// What is live before the current instruction, or after it once its own part has run.
    pub live: Registers,
    /// The registers that hold the values of its replacement.
    pub taken_general: u32,
    pub taken_vectors: u32,
}

pub fn relative(at: Vaddr) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RIP, at.0 as i64)
}

pub fn based(base: Register, displacement: i64) -> MemoryOperand {
    MemoryOperand::with_base_displ_size(base, displacement, u32::from(displacement != 0))
}

/// A field of the thread's generator.
pub fn thread_local(offset: i64) -> MemoryOperand {
    MemoryOperand::new(
        Register::None,
        Register::None,
        1,
        offset,
        8,
        false,
        Register::FS,
    )
}

impl<'a> Emitter<'a> {
    pub fn new(
        source: &'a Source,
        settings: &'a Settings,
        routine: &'a Routine,
        slots: &'a Slots,
    ) -> Self {
        Self {
            source,
            settings,
            routine,
            slots,
            code: Assembly::new(),
            borrowed: Borrowed::default(),
            index: 0,
            live: Registers::default(),
            taken_general: 0,
            taken_vectors: 0,
        }
    }

    pub fn step(&self) -> &'a Step {
        &self.routine.steps[self.index]
    }

    pub fn link(&self, offset: u64) -> MemoryOperand {
        relative(self.settings.links + offset)
    }

    pub fn has_live_flags(&self) -> bool {
        self.live.flags != 0
    }

    /// The instruction's work on registers is done, and what follows must keep its results.
    pub fn ran(&mut self) {
        self.live = self.step().after;
    }

    /// Ends the program with one of the `STOP_` causes.
    pub fn stop(&mut self, cause: u32) -> Option<()> {
        emit!(self, Code::Mov_r32_imm32, Register::R11D, cause);
        emit!(self, Code::Call_rm64, self.link(mask::LINK_STOP));
        emit!(self, Code::Ud2);
        Some(())
    }
}
