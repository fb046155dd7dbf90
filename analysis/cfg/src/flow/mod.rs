//! Dataflow over a whole file: what is live, how deep the stack is, and what each call passes.

mod registers;

use std::ops::Range;

use harden_elf::{Image, Vaddr};

pub use registers::Registers;

use crate::{Block, Cfg, Target};

/// Where a branch really leads, behind any stub or PLT entry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Callee {
    Local(Vaddr),
    /// With its name, if it has one.
    Import(Option<String>),
    Unknown,
}

/// What a callee may take from its caller.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CallFacts {
    pub stack_words: u8,
    /// How many of rdi, rsi, rdx, rcx, r8 and r9.
    pub registers: u8,
    /// Whether xmm0 to xmm7 may hold arguments.
    pub vectors: bool,
}

/// Distances from the value that rsp had when the function was entered.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Heights {
    pub rsp: Option<i64>,
    pub rbp: Option<i64>,
}

#[derive(Debug)]
pub struct Flow {}

impl Cfg {
    pub fn flow(&self, _: &Image, _: &dyn Fn(Target) -> Callee, _: &[Range<Vaddr>]) -> Flow {
        Flow {}
    }
}

impl Flow {
    pub fn live_in_block(&self, image: &Image, block: &Block) -> Vec<(Registers, Registers)> {
        let all = |_| (Registers::ALL, Registers::ALL);
        block.instructions(image).map(all).collect()
    }

    pub fn call(&self, _: Vaddr) -> CallFacts {
        CallFacts {
            stack_words: 16,
            registers: 6,
            vectors: true,
        }
    }

    pub fn heights_in_block(&self, image: &Image, block: &Block) -> Vec<Heights> {
        let unknown = |_| Heights::default();
        block.instructions(image).map(unknown).collect()
    }
}
