//! What each call passes: found from the callee's name, and from the code that leads up to it.

use std::collections::{HashMap, HashSet};

use harden_elf::{Image, Vaddr};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::effect::Effect;
use super::formats::Constants;
use super::graph::{Edge, Graph, Node, Part, Pending};
use super::imports::Convention;
use super::outgoing::Outgoing;
use super::registers::{ARGUMENTS, CALLEE_SAVED, VECTOR_ARGUMENTS};
use super::scan::Scan;
use super::{CallFacts, Registers};
use crate::StackArguments;

impl CallFacts {
    /// Leaves the argument registers up to the last that is live.
    pub(super) fn allow_only(&mut self, live: Registers) {
        let last = ARGUMENTS
            .iter()
            .rposition(|&register| live.general & register != 0);
        self.registers = last.map_or(0, |last| last as u8 + 1);
        self.vectors = live.xmm & VECTOR_ARGUMENTS != 0;
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct State {
    stack: Outgoing,
    constants: Constants,
    /// xmm0 may have a value: the function's own argument, a result, or one that it has put there.
    has_vector: bool,
}

struct Walk<'a> {
    graph: &'a Graph<'a>,
    is_entry: Vec<bool>,
    /// By part.
    restores_rsp: Vec<bool>,
    /// At the start of each node.
    states: Vec<Option<State>>,
    pending: Pending,
    /// By the callee's node.
    takes_words: HashMap<usize, bool>,
    info: InstructionInfoFactory,
}

/// For every call, and every jump out of a function. A local callee is allowed all registers here.
pub(super) fn solve(graph: &Graph) -> HashMap<Vaddr, CallFacts> {
    let count = graph.nodes.len();
    let restores_rsp = |part: &Part| {
        let mut blocks = part.function.blocks.iter();
        blocks.any(|block| {
            block
                .instructions(graph.image)
                .any(|i| sets_rsp_from_register(&i))
        })
    };
    let mut walk = Walk {
        graph,
        is_entry: vec![false; count],
        restores_rsp: graph.parts.iter().map(restores_rsp).collect(),
        states: vec![None; count],
        pending: Pending::new(count),
        takes_words: HashMap::new(),
        info: InstructionInfoFactory::new(),
    };
    let entries = graph.entries();
    entries
        .iter()
        .for_each(|&entry| walk.is_entry[entry] = true);
    for index in entries.into_iter().chain(0..count) {
        if walk.states[index].is_none() {
            let stack = Outgoing::at(graph.nodes[index].block.start, walk.is_entry[index]);
            walk.states[index] = Some(State {
                stack,
                constants: Constants::default(),
                has_vector: true,
            });
            walk.pending.push(index);
            walk.drain();
        }
    }
    walk.facts()
}

fn sets_rsp_from_register(instruction: &Instruction) -> bool {
    instruction.op0_register() == Register::RSP
        && instruction.op1_kind() == OpKind::Register
        && matches!(instruction.mnemonic(), Mnemonic::Sub | Mnemonic::Mov)
}

impl Walk<'_> {
    /// Up to the end of a node, short of its callee.
    fn run(&mut self, index: usize) -> Option<(State, Scan)> {
        let node = &self.graph.nodes[index];
        let (mut state, mut scan) = (
            self.states[index].clone()?,
            Scan::new(self.restores_rsp[node.part]),
        );
        if node.block.entered_indirectly {
            state.constants = Constants::default();
        }
        for instruction in node.block.instructions(self.graph.image) {
            let changed = Effect::of(&instruction, &mut self.info).makes.general;
            state.constants.run(&instruction, changed, self.graph.image);
            state
                .stack
                .run(&instruction, changed, &mut scan, &mut self.info);
        }
        state.has_vector |= node.effect.makes.xmm & 1 != 0;
        Some((state, scan))
    }

    fn drain(&mut self) {
        while let Some(index) = self.pending.pop() {
            let (node, Some((mut state, _))) = (&self.graph.nodes[index], self.run(index)) else {
                continue;
            };
            if let Some(call) = node.call {
                // A compiler may call its own support functions between two pushes.
                let took_words = !state.stack.is_empty() && self.takes_words(call);
                state.stack.return_from_call(took_words);
                state.constants.forget(!CALLEE_SAVED);
                state.has_vector = match call {
                    Edge::Foreign(Convention::Fixed(_) | Convention::Variadic(_)) => false,
                    Edge::Foreign(Convention::Descriptor | Convention::Probe) => state.has_vector,
                    _ => true,
                };
            }
            for next in node.next().filter(|&next| !self.is_entry[next]) {
                let mut joined = state.clone();
                if let Some(known) = &self.states[next] {
                    joined
                        .stack
                        .join(&known.stack, self.graph.nodes[next].block.start);
                    joined.constants.join(&known.constants);
                    joined.has_vector |= known.has_vector;
                }
                if self.states[next].as_ref() != Some(&joined) {
                    self.states[next] = Some(joined);
                    self.pending.push(next);
                }
            }
        }
    }

    fn takes_words(&mut self, call: Edge) -> bool {
        let graph = self.graph;
        match call {
            Edge::Node(callee) => *self.takes_words.entry(callee).or_insert_with(|| {
                let entry = graph.nodes[callee].block.start;
                may_pass_words_on(graph, callee)
                    || graph.cfg.stack_arguments(graph.image, entry) != StackArguments::Bytes(0)
            }),
            _ => is_open_ended(call),
        }
    }

    fn facts(mut self) -> HashMap<Vaddr, CallFacts> {
        let graph = self.graph;
        let (mut signs, mut calls, mut stacks) = (HashSet::new(), HashMap::new(), Vec::new());
        for (index, node) in graph.nodes.iter().enumerate() {
            let Some((state, scan)) = self.run(index) else {
                continue;
            };
            let at = node.block.last();
            if graph.cfg.branch_at(at).is_some() {
                calls.insert(at, in_registers(node, &state, &scan, graph.image));
            }
            if !state.stack.is_empty() && node.call.is_some_and(|call| self.takes_words(call)) {
                stacks.push((at, state.stack));
            }
            signs.extend(scan.signs());
        }
        for (at, stack) in stacks {
            let count = stack.count(&signs);
            calls
                .entry(at)
                .and_modify(|facts| facts.stack_words = count);
        }
        calls
    }
}

fn in_registers(node: &Node, state: &State, scan: &Scan, image: &Image) -> CallFacts {
    let (registers, vectors) = match node.convention() {
        Some(Convention::Fixed(count)) => (count, false),
        Some(Convention::Descriptor) => (0, false),
        // Before other callees, eax is often zero by chance: the stack protector leaves it so.
        Some(Convention::Variadic(format)) => {
            let count = format.and_then(|format| state.constants.registers_for(format, image));
            (
                count.unwrap_or(6),
                state.has_vector && !scan.is_zero(Register::RAX),
            )
        }
        _ => (6, state.has_vector),
    };
    CallFacts {
        stack_words: 0,
        registers,
        vectors,
    }
}

fn is_open_ended(edge: Edge) -> bool {
    matches!(
        edge,
        Edge::Lost | Edge::Foreign(Convention::Variadic(_) | Convention::Unknown)
    )
}

/// Whether a function may jump to code whose use of the stack is not known.
fn may_pass_words_on(graph: &Graph, entry: usize) -> bool {
    let mut pending = vec![graph.nodes[entry].part];
    let mut seen = HashSet::new();
    while let Some(part) = pending.pop() {
        if !seen.insert(part) {
            continue;
        }
        for node in &graph.nodes[graph.parts[part].nodes.clone()] {
            // `stack_arguments` does not see through stubs.
            let is_rerouted = |next: usize| {
                let start = graph.nodes[next].block.start;
                graph
                    .cfg
                    .successors(node.block)
                    .all(|successor| successor != start)
            };
            let others = || node.next().filter(|&next| graph.nodes[next].part != part);
            if node.forges_return
                || node.edges.iter().any(|&edge| is_open_ended(edge))
                || others().any(is_rerouted)
            {
                return true;
            }
            pending.extend(others().map(|next| graph.nodes[next].part));
        }
    }
    false
}
