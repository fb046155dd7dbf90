//! How far rsp and rbp are from the return address.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::Heights;
use super::graph::{Graph, Node, Pending};
use crate::liveness::writes;
use crate::{Evidence, Exit, FrameBase};

const AT_ENTRY: Heights = Heights {
    rsp: Some(0),
    rbp: None,
};

/// The heights before a block's first instruction, and before its last.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Span {
    pub start: Heights,
    pub last: Heights,
}

impl Heights {
    fn of(self, register: Register) -> Option<i64> {
        match register {
            Register::RSP => self.rsp,
            Register::RBP => self.rbp,
            _ => None,
        }
    }

    fn meet(self, other: Heights) -> Heights {
        Heights {
            rsp: self.rsp.filter(|_| self.rsp == other.rsp),
            rbp: self.rbp.filter(|_| self.rbp == other.rbp),
        }
    }

    /// After a call means once it has returned.
    pub(super) fn after(
        self,
        instruction: &Instruction,
        info: &mut InstructionInfoFactory,
    ) -> Heights {
        let plus = |height: Option<i64>, distance: i64| height?.checked_add(distance);
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        let constant = matches!(
            instruction.op1_kind(),
            OpKind::Immediate8to64 | OpKind::Immediate32to64
        )
        .then(|| instruction.immediate(1) as i64);
        let result = match (instruction.mnemonic(), constant) {
            (Mnemonic::Call, _) => return self,
            (Mnemonic::Leave, _) => {
                return Heights {
                    rsp: plus(self.rbp, 8),
                    rbp: None,
                };
            }
            (Mnemonic::Enter, _) => return Heights::default(),
            (Mnemonic::Mov, _) => self.of(second),
            (Mnemonic::Lea, _) if instruction.memory_index() == Register::None => plus(
                self.of(instruction.memory_base()),
                instruction.memory_displacement64() as i64,
            ),
            (Mnemonic::Add, Some(constant)) => plus(self.of(first), constant),
            (Mnemonic::Sub, Some(constant)) => plus(self.of(first), -constant),
            _ => None,
        };
        let mut after = self;
        for used in info
            .info(instruction)
            .used_registers()
            .iter()
            .filter(|used| writes(used.access()))
        {
            let value = result.filter(|_| used.register() == first);
            match used.register().full_register() {
                Register::RSP => after.rsp = value,
                Register::RBP => after.rbp = value,
                _ => {}
            }
        }
        let pushed = i64::from(instruction.stack_pointer_increment());
        if pushed < 0 || (pushed > 0 && first != Register::RSP) {
            after.rsp = plus(self.rsp, pushed);
        }
        after
    }
}

struct Walk<'a> {
    graph: &'a Graph<'a>,
    spans: Vec<Option<Span>>,
    pending: Pending,
}

pub(super) fn solve(graph: &Graph) -> Vec<Span> {
    let count = graph.nodes.len();
    let mut walk = Walk {
        graph,
        spans: vec![None; count],
        pending: Pending::new(count),
    };
    let part_of = |index: usize| graph.nodes[index].part;
    let (doubtful, sure): (Vec<_>, Vec<_>) = (graph.entries().into_iter())
        .partition(|&entry| graph.parts[part_of(entry)].function.evidence == Evidence::Pointer);
    sure.into_iter()
        .for_each(|entry| walk.reach(entry, AT_ENTRY));
    walk.drain();
    // What is known only from a pointer may be a function, or a label of the code before it.
    for entry in doubtful {
        let as_label = walk.at_computed_jumps(part_of(entry));
        walk.reach(entry, as_label.unwrap_or(AT_ENTRY).meet(AT_ENTRY));
        walk.drain();
    }
    for index in 0..count {
        if walk.spans[index].is_none() {
            walk.reach(index, walk.without_edge(&graph.nodes[index]));
            walk.drain();
        }
    }
    walk.spans.into_iter().flatten().collect()
}

impl Walk<'_> {
    fn reach(&mut self, index: usize, heights: Heights) {
        let known = self.spans[index].map(|span| span.start);
        let start = known.map_or(heights, |known| known.meet(heights));
        if known != Some(start) {
            self.spans[index] = Some(Span { start, last: start });
            self.pending.push(index);
        }
    }

    fn drain(&mut self) {
        let (graph, mut info) = (self.graph, InstructionInfoFactory::new());
        while let Some(index) = self.pending.pop() {
            let (node, Some(span)) = (&graph.nodes[index], &mut self.spans[index]) else {
                continue;
            };
            let mut heights = span.start;
            for instruction in node.block.instructions(graph.image) {
                span.last = heights;
                heights = heights.after(&instruction, &mut info);
            }
            if let Some(callee) = node.callee() {
                let part = &graph.parts[graph.nodes[callee].part];
                let changes_rbp = part.makes.general & 1 << Register::RBP.number() != 0;
                heights.rbp = heights.rbp.filter(|_| part.saves_rbp || !changes_rbp);
            }
            if !self.only_seems_to_return(node) {
                node.next().for_each(|next| self.reach(next, heights));
            }
        }
    }

    /// A call leaves the frame as it is, so code with another frame is not its continuation.
    fn only_seems_to_return(&self, node: &Node) -> bool {
        let frame_at = |address| {
            let rule = self.graph.cfg.unwind.rule_at(address)?;
            Some((rule.base, rule.cfa_offset))
        };
        node.call.is_some() && frame_at(node.block.last().0) != frame_at(node.block.end.0)
    }

    /// For a landing pad, or a label that only a computed jump leads to.
    fn without_edge(&self, node: &Node) -> Heights {
        let rule = self.graph.cfg.unwind.rule_at(node.block.start.0);
        match rule.map(|rule| (rule.base, 8_i64.checked_sub(rule.cfa_offset))) {
            Some((FrameBase::Rbp, rbp)) => Heights { rsp: None, rbp },
            // Assembly often has an unwind entry that never leaves its first rule.
            Some((FrameBase::Rsp, rsp)) if rsp != Some(0) => Heights { rsp, rbp: None },
            // A function that nothing calls.
            Some(_) if node.block.start == self.graph.parts[node.part].function.entry => AT_ENTRY,
            _ => self.at_computed_jumps(node.part).unwrap_or_default(),
        }
    }

    fn at_computed_jumps(&self, part: usize) -> Option<Heights> {
        (self.graph.whole_function(part))
            .filter(|&index| self.graph.nodes[index].block.exit == Exit::Indirect)
            .filter_map(|index| Some(self.spans[index]?.last))
            .reduce(Heights::meet)
    }
}
