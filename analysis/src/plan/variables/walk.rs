//! Runs each function on unknowns until its blocks' states settle, and then once more to record.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use harden_cfg::{Block, Cfg, Exit, Function};
use harden_elf::Vaddr;

use super::graph::{Graph, Use};
use super::layout::Layout;
use super::state::State;
use super::step::Machine;
use super::value::{Node, Value};

/// Far more than compiled code needs to settle.
const MOST_VISITS: usize = 64;

struct Body<'a> {
    blocks: BTreeMap<Vaddr, (&'a Block, Vec<Vaddr>)>,
    sources: BTreeMap<Vaddr, Vec<Vaddr>>,
    root: Vaddr,
    initial: State,
    exits: BTreeMap<Vaddr, State>,
    /// Once a location has differed between two ways into a block, it stays a join.
    joins: HashSet<Node>,
}

pub fn survey(layout: &Layout, cfg: &Cfg, with_thread_locals: bool) -> Graph {
    let mut graph = Graph::with_pointers(layout);
    let mut done = HashSet::new();
    let entries = cfg.functions().iter().filter(|function| function.callable);
    let entries = entries.filter_map(|f| Some((f, f.blocks.first()?)));
    let rest = (cfg.functions().iter()).flat_map(|f| f.blocks.iter().map(move |block| (f, block)));
    for (function, root) in entries.chain(rest) {
        if done.contains(&root.start) {
            continue;
        }
        let mut body = Body::gather(cfg, function, root, &done);
        let entry = function.entry;
        let mut machine = Machine::new(layout, cfg, &mut graph, entry, with_thread_locals);
        body.settle(&mut machine);
        body.record(&mut machine);
        done.extend(body.blocks.into_keys());
    }
    graph
}

impl<'a> Body<'a> {
    /// Takes in the parts that the compiler split off, and leaves out other functions.
    fn gather(cfg: &'a Cfg, function: &Function, root: &'a Block, done: &HashSet<Vaddr>) -> Self {
        let is_entry = cfg.is_callable(root.start);
        let mut body = Self {
            blocks: BTreeMap::new(),
            sources: BTreeMap::new(),
            root: root.start,
            initial: State::at(root.start, is_entry),
            exits: BTreeMap::new(),
            joins: HashSet::new(),
        };
        let mut pending = vec![root];
        while let Some(block) = pending.pop() {
            if body.blocks.contains_key(&block.start) {
                continue;
            }
            let mut next: Vec<_> = cfg.successors(block).collect();
            if block.exit == Exit::Indirect {
                let labels = function.blocks.iter().filter(|b| b.entered_indirectly);
                next.extend(labels.map(|label| label.start));
            }
            next.sort_unstable();
            next.dedup();
            next.retain(|&to| !cfg.is_callable(to) && (is_entry || !done.contains(&to)));
            next.retain(|&to| {
                let found = cfg.block_containing(to).filter(|found| found.start == to);
                found.inspect(|found| pending.push(found)).is_some()
            });
            for &to in &next {
                body.sources.entry(to).or_default().push(block.start);
            }
            body.blocks.insert(block.start, (block, next));
        }
        body
    }

    /// With a graph, also records what flows into each join.
    fn entry_state(&mut self, start: Vaddr, mut graph: Option<&mut Graph>) -> Option<State> {
        let sources = self.sources.get(&start).into_iter().flatten();
        let states = sources.filter_map(|source| self.exits.get(source));
        let initial = (start == self.root).then_some(&self.initial);
        let states: Vec<_> = initial.into_iter().chain(states).collect();
        let mut state = (*states.first()?).clone();
        if states.len() == 1 && graph.is_none() {
            return Some(state);
        }
        for other in &states[1..] {
            state.meet(other);
        }
        for (location, value) in state.locations_mut() {
            let node = Node::Joined(start.0 as u32, location);
            let incoming = || states.iter().filter_map(|state| state.get(location));
            if !self.joins.contains(&node) && incoming().all(|own| own == *value) {
                continue;
            }
            self.joins.insert(node);
            // A variable's offset may be added only later.
            let shared = [Node::Thread, Node::Stack];
            let shared = shared
                .into_iter()
                .find(|&base| incoming().all(|own| own.has(base)));
            let base = shared.map_or(Value::constant(0), Value::of);
            *value = base.plus(Value::of(node), 1).unwrap_or(base);
            if let Some(graph) = &mut graph {
                let mut values = Vec::new();
                for own in incoming().map(|own| shared.map_or(own, |base| own.without(base))) {
                    if !values.contains(&own) {
                        graph.add(own, Use::Flow(node));
                        values.push(own);
                    }
                }
                graph.joins.entry(node).or_default().incoming = values;
            }
        }
        Some(state)
    }

    fn settle(&mut self, machine: &mut Machine) {
        let mut pending = BTreeSet::from([self.root]);
        for _ in 0..MOST_VISITS * self.blocks.len() {
            let Some(start) = pending.pop_first() else {
                return;
            };
            let Some(state) = self.entry_state(start, None) else {
                continue;
            };
            let (block, next) = &self.blocks[&start];
            let state = machine.run(block, state);
            if self.exits.get(&start) != Some(&state) {
                self.exits.insert(start, state);
                pending.extend(next);
            }
        }
    }

    fn record(&mut self, machine: &mut Machine) {
        machine.start_recording();
        let blocks: Vec<_> = self.blocks.values().map(|block| block.0).collect();
        for block in blocks {
            let state = self.entry_state(block.start, Some(machine.graph));
            machine.run(
                block,
                state.unwrap_or_else(|| State::at(block.start, false)),
            );
        }
        let mut joins: Vec<_> = self.joins.iter().copied().collect();
        joins.retain(|node| machine.graph.joins.contains_key(node));
        for node in joins {
            machine.graph.find_step(node);
        }
        machine.finish();
    }
}
