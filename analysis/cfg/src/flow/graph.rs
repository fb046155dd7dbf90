//! The blocks of all functions as one graph.

use std::collections::HashSet;
use std::ops::Range;

use harden_elf::{Image, Vaddr};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::effect::Effect;
use super::imports::{Convention, convention};
use super::{Callee, Registers};
use crate::{Block, Cfg, Evidence, Exit, Function, Target};

const R_X86_64_TLSDESC: u32 = 36;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Edge {
    Node(usize),
    Foreign(Convention),
    /// To code of this file that starts no block.
    Lost,
}

pub(super) struct Node<'a> {
    pub block: &'a Block,
    /// An index into [`Graph::parts`].
    pub part: usize,
    pub effect: Effect,
    pub call: Option<Edge>,
    /// Where control goes next; after a call, once that has returned.
    pub edges: Vec<Edge>,
    /// It ends in a `ret` to an address that it has just put on the stack.
    pub forges_return: bool,
}

impl Node<'_> {
    pub fn next(&self) -> impl Iterator<Item = usize> {
        self.edges.iter().filter_map(|edge| match edge {
            Edge::Node(next) => Some(*next),
            _ => None,
        })
    }

    pub fn callee(&self) -> Option<usize> {
        match self.call {
            Some(Edge::Node(callee)) => Some(callee),
            _ => None,
        }
    }

    /// That of the foreign code which it calls or jumps to.
    pub fn convention(&self) -> Option<Convention> {
        self.call
            .iter()
            .chain(&self.edges)
            .find_map(|edge| match edge {
                Edge::Foreign(convention) => Some(*convention),
                _ => None,
            })
    }

    pub fn is_foreign(&self) -> bool {
        self.convention().is_some()
    }
}

/// A function, or a `.cold` part of one.
pub(super) struct Part<'a> {
    pub function: &'a Function,
    pub nodes: Range<usize>,
    /// All that any of its instructions reads.
    pub reads: Registers,
    /// All that any of its instructions puts a value in.
    pub makes: Registers,
    /// It stores rbp, as a function does that means to restore it.
    pub saves_rbp: bool,
}

pub(super) struct Graph<'a> {
    pub cfg: &'a Cfg,
    pub image: &'a Image,
    /// Sorted by address.
    pub nodes: Vec<Node<'a>>,
    pub parts: Vec<Part<'a>>,
}

impl<'a> Graph<'a> {
    pub fn build(
        cfg: &'a Cfg,
        image: &'a Image,
        callee_of: &dyn Fn(Target) -> Callee,
        skipped: &[Range<Vaddr>],
    ) -> Self {
        let is_skipped = |at: &Vaddr| skipped.iter().any(|range| range.contains(at));
        let mut graph = Graph {
            cfg,
            image,
            nodes: Vec::new(),
            parts: Vec::new(),
        };
        let descriptors = (image.relocations().iter())
            .filter_map(|r| (r.kind == R_X86_64_TLSDESC).then_some(r.at.0))
            .collect();
        for function in cfg.functions().iter().filter(|f| !is_skipped(&f.entry)) {
            graph.add(function, &descriptors);
        }
        for index in 0..graph.nodes.len() {
            graph.connect(index, callee_of);
        }
        graph
    }

    fn add(&mut self, function: &'a Function, descriptors: &HashSet<u64>) {
        let mut info = InstructionInfoFactory::new();
        let mut part = Part {
            function,
            nodes: self.nodes.len()..self.nodes.len() + function.blocks.len(),
            reads: Registers::NONE,
            makes: Registers::NONE,
            saves_rbp: false,
        };
        let mut holds_descriptor = false;
        for block in &function.blocks {
            let mut node = Node {
                block,
                part: self.parts.len(),
                effect: Effect::default(),
                call: None,
                edges: Vec::new(),
                forges_return: false,
            };
            let mut wrote_top = false;
            for instruction in block.instructions(self.image) {
                let effect = Effect::of(&instruction, &mut info);
                node.effect = node.effect.then(effect);
                part.reads |= effect.reads;
                part.makes |= effect.makes;
                part.saves_rbp |= stored_register(&instruction) == Register::RBP;
                let mnemonic = instruction.mnemonic();
                node.forges_return = mnemonic == Mnemonic::Ret && wrote_top;
                wrote_top = writes_top(&instruction);
                if mnemonic == Mnemonic::Call
                    && holds_descriptor
                    && instruction.memory_base() == Register::RAX
                {
                    node.call = Some(Edge::Foreign(Convention::Descriptor));
                }
                if instruction.op0_register() == Register::RAX {
                    holds_descriptor = mnemonic == Mnemonic::Lea
                        && instruction.is_ip_rel_memory_operand()
                        && descriptors.contains(&instruction.memory_displacement64());
                }
            }
            holds_descriptor &= node.call.is_none();
            self.nodes.push(node);
        }
        self.parts.push(part);
    }

    fn connect(&mut self, index: usize, callee_of: &dyn Fn(Target) -> Callee) {
        let node = &self.nodes[index];
        let function = self.parts[node.part].function;
        let mut edges: Vec<_> = (self.cfg.successors(node.block))
            .map(|next| match function.contains(next) {
                true => self.edge_to(next),
                false => self.edge(Target::Direct(next), callee_of),
            })
            .collect();
        let branch = || {
            let branch = self.cfg.branch_at(node.block.last());
            self.edge(branch.map_or(Target::Unknown, |b| b.target), callee_of)
        };
        match node.block.exit {
            Exit::Call { .. } => self.nodes[index].call = node.call.or_else(|| Some(branch())),
            Exit::Slot(_) | Exit::Indirect => edges.push(branch()),
            _ => {}
        }
        self.nodes[index].edges = edges;
    }

    fn edge_to(&self, address: Vaddr) -> Edge {
        let index = self
            .nodes
            .binary_search_by_key(&address, |node| node.block.start);
        index.map_or(Edge::Lost, Edge::Node)
    }

    fn edge(&self, target: Target, callee_of: &dyn Fn(Target) -> Callee) -> Edge {
        match callee_of(target) {
            Callee::Local(address) => self.edge_to(address),
            // A function that this file defines may have a well-known name by chance.
            Callee::Import(Some(name))
                if self
                    .cfg
                    .resolve(target)
                    .is_none_or(|at| self.edge_to(at) == Edge::Lost) =>
            {
                Edge::Foreign(convention(&name))
            }
            _ => Edge::Foreign(Convention::Unknown),
        }
    }

    /// The nodes of a part and of its neighbours that may be the same function. Without unwind
    /// entries, each label whose address is taken looks like a function of its own.
    pub fn whole_function(&self, part: usize) -> Range<usize> {
        let is_label = |part: &&Part| part.function.evidence < Evidence::Unwind;
        let (before, after) = self.parts.split_at(part + 1);
        let first = part.saturating_sub(before.iter().rev().take_while(is_label).count());
        let last = part + after.iter().take_while(is_label).count();
        self.parts[first].nodes.start..self.parts[last].nodes.end
    }

    /// The nodes where a call may arrive.
    pub fn entries(&self) -> Vec<usize> {
        let callable = self.parts.iter().filter(|part| part.function.callable);
        let mut entries: Vec<_> = callable.map(|part| part.nodes.start).collect();
        entries.extend(self.nodes.iter().filter_map(Node::callee));
        entries.sort_unstable();
        entries.dedup();
        entries
    }
}

/// The register that a `push` or a `mov` puts in memory.
fn stored_register(instruction: &Instruction) -> Register {
    match (instruction.mnemonic(), instruction.op0_kind()) {
        (Mnemonic::Push, _) => instruction.op0_register(),
        (Mnemonic::Mov, OpKind::Memory) => instruction.op1_register(),
        _ => Register::None,
    }
}

fn writes_top(instruction: &Instruction) -> bool {
    let is_top =
        instruction.memory_base() == Register::RSP && instruction.memory_displacement64() == 0;
    match instruction.mnemonic() {
        Mnemonic::Push => true,
        Mnemonic::Mov | Mnemonic::Xchg => instruction.op0_kind() == OpKind::Memory && is_top,
        _ => false,
    }
}

/// A queue of numbers below a bound, which holds none twice.
pub(super) struct Pending {
    stack: Vec<usize>,
    is_held: Vec<bool>,
}

impl Pending {
    pub fn new(bound: usize) -> Self {
        Pending {
            stack: Vec::new(),
            is_held: vec![false; bound],
        }
    }

    pub fn push(&mut self, index: usize) {
        if !std::mem::replace(&mut self.is_held[index], true) {
            self.stack.push(index);
        }
    }

    pub fn pop(&mut self) -> Option<usize> {
        self.stack
            .pop()
            .inspect(|&index| self.is_held[index] = false)
    }
}
