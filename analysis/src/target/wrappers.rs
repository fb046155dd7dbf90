//! Finds the functions that only pass an allocation on. A model can name just the exported ones,
//! and a library that hides its symbols calls others behind those.

use std::collections::{BTreeSet, HashMap, VecDeque};

use harden_cfg::{Branch, BranchKind};
use harden_elf::Vaddr;

use super::{Member, Target};
use crate::Model;
use crate::profile::Place;

/// How many calls may lie between an export and the C library's allocator.
const LONGEST_WAY: usize = 6;

impl Member {
    /// Where a function leads that does nothing but jump.
    pub fn forwarded(&self, entry: Vaddr) -> Option<Vaddr> {
        let function = self.cfg.function_at(entry)?;
        match self.cfg.branches_in(function) {
            [only] if only.kind == BranchKind::Jump && function.blocks.len() == 1 => {
                self.cfg.resolve(only.target)
            }
            _ => None,
        }
    }

    /// The functions after `entry` on the shortest way to a branch that `allocates`. Longer ways
    /// lead through error handlers and the library's own pools.
    fn way_from(&self, entry: Vaddr, allocates: impl Fn(&Branch) -> bool) -> Vec<Vaddr> {
        let mut ways = HashMap::from([(entry, Vec::new())]);
        let mut waiting = VecDeque::from([entry]);
        while let Some(at) = waiting.pop_front() {
            let way = ways[&at].clone();
            let function = self.cfg.function_at(at);
            if function.is_some_and(|f| self.cfg.branches_in(f).iter().any(&allocates)) {
                return way;
            }
            for callee in self.cfg.callees(at) {
                if way.len() < LONGEST_WAY && !ways.contains_key(&callee) {
                    ways.insert(callee, [&way[..], &[callee]].concat());
                    waiting.push_back(callee);
                }
            }
        }
        Vec::new()
    }
}

impl Target {
    /// The entries of the wrappers that the models name.
    pub fn named_wrappers(&self) -> impl Iterator<Item = Place> {
        self.models.iter().flat_map(|Model { allocator, .. }| {
            self.exported(&allocator.wrappers)
                .chain(self.exported(&allocator.secure))
        })
    }

    /// The entries of all functions that allocate for their callers, as a general library's do.
    pub fn wrappers(&self) -> impl Iterator<Item = Place> {
        let general = (0..self.members.len()).filter(|&index| self.is_general(index));
        self.single_wrappers().chain(general.flat_map(|index| {
            let functions = self.members[index].cfg.functions().iter();
            functions.map(move |function| Place::new(index, function.entry))
        }))
    }

    /// Those that pass one allocation on: the named ones, and the hidden functions behind them.
    pub fn single_wrappers(&self) -> impl Iterator<Item = Place> {
        let named: BTreeSet<Place> = self.named_wrappers().collect();
        let mut all = named.clone();
        for entry in &named {
            let (index, member) = (entry.member(), &self.members[entry.member()]);
            let allocator = &self.model_of(index).allocator;
            let is_allocator = |name: &String| {
                let mut system = harden_runtime::ALLOCATOR.iter().map(|pair| pair.0);
                (name != "free" && system.any(|known| known == name))
                    || allocator.wrappers.contains(name)
                    || allocator.secure.contains(name)
            };
            let allocates = |branch: &Branch| {
                let callee = member.cfg.resolve(branch.target);
                (member.symbol_behind(branch)).is_some_and(|symbol| is_allocator(&symbol.name))
                    || callee.is_some_and(|callee| named.contains(&Place::new(index, callee)))
            };
            let way = member.way_from(entry.address(), allocates);
            all.extend(way.into_iter().map(|hidden| Place::new(index, hidden)));
        }
        all.into_iter()
    }
}
