//! Follows one constant address through the graph, to learn which bytes are reached from it.

use std::collections::{BTreeSet, HashMap, VecDeque};

use harden_elf::Vaddr;

use super::graph::{Graph, Use};
use super::layout::Span;
use super::value::{Node, Value};

/// A pointer that goes further than this counts as lost.
const MOST_USES: usize = 3000;
const MOST_DEPTH: usize = 8;
const MOST_ARRIVALS: usize = 4;
/// Code further from a call than this is taken for a library, which knows none of the caller's types.
const NEARBY_CODE: u64 = 1 << 16;
/// A larger constant is no length or offset.
const FARTHEST: i64 = 1 << 31;

/// Distances are from the constant.
#[derive(Default)]
pub struct Reach {
    /// The hull of the accesses whose place is known.
    pub known: Option<Span>,
    /// The hull of the others, were their unknown indices 0.
    pub indexed: Option<Span>,
    /// The largest factor of an index.
    pub stride: i64,
    /// Whether accesses may go on, upward or downward.
    pub rises: bool,
    pub falls: bool,
    /// Whether code takes the very address for the start of something.
    pub starts: bool,
    /// Whether it takes part in an access from which another pointer may have been subtracted.
    pub is_in_difference: bool,
    pub is_lost: bool,
    /// It is in a register that foreign code may take for an argument.
    pub may_be_handed: bool,
    /// Where each access starts.
    pub offsets: BTreeSet<i64>,
    /// It is stored unchanged where it is taken.
    pub is_stored: bool,
    /// The fields that it is stored in, and with what distance.
    pub fields: BTreeSet<(i32, i64)>,
    pub comparisons: Vec<Comparison>,
    /// The instructions that access through it, and whether each is in the constant's own function.
    pub sites: Vec<(Vaddr, bool)>,
}

pub struct Comparison {
    /// With the call that led there.
    pub at: (Vaddr, Option<usize>),
    pub side: bool,
    pub position: Position,
}

#[derive(Clone, Copy, Default)]
pub struct Position {
    pub offset: i64,
    /// How far a counter with a known limit takes it from there.
    span: i64,
    /// The length that a call seemed to give with it.
    end: Option<i64>,
    pub rises: bool,
    pub falls: bool,
    pub stride: i64,
    is_indexed: bool,
    /// In a callee's loop, which may not be entered for so short an object.
    is_uncertain: bool,
    /// Something that may be a pointer was subtracted, so this may be a length.
    is_difference: bool,
    /// It came through a variable.
    pub has_travelled: bool,
}

#[derive(Clone, Copy)]
struct Frame {
    call: usize,
    caller: Option<usize>,
    depth: usize,
    constants: [Option<i64>; 6],
}

struct Follower<'a> {
    graph: &'a Graph,
    reach: Reach,
    frames: Vec<Frame>,
    pending: VecDeque<(Node, Position, Option<usize>)>,
    arrivals: HashMap<(Node, Option<usize>, bool), Vec<i64>>,
}

pub fn hull(first: Option<Span>, second: Span) -> Span {
    first.map_or(second.clone(), |first| {
        first.start.min(second.start)..first.end.max(second.end)
    })
}

pub fn follow(graph: &Graph, start: Node) -> Reach {
    let mut follower = Follower {
        graph,
        reach: Reach::default(),
        frames: Vec::new(),
        pending: VecDeque::from([(start, Position::default(), None)]),
        arrivals: HashMap::new(),
    };
    let mut count = 0;
    while let Some((node, position, frame)) = follower.pending.pop_front() {
        for &(rest, what) in graph.uses_of(node) {
            let position = follower.shifted(position, rest, frame);
            if position.offset.abs() < FARTHEST {
                follower.apply(what, position, frame);
            }
        }
        count += graph.uses_of(node).len();
        if count > MOST_USES && !matches!(start, Node::Field(_)) || count > 100 * MOST_USES {
            follower.reach.is_lost = true;
            break;
        }
    }
    follower.reach
}

impl Follower<'_> {
    fn constant(&self, value: Value, frame: Option<usize>) -> Option<i64> {
        let add = |sum: i64, (node, factor): (Node, i32)| {
            let frame = &self.frames[frame?];
            let callee = self.graph.calls[frame.call].callee;
            let number = (0..6).find(|&number| node == Node::Argument(callee, number))?;
            sum.checked_add(frame.constants[usize::from(number)]?.checked_mul(factor.into())?)
        };
        let sum = value.terms().try_fold(value.offset, add);
        sum.filter(|sum| (-FARTHEST..FARTHEST).contains(sum))
    }

    fn shifted(&self, mut position: Position, rest: Value, frame: Option<usize>) -> Position {
        position.offset += rest.offset.clamp(-FARTHEST, FARTHEST);
        let (mut rises, mut falls) = (false, false);
        for (node, factor) in rest.terms() {
            let factor = i64::from(factor);
            let scaled = |number: i64| (number * factor).clamp(-FARTHEST, FARTHEST);
            if let Some(number) = self.constant(Value::of(node), frame) {
                position.offset += scaled(number);
                continue;
            }
            let join = self.graph.joins.get(&node);
            let step = join.and_then(|join| join.step);
            let of = |value: Option<Value>| self.constant(value?, frame);
            let (first, limit) = join.map_or((None, None), |own| (of(own.first), of(own.limit)));
            let stride = scaled(
                step.filter(|&step| step != 0)
                    .unwrap_or(1)
                    .clamp(-FARTHEST, FARTHEST),
            );
            position.stride = position.stride.max(stride.abs());
            match first.filter(|_| step.is_some()) {
                Some(first) => {
                    position.offset += scaled(first);
                    position.is_uncertain |= frame.is_some() && limit.is_none();
                    // The last turn may stop short of the limit, or be the one that reaches it.
                    let turns = limit.map_or(0, |limit| (scaled(limit) - scaled(first)) / stride);
                    position.span += (turns - 1).max(0) * stride;
                    position.rises |= stride > 0;
                    position.falls |= stride < 0;
                }
                None => {
                    position.is_indexed = true;
                    position.is_difference |= factor == -1 && !matches!(node, Node::Number(_));
                    rises |= factor > 0;
                    falls |= factor < 0;
                }
            }
        }
        position.span = position.span.clamp(-FARTHEST, FARTHEST);
        position.rises |= rises;
        position.falls |= falls && !rises && !position.rises;
        position
    }

    fn access(&mut self, at: Vaddr, position: Position, size: Option<i64>, frame: Option<usize>) {
        let reach = &mut self.reach;
        if position.is_difference {
            reach.is_in_difference = true;
            return;
        }
        let Position { offset, span, .. } = position;
        reach
            .sites
            .push((at, frame.is_none() && !position.has_travelled));
        reach.rises |= position.rises || size.is_none() && !position.falls;
        reach.falls |= position.falls;
        let mut bytes = offset + span.min(0)..offset + span.max(0) + size.unwrap_or(1).max(1);
        if position.is_uncertain {
            bytes = offset.min(0)..position.end.unwrap_or(0).max(offset.min(0) + 1);
        } else {
            reach.stride = reach.stride.max(position.stride);
        }
        // What counts down from an end is read only once it has moved.
        let counts_down = position.falls && !position.rises;
        if counts_down && offset >= 0 {
            bytes = bytes.start.min(offset - 1)..offset;
        }
        if position.is_indexed && !counts_down {
            reach.indexed = Some(hull(reach.indexed.take(), bytes));
        } else {
            reach.starts |= bytes.start == 0;
            reach.known = Some(hull(reach.known.take(), bytes));
        }
    }

    fn arrive(&mut self, node: Node, mut position: Position, frame: Option<usize>) {
        let step = self.graph.joins.get(&node).and_then(|join| join.step);
        let is_cell = matches!(node, Node::Cell(_) | Node::ThreadCell(_));
        let frame = frame.filter(|_| !is_cell);
        let earlier = self
            .arrivals
            .entry((node, frame, position.is_difference))
            .or_default();
        let key = 2 * position.offset + i64::from(position.is_indexed);
        if earlier.contains(&key) || step.is_some() && !earlier.is_empty() {
            return;
        }
        if earlier.len() >= MOST_ARRIVALS {
            self.reach.rises = true;
            return;
        }
        let again = earlier
            .first()
            .filter(|_| is_cell)
            .map(|first| (key - first) / 2);
        earlier.push(key);
        if let Some(step) = step.or(again) {
            position.rises |= step >= 0;
            position.falls |= step < 0;
            position.stride = position.stride.max(step.clamp(-FARTHEST, FARTHEST).abs());
            position.is_uncertain |= frame.is_some() || is_cell;
        }
        if is_cell {
            // Code may also reach the variable by a pointer to it.
            self.reach.is_lost |= self.graph.uses_of(node).is_empty();
            self.reach.is_stored |= position.offset == 0 && !position.has_travelled;
            position.has_travelled = true;
        }
        self.pending.push_back((node, position, frame));
    }

    fn enter(&mut self, call: usize, number: u8, mut position: Position, caller: Option<usize>) {
        let depth = caller.map_or(0, |caller| self.frames[caller].depth + 1);
        if depth >= MOST_DEPTH {
            self.reach.is_lost = true;
            return;
        }
        let site = &self.graph.calls[call];
        let constants = site.arguments.map(|value| self.constant(value?, caller));
        let length = constants.get(usize::from(number) + 1).copied().flatten();
        position.end = position
            .end
            .or(length.filter(|&n| n > 1).map(|n| position.offset + n));
        let same = |frame: &Frame| frame.call == call && frame.constants == constants;
        let frame = self.frames.iter().position(same).unwrap_or_else(|| {
            self.frames.push(Frame {
                call,
                caller,
                depth,
                constants,
            });
            self.frames.len() - 1
        });
        if caller.is_none() && position.offset == 0 && !position.is_indexed {
            self.reach.sites.push((site.at, false));
        }
        self.arrive(Node::Argument(site.callee, number), position, Some(frame));
    }

    fn apply(&mut self, what: Use, position: Position, frame: Option<usize>) {
        let graph = self.graph;
        match what {
            Use::Access(at, size) => self.access(at, position, self.constant(size, frame), frame),
            Use::Handed(at, true) => self.access(at, position, None, frame),
            Use::Handed(_, false) => self.reach.may_be_handed = true,
            Use::Flow(node) => self.arrive(node, position, frame),
            Use::Passed(call, number) => self.enter(call, number, position, frame),
            Use::Returned(function) => {
                let own = frame.map(|frame| self.frames[frame]);
                let all = graph.callers.get(&function).filter(|_| own.is_none());
                self.reach.is_lost |= own.is_none() && all.is_none();
                for call in own
                    .iter()
                    .map(|own| &own.call)
                    .chain(all.into_iter().flatten())
                {
                    let result = Node::Made(graph.calls[*call].at.0 as u32);
                    self.arrive(result, position, own.and_then(|own| own.caller));
                }
            }
            Use::Compared(..) | Use::Lost(_) if position.is_difference => {
                self.reach.is_in_difference |= matches!(what, Use::Lost(_));
            }
            Use::Compared(at, side) => self.reach.comparisons.push(Comparison {
                at: (at, frame.map(|frame| self.frames[frame].call)),
                side,
                position,
            }),
            Use::Lost(field) => {
                let is_local = frame.map(|frame| self.frames[frame]).is_none_or(|frame| {
                    let call = &graph.calls[frame.call];
                    frame.depth == 0 && call.at.0.abs_diff(call.callee.into()) < NEARBY_CODE
                });
                let reach = &mut self.reach;
                reach.is_lost = true;
                reach.is_stored |= frame.is_none() && position.offset == 0;
                let field =
                    field.filter(|_| is_local && !position.is_indexed && !position.has_travelled);
                reach
                    .fields
                    .extend(field.map(|field| (field, position.offset)));
            }
        }
        if let (Use::Access(..) | Use::Handed(_, true), false) = (what, position.is_uncertain) {
            self.reach.offsets.insert(position.offset);
        }
    }
}
