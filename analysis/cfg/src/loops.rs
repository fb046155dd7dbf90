//! Loops, and the instructions that touch memory: what weighs the cost of a piece of code.

use std::collections::BTreeSet;

use harden_elf::{Image, Vaddr};
use iced_x86::{Mnemonic, OpKind};

use crate::{Block, Cfg, Function};

impl Block {
    /// The instructions that read or write an explicit memory operand.
    pub fn memory_instructions<'a>(&self, image: &'a Image) -> impl Iterator<Item = Vaddr> + 'a {
        let all = self.instructions(image);
        all.filter(|instruction| {
            !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop)
                && instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        })
        .map(|instruction| Vaddr(instruction.ip()))
    }
}

impl Cfg {
    /// The starts of the blocks of `function` that one edge or more lead to from `block`.
    fn reachable_from(&self, function: &Function, block: &Block) -> BTreeSet<Vaddr> {
        let (mut found, mut waiting) = (BTreeSet::new(), vec![block]);
        while let Some(block) = waiting.pop() {
            let next = self.successors(block);
            let next = next.filter_map(|at| function.block_containing(at));
            waiting.extend(next.filter(|block| found.insert(block.start)));
        }
        found
    }

    /// The outermost loops of a function, each as the starts of its blocks.
    pub fn loops(&self, function: &Function) -> Vec<BTreeSet<Vaddr>> {
        let mut loops: Vec<BTreeSet<Vaddr>> = Vec::new();
        // Every cycle has an edge that leads backwards.
        let leads_back = |block: &&Block| self.successors(block).any(|to| to <= block.start);
        for block in function.blocks.iter().filter(leads_back) {
            if loops.iter().any(|known| known.contains(&block.start)) {
                continue;
            }
            let ahead = self.reachable_from(function, block);
            if !ahead.contains(&block.start) {
                continue;
            }
            let mut body = BTreeSet::from([block.start]);
            loop {
                let size = body.len();
                for other in function.blocks.iter().rev() {
                    let leads_in = || self.successors(other).any(|to| body.contains(&to));
                    if ahead.contains(&other.start) && leads_in() {
                        body.insert(other.start);
                    }
                }
                if body.len() == size {
                    break;
                }
            }
            loops.push(body);
        }
        loops
    }
}
