//! One function, decoded, with all that is known before any version of it is written.

use std::collections::BTreeSet;

use harden_cfg::{Exit, Function};
use harden_elf::Vaddr;
use iced_x86::{FlowControl, InstructionInfoFactory, Mnemonic};

use super::facts::{Facts, Kind, Pointer};
use super::registers::{RBP, RSP, number};
use super::source::Source;
use super::step::{Step, decode, live_vectors};

pub struct Routine {
    pub steps: Vec<Step>,
    /// It has a jump that may lead to any of its instructions.
    pub scatters: bool,
}

impl Routine {
    pub fn new(source: &Source, function: &Function) -> Self {
        let mut factory = InstructionInfoFactory::new();
        let (mut steps, mut firsts) = (Vec::new(), Vec::new());
        for block in &function.blocks {
            let live = source.flow.live_in_block(source.image, block);
            let heights = source.flow.heights_in_block(source.image, block);
            firsts.push(steps.len());
            for ((instruction, (before, after)), heights) in
                block.instructions(source.image).zip(live).zip(heights)
            {
                let at = Vaddr(instruction.ip());
                let starts_block = at == block.start;
                steps.push(Step {
                    before,
                    after,
                    heights,
                    starts_block,
                    is_entry: starts_block
                        && (at == function.entry
                            || block.entered_indirectly
                            || source.entries.contains(&at)),
                    exit: (at == block.last()).then_some(block.exit),
                    ..decode(instruction, &mut factory)
                });
            }
        }
        let mut routine = Self {
            steps,
            scatters: false,
        };
        for index in 0..routine.steps.len() {
            let step = &routine.steps[index];
            routine.steps[index].successors = match function.block_containing(step.at()) {
                Some(block) if step.exit.is_some() => {
                    let targets: BTreeSet<Vaddr> = source.cfg.successors(block).collect();
                    targets
                        .into_iter()
                        .filter_map(|at| routine.index_of(at))
                        .collect()
                }
                _ => vec![index + 1],
            };
        }
        let has_labels = (function.blocks.iter().skip(1))
            .any(|block| block.entered_indirectly && !source.known_labels.contains(&block.start));
        routine.scatters = (routine.steps.iter()).any(|step| {
            step.exit == Some(Exit::Indirect)
                && (has_labels || step.heights.rsp.is_some_and(|height| height != 0))
        });
        routine.find_facts(source.has_fixed_addresses());
        routine.find_wanted(source.has_fixed_addresses());
        routine
    }

    pub fn index_of(&self, at: Vaddr) -> Option<usize> {
        self.steps.binary_search_by_key(&at, Step::at).ok()
    }

    fn find_facts(&mut self, has_fixed_addresses: bool) {
        let mut reached = vec![false; self.steps.len()];
        let mut pending = BTreeSet::new();
        for (index, step) in self.steps.iter_mut().enumerate() {
            step.facts = Facts::at_entry(step.heights.rbp);
            if step.is_entry || self.scatters {
                reached[index] = true;
                pending.insert(index);
            }
        }
        while let Some(index) = pending.pop_first() {
            let mut facts = self.steps[index].facts;
            self.steps[index].advance(&mut facts, has_fixed_addresses);
            for position in 0..self.steps[index].successors.len() {
                let next = self.steps[index].successors[position];
                let old = &mut self.steps[next].facts;
                let is_new = !std::mem::replace(&mut reached[next], true);
                let met = if is_new { facts } else { old.meet(&facts) };
                if std::mem::replace(old, met) != met || is_new {
                    pending.insert(next);
                }
            }
        }
    }

    fn find_wanted(&mut self, has_fixed_addresses: bool) {
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for index in (0..self.steps.len()).rev() {
                let step = &self.steps[index];
                let (mut sets, mut writes_frame) = ([0; 2], false);
                for next in step.successors.iter().filter(|_| !step.is_call()) {
                    let next = &self.steps[*next];
                    sets = [sets[0] | next.wanted, sets[1] | next.stored_through];
                    writes_frame |= next.writes_frame_soon;
                }
                let source = step.facts.source(&step.instruction, has_fixed_addresses);
                let first = step.instruction.op0_register();
                for set in &mut sets {
                    let passed = source.filter(|_| *set >> number(first) & 1 != 0);
                    *set = *set & !step.written | passed.map_or(0, |source| 1 << source);
                }
                writes_frame |= step.instruction.mnemonic() == Mnemonic::Push;
                if let Some(memory) = step.memory
                    && let Pointer::Register(pointer) =
                        step.facts.pointer(&step.instruction, has_fixed_addresses)
                {
                    match step.facts.values[pointer as usize].kind {
                        Kind::Frame => writes_frame |= memory.writes,
                        Kind::Plain => {}
                        _ => {
                            sets = [
                                sets[0] | 1 << pointer,
                                sets[1] | u32::from(memory.writes) << pointer,
                            ]
                        }
                    }
                }
                let new = (sets[0] & !(1 << RSP), sets[1] & !(1 << RSP), writes_frame);
                changed |= new != (step.wanted, step.stored_through, step.writes_frame_soon);
                let step = &mut self.steps[index];
                (step.wanted, step.stored_through, step.writes_frame_soon) = new;
            }
        }
    }

    /// Whether an address in the frame gets anywhere but to rsp and a frame pointer.
    pub fn lets_frame_escape(&self) -> bool {
        let is_lost = |step: &Step| {
            step.heights.rbp.is_none()
                && (step.general & u32::from(step.before.general)) >> RBP & 1 != 0
                && step.instruction.mnemonic() != Mnemonic::Push
        };
        self.steps.iter().any(Step::takes_frame_address)
            || (self.steps.iter().any(Step::sets_up_frame) && self.steps.iter().any(is_lost))
    }

    /// Calls that come back. The others lead to `abort` and its kin.
    pub fn is_leaf(&self) -> bool {
        (self.steps.iter()).all(|step| step.exit != Some(Exit::Call { returns: true }))
    }

    /// Whether some stretch of it repeats with no call in it.
    pub fn has_tight_loop(&self) -> bool {
        let mut last_call = None;
        self.steps.iter().enumerate().any(|(index, step)| {
            if step.is_call() {
                last_call = Some(index);
            }
            step.instruction.flow_control() == FlowControl::ConditionalBranch
                && (step.successors.iter()).any(|&to| to <= index && last_call < Some(to))
        })
    }

    /// The vector registers that it never uses, and that never hold a caller's value.
    pub fn spare_vectors(&self) -> u32 {
        let used = |step: &Step| match step.is_call() {
            true => live_vectors(step.before),
            // `vzeroupper` names every register, and spares the parts that are borrowed.
            false if step.instruction.mnemonic() == Mnemonic::Vzeroupper => {
                live_vectors(step.before)
            }
            false => step.vectors | live_vectors(step.before) | live_vectors(step.after),
        };
        !self.steps.iter().map(used).fold(0, |all, one| all | one) & 0xffff
    }
}
