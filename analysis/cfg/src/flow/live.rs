//! Liveness across functions, in two steps.
//!
//! First each block is summarised up to the return of its function, whoever called that. Then what
//! callers need is handed down to their callees. So nothing flows from one caller into another.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use harden_elf::Vaddr;

use super::graph::{Edge, Graph, Node, Pending};
use super::heights::Span;
use super::imports::Convention;
use super::registers::{ARGUMENTS, CALLEE_SAVED, RAX, RSP, VECTOR_ARGUMENTS};
use super::{CallFacts, Registers};
use crate::liveness::STATUS_FLAGS;
use crate::{Evidence, Exit};

const KEPT: Registers = Registers::general(CALLEE_SAVED);
/// rax, rdx, xmm0 and xmm1.
const RESULTS: Registers = Registers {
    general: 0b101,
    xmm: 0b11,
    ..Registers::NONE
};
const WIDE_RESULT: Registers = Registers::vectors(1).upper();
const NARROW: Registers = Registers {
    general: u16::MAX,
    xmm: 0xffff,
    ..Registers::NONE
};

/// What is live at the last instruction of a block.
#[derive(Debug, Clone, Copy)]
pub(super) struct AtEnd {
    /// When it has run; for a call, on entry to the callee.
    pub inside: Registers,
    /// For a call, once it has returned.
    pub after: Registers,
}

/// Of all paths from some point to the function's return.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Summary {
    /// Some path reads them before it overwrites them.
    reads: Registers,
    /// Some path leaves them alone.
    passes: Registers,
    /// Some path returns a value of its own in them.
    makes: Registers,
}

impl Summary {
    const RETURN: Summary = Summary::new(Registers::NONE, Registers::ALL);
    const ANYTHING: Summary = Summary::new(Registers::ALL, Registers::ALL);

    const fn new(reads: Registers, passes: Registers) -> Summary {
        Summary {
            reads,
            passes,
            makes: Registers::NONE,
        }
    }

    fn or(self, other: Summary) -> Summary {
        Summary {
            reads: self.reads | other.reads,
            passes: self.passes | other.passes,
            makes: self.makes | other.makes,
        }
    }

    fn then(self, next: Summary) -> Summary {
        Summary {
            reads: self.live(next.reads),
            passes: self.passes & next.passes,
            makes: (self.makes & next.passes) | next.makes,
        }
    }

    fn live(self, at_return: Registers) -> Registers {
        self.reads | (self.passes & at_return)
    }
}

/// The indirect jumps of one function. They share a summary, since an interpreter has hundreds.
struct Dispatch {
    jumps: Vec<usize>,
    /// They may arrive at any instruction of these, or in a `.cold` part that no known edge leads to.
    peers: Range<usize>,
    any: Summary,
}

/// Leaves out the jumps that must be tail calls.
fn find_dispatches(graph: &Graph, heights: &[Span]) -> Vec<Dispatch> {
    let nodes = &graph.nodes;
    let mut by_function: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (index, node) in nodes.iter().enumerate() {
        if node.block.exit == Exit::Indirect {
            let peers = graph.whole_function(node.part);
            (by_function.entry((peers.start, peers.end)).or_default()).push(index);
        }
    }
    let dispatch = |((start, end), mut jumps): ((usize, usize), Vec<usize>)| {
        let has_labels = (nodes[start + 1..end].iter()).any(|peer| peer.block.entered_indirectly);
        jumps.retain(|&jump| has_labels || heights[jump].last.rsp != Some(0));
        let parts = nodes[start..end].iter().map(|peer| &graph.parts[peer.part]);
        let reads = parts.fold(Registers::general(u16::MAX), |all, part| all | part.reads);
        (!jumps.is_empty()).then_some(Dispatch {
            jumps,
            peers: start..end,
            any: Summary::new(reads, Registers::ALL),
        })
    };
    by_function.into_iter().filter_map(dispatch).collect()
}

struct Solver<'a> {
    graph: &'a Graph<'a>,
    heights: &'a [Span],
    calls: &'a HashMap<Vaddr, CallFacts>,
    /// From the start of each block.
    summaries: Vec<Summary>,
    dispatches: Vec<Dispatch>,
    /// By the node that jumps.
    dispatch_of: Vec<Option<usize>>,
}

pub(super) fn solve(
    graph: &Graph,
    heights: &[Span],
    calls: &HashMap<Vaddr, CallFacts>,
    gated: &[Vaddr],
) -> Vec<AtEnd> {
    let summaries = vec![Summary::default(); graph.nodes.len()];
    let dispatches = find_dispatches(graph, heights);
    let mut dispatch_of = vec![None; graph.nodes.len()];
    for (number, dispatch) in dispatches.iter().enumerate() {
        (dispatch.jumps.iter()).for_each(|&jump| dispatch_of[jump] = Some(number));
    }
    let mut solver = Solver {
        graph,
        heights,
        calls,
        summaries,
        dispatches,
        dispatch_of,
    };
    solver.summarise();
    let ends: Vec<_> = (0..graph.nodes.len())
        .map(|index| solver.end(index))
        .collect();
    let at_returns = solver.hand_down(&ends, solver.needed_by_unknown_callers(gated));
    let at_end = |(node, (inside, after)): (&Node, (Summary, Summary))| AtEnd {
        inside: inside.live(at_returns[node.part]) | Registers::general(RSP),
        after: after.live(at_returns[node.part]) | Registers::general(RSP),
    };
    graph.nodes.iter().zip(ends).map(at_end).collect()
}

impl Solver<'_> {
    fn summarise(&mut self) {
        let nodes = &self.graph.nodes;
        let mut users = vec![Vec::new(); nodes.len()];
        let mut pending = Pending::new(nodes.len());
        for (index, node) in nodes.iter().enumerate() {
            node.next()
                .chain(node.callee())
                .for_each(|used| users[used].push(index));
            pending.push(index);
        }
        let mut entered_by = vec![Vec::new(); nodes.len()];
        for (number, dispatch) in self.dispatches.iter().enumerate() {
            (dispatch.peers.clone()).for_each(|peer| entered_by[peer].push(number));
        }
        while let Some(index) = pending.pop() {
            for &number in &entered_by[index] {
                let any = self.dispatches[number].any.or(self.end_by_edges(index).0);
                let dispatch = &mut self.dispatches[number];
                if std::mem::replace(&mut dispatch.any, any) != any {
                    dispatch.jumps.iter().for_each(|&jump| pending.push(jump));
                }
            }
            let effect = nodes[index].effect;
            let body = Summary {
                reads: effect.reads,
                passes: Registers::ALL - effect.kills,
                makes: effect.makes,
            };
            let summary = body.then(self.end(index).0);
            if std::mem::replace(&mut self.summaries[index], summary) != summary {
                users[index].iter().for_each(|&user| pending.push(user));
            }
        }
    }

    /// From the two points of [`AtEnd`].
    fn end(&self, index: usize) -> (Summary, Summary) {
        match self.dispatch_of[index] {
            Some(own) => (self.dispatches[own].any, self.dispatches[own].any),
            None => self.end_by_edges(index),
        }
    }

    fn end_by_edges(&self, index: usize) -> (Summary, Summary) {
        let node = &self.graph.nodes[index];
        let function = self.graph.parts[node.part].function;
        let is_off_frame = self.heights[index]
            .last
            .rsp
            .is_some_and(|height| height != 0);
        let last = match node.block.exit {
            Exit::Return if node.forges_return || is_off_frame => Summary::ANYTHING,
            Exit::Return => Summary::RETURN,
            // An unwinder may still need what the callers have in registers.
            Exit::Trap | Exit::Call { returns: false } => Summary::new(Registers::NONE, KEPT),
            Exit::Call { .. } if !function.returns => Summary::new(Registers::NONE, KEPT),
            _ => Summary::default(),
        };
        let mut after = (node.edges.iter()).fold(last, |all, &edge| all.or(self.along(node, edge)));
        let Some(call) = node.call else {
            return (after, after);
        };
        let mut inside = self.along(node, call).then(after);
        inside.passes |= last.passes;
        // A landing pad gets no other register from the place of the call.
        if self.graph.cfg.unwind.has_exception_table(node.block.last()) {
            inside.reads |= KEPT;
            after.reads |= KEPT;
        }
        (inside, after)
    }

    fn along(&self, node: &Node, edge: Edge) -> Summary {
        let convention = match edge {
            Edge::Node(next) => return self.summaries[next],
            Edge::Lost => return Summary::ANYTHING,
            Edge::Foreign(convention) => convention,
        };
        let facts = self
            .calls
            .get(&node.block.last())
            .unwrap_or(&CallFacts::ANY_REGISTER);
        // Code that never names a wide register passes none, and gets none back.
        let part = &self.graph.parts[node.part];
        let wide = (part.reads | part.makes).upper();
        let mut reads = Registers::general(ARGUMENTS[..facts.registers.into()].iter().sum());
        if facts.vectors {
            reads |= Registers::vectors(VECTOR_ARGUMENTS) & (NARROW | wide);
        }
        match convention {
            Convention::Fixed(_) => Summary::new(reads, KEPT),
            Convention::Variadic(_) | Convention::Unknown => Summary {
                reads: reads | Registers::general(RAX),
                passes: KEPT,
                makes: wide & WIDE_RESULT,
            },
            Convention::Descriptor => Summary::new(
                Registers::general(RAX),
                Registers::ALL - Registers::flags(STATUS_FLAGS),
            ),
            Convention::Probe => Summary::new(reads | KEPT, Registers::ALL),
        }
    }

    /// What is live when each part returns.
    fn hand_down(
        &self,
        ends: &[(Summary, Summary)],
        mut at_returns: Vec<Registers>,
    ) -> Vec<Registers> {
        let Graph { nodes, parts, .. } = self.graph;
        let mut pending = Pending::new(parts.len());
        (0..parts.len()).for_each(|part| pending.push(part));
        while let Some(part) = pending.pop() {
            let own = at_returns[part];
            let mut dispatched = HashSet::new();
            for index in parts[part].nodes.clone() {
                let dispatch = self.dispatch_of[index].filter(|&one| dispatched.insert(one));
                let labels = dispatch
                    .into_iter()
                    .flat_map(|one| self.dispatches[one].peers.clone());
                let jumps = nodes[index].next().chain(labels).map(|next| (next, own));
                let call = nodes[index]
                    .callee()
                    .map(|callee| (callee, ends[index].1.live(own)));
                for (target, live) in jumps.chain(call) {
                    let target = nodes[target].part;
                    if live - at_returns[target] != Registers::NONE {
                        at_returns[target] |= live;
                        pending.push(target);
                    }
                }
            }
        }
        at_returns
    }

    fn needed_by_unknown_callers(&self, gated: &[Vaddr]) -> Vec<Registers> {
        let gated: HashSet<_> = gated.iter().collect();
        let Graph { nodes, parts, .. } = self.graph;
        let mut is_reached = vec![false; parts.len()];
        for node in nodes {
            let others = node
                .next()
                .chain(node.callee())
                .map(|next| nodes[next].part);
            others
                .filter(|&part| part != node.part)
                .for_each(|part| is_reached[part] = true);
        }
        let needed = parts.iter().zip(is_reached).map(|(part, is_reached)| {
            let function = part.function;
            let is_public = function.evidence == Evidence::Symbol
                || gated.contains(&function.entry)
                || function.blocks.iter().any(|block| block.entered_indirectly);
            let wide = self.summaries[part.nodes.start].makes & WIDE_RESULT;
            match (is_reached, function.callable) {
                // It may be a `.cold` part, which returns to the callers of some other function.
                (false, false) if function.blocks.iter().any(|b| b.exit == Exit::Return) => {
                    NARROW | wide
                }
                (true, _) if !is_public => KEPT,
                _ => KEPT | RESULTS | wide,
            }
        });
        needed.collect()
    }
}
