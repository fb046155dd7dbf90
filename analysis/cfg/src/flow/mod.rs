//! Dataflow over a whole file: what is live, how deep the stack is, and what each call passes.
//!
//! `graph` joins the blocks of all functions. `heights` and `arguments` run forwards over it, and
//! `live` backwards. Results are kept by block, and worked out by instruction on demand.

mod arguments;
mod effect;
mod formats;
mod graph;
mod heights;
mod imports;
mod live;
mod outgoing;
mod registers;
mod scan;

use std::collections::HashMap;
use std::ops::Range;

use harden_elf::{Image, Vaddr};

use iced_x86::InstructionInfoFactory;

use effect::Effect;
use graph::Graph;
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

impl CallFacts {
    const ANY_REGISTER: CallFacts = CallFacts {
        stack_words: 0,
        registers: 6,
        vectors: true,
    };
}

#[derive(Debug)]
struct BlockFacts {
    start: Vaddr,
    heights: Heights,
    live: live::AtEnd,
}

#[derive(Debug)]
pub struct Flow {
    /// Sorted by start.
    blocks: Vec<BlockFacts>,
    calls: HashMap<Vaddr, CallFacts>,
}

impl Cfg {
    /// Analyses every function outside `skipped`. Calls that are not [`Callee::Local`] are taken
    /// to follow the ABI. Anyone may call the `gated` functions, whose addresses stubs hide.
    pub fn flow(
        &self,
        image: &Image,
        callee_of: &dyn Fn(Target) -> Callee,
        skipped: &[Range<Vaddr>],
        gated: &[Vaddr],
    ) -> Flow {
        let graph = Graph::build(self, image, callee_of, skipped);
        let heights = heights::solve(&graph);
        let mut calls = arguments::solve(&graph);
        let live = live::solve(&graph, &heights, &calls, gated);
        for (node, live) in graph.nodes.iter().zip(&live) {
            if let (Some(facts), false) = (calls.get_mut(&node.block.last()), node.is_foreign()) {
                facts.allow_only(live.inside);
            }
        }
        Flow::new(&graph, heights, live, calls)
    }

    /// The same with everything taken to be live, which is quicker.
    pub fn stack_flow(&self, image: &Image, callee_of: &dyn Fn(Target) -> Callee) -> Flow {
        let graph = Graph::build(self, image, callee_of, &[]);
        let all = live::AtEnd {
            inside: Registers::ALL,
            after: Registers::ALL,
        };
        let live = vec![all; graph.nodes.len()];
        Flow::new(
            &graph,
            heights::solve(&graph),
            live,
            arguments::solve(&graph),
        )
    }
}

impl Flow {
    fn new(
        graph: &Graph,
        heights: Vec<heights::Span>,
        live: Vec<live::AtEnd>,
        calls: HashMap<Vaddr, CallFacts>,
    ) -> Self {
        let blocks = (graph.nodes.iter().zip(heights).zip(live))
            .map(|((node, heights), live)| BlockFacts {
                start: node.block.start,
                heights: heights.start,
                live,
            })
            .collect();
        Self { blocks, calls }
    }

    fn facts(&self, block: &Block) -> Option<&BlockFacts> {
        let index = self
            .blocks
            .binary_search_by_key(&block.start, |facts| facts.start);
        Some(&self.blocks[index.ok()?])
    }

    /// For each instruction in order, what is live before and after it. After a call means once it
    /// has returned. In a skipped block, everything is live.
    pub fn live_in_block(&self, image: &Image, block: &Block) -> Vec<(Registers, Registers)> {
        let mut info = InstructionInfoFactory::new();
        let effects: Vec<_> = block
            .instructions(image)
            .map(|i| Effect::of(&i, &mut info))
            .collect();
        let mut points = vec![(Registers::ALL, Registers::ALL); effects.len()];
        if let Some(facts) = self.facts(block) {
            let (mut live, mut after) = (facts.live.inside, facts.live.after);
            for (point, effect) in points.iter_mut().zip(effects).rev() {
                live = effect.before(live);
                *point = (live, after);
                after = live;
            }
        }
        points
    }

    /// For the call or tail jump at `at`. A jump has no stack words of its own: it passes on those
    /// of the call that it will return to.
    pub fn call(&self, at: Vaddr) -> CallFacts {
        self.calls
            .get(&at)
            .copied()
            .unwrap_or(CallFacts::ANY_REGISTER)
    }

    /// The heights before each instruction. A `.cold` part counts from its function's entry.
    pub fn heights_in_block(&self, image: &Image, block: &Block) -> Vec<Heights> {
        let mut info = InstructionInfoFactory::new();
        let mut heights = self
            .facts(block)
            .map_or(Heights::default(), |facts| facts.heights);
        let step = |instruction| {
            let after = heights.after(&instruction, &mut info);
            std::mem::replace(&mut heights, after)
        };
        block.instructions(image).map(step).collect()
    }
}
