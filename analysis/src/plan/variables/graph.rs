//! Every constant that names data, and what the code does with each unknown.

use std::collections::{BTreeMap, HashMap, HashSet};

use harden_elf::Vaddr;

use super::Field;
use super::layout::{Layout, Proof, THREAD};
use super::value::{Node, Value};

/// A constant address, in an instruction or in a word of data.
#[derive(Clone, Copy)]
pub struct Origin {
    pub target: i64,
    /// `None` for a word of data.
    pub field: Option<Field>,
    pub function: u32,
    /// The size of the access, if the instruction does nothing else with the address.
    pub direct: Option<i64>,
    pub proof: Proof,
}

/// A call, or a jump that works like one, to one of the file's functions.
pub struct Call {
    pub at: Vaddr,
    pub callee: u32,
    pub arguments: [Option<Value>; 6],
}

#[derive(Clone, Copy)]
pub enum Use {
    /// Of this many bytes.
    Access(Vaddr, Value),
    /// By foreign code, for as many bytes as it likes. True if the register is surely an argument.
    Handed(Vaddr, bool),
    Flow(Node),
    /// By number in [`Graph::calls`], and the argument's.
    Passed(usize, u8),
    /// By this function.
    Returned(u32),
    /// As the first or the second operand.
    Compared(Vaddr, bool),
    /// To where it is not followed: a field at this offset, if that is known.
    Lost(Option<i32>),
}

/// What may come to a block in one register or slot.
#[derive(Default)]
pub struct Join {
    pub incoming: Vec<Value>,
    /// What a turn of the loop adds, which is 0 if that varies.
    pub step: Option<i64>,
    /// What the loop starts with, and what it is compared with.
    pub first: Option<Value>,
    pub limit: Option<Value>,
}

#[derive(Default)]
pub struct Graph {
    /// By the address of the field or word.
    pub origins: BTreeMap<u32, Origin>,
    /// Constants that look like offsets from the thread pointer, whether they are or not.
    pub offsets: BTreeMap<u32, Origin>,
    /// What is added to the thread pointer without being known as an offset.
    pub obscure: HashSet<Node>,
    /// With what is added to the node there.
    pub uses: HashMap<Node, Vec<(Value, Use)>>,
    pub calls: Vec<Call>,
    pub callers: HashMap<u32, Vec<usize>>,
    pub joins: HashMap<Node, Join>,
    /// The instructions that read each slot of the GOT.
    pub slot_readers: HashMap<i64, Vec<Vaddr>>,
}

pub fn cell(at: i64) -> Node {
    match at >= THREAD / 2 {
        true => Node::ThreadCell(at as u32),
        false => Node::Cell(at as u32),
    }
}

impl Graph {
    pub fn with_pointers(layout: &Layout) -> Self {
        let mut graph = Self::default();
        for pointer in layout.pointers() {
            let place = pointer.at as u32;
            let origin = Origin {
                target: pointer.target,
                field: None,
                function: 0,
                direct: None,
                proof: pointer.proof,
            };
            graph.origins.insert(place, origin);
            graph.add(Value::of(Node::Taken(place)), Use::Flow(cell(pointer.at)));
        }
        graph
    }

    pub fn add(&mut self, value: Value, what: Use) {
        for node in value.bases() {
            if !matches!(node, Node::Stack | Node::Thread | Node::Number(_)) {
                let uses = self.uses.entry(node).or_default();
                uses.push((value.without(node), what));
            }
        }
    }

    pub fn uses_of(&self, node: Node) -> &[(Value, Use)] {
        self.uses.get(&node).map_or(&[], Vec::as_slice)
    }

    /// Whether a node may be added to the thread pointer by a way that is not followed.
    pub fn becomes_obscure(&self, start: Node) -> bool {
        let (mut seen, mut pending) = (HashSet::from([start]), vec![start]);
        while let Some(node) = pending.pop() {
            pending.extend(self.uses_of(node).iter().filter_map(|own| match own.1 {
                Use::Flow(next) if seen.insert(next) => Some(next),
                _ => None,
            }));
        }
        !seen.is_disjoint(&self.obscure)
    }

    /// Finds out whether a join is a loop's counter or pointer.
    pub fn find_step(&mut self, node: Node) {
        let mut steps = Vec::new();
        let mut firsts = Vec::new();
        for &value in &self.joins[&node].incoming {
            let before = steps.len();
            self.steps_back_to(node, value, Some(0), &mut vec![node], &mut steps);
            if steps.len() == before {
                firsts.push(value);
            }
        }
        steps.retain(|&step| step != Some(0));
        let join = self.joins.entry(node).or_default();
        let constant = steps.iter().flatten().next().copied();
        join.step = (!steps.is_empty()).then(|| constant.unwrap_or(0));
        join.first =
            (firsts.first().copied()).filter(|first| firsts.iter().all(|own| own == first));
    }

    fn steps_back_to(
        &self,
        goal: Node,
        value: Value,
        so_far: Option<i64>,
        seen: &mut Vec<Node>,
        steps: &mut Vec<Option<i64>>,
    ) {
        const MOST_JOINS: usize = 24;
        let sum = so_far.filter(|_| value.as_node().is_some());
        let sum = sum.map(|sum| sum.wrapping_add(value.offset));
        for base in value.bases() {
            if base == goal {
                steps.push(sum);
            } else if let Some(join) = self.joins.get(&base)
                && !seen.contains(&base)
                && seen.len() < MOST_JOINS
            {
                seen.push(base);
                for &earlier in &join.incoming {
                    self.steps_back_to(goal, earlier, sum, seen, steps);
                }
            }
        }
    }
}
