//! Follows pointers through one function, with its cold parts, in registers and stack slots.

use std::collections::{BTreeMap, BTreeSet};

use harden_cfg::{Block, Branch, BranchKind, Exit, Function, Target as Aim};
use harden_elf::Vaddr;

use super::file::{Callee, OwnFile};
use super::libc::{self, Yields};
use super::machine::{Machine, Notes};
use super::state::State;
use super::value::Value;
use crate::plan::registers::{ARGUMENTS, CALLER_SAVED, RAX};

pub struct Call {
    pub branch: Branch,
    pub callee: Callee,
    pub arguments: [Value; 6],
    /// All that was put on the stack for it, if anything may have been.
    pub stacked: Option<Value>,
    /// It says in al that vector registers hold variadic arguments.
    pub counts_vectors: bool,
}

#[derive(Default)]
pub struct Routine {
    pub notes: Notes,
    pub calls: Vec<Call>,
    pub returned: Value,
    /// The entries of its pieces, its own first.
    pub pieces: Vec<Vaddr>,
}

struct Walk<'a> {
    file: &'a OwnFile,
    index: usize,
    entry: Vaddr,
    machine: Machine<'a>,
    states: BTreeMap<Vaddr, State>,
    pending: BTreeSet<Vaddr>,
    routine: Routine,
}

impl Routine {
    /// `index` is the file's, as places count.
    pub fn of<'a>(
        file: &'a OwnFile,
        index: usize,
        function: &Function,
        machine: Machine<'a>,
    ) -> Self {
        let mut walk = Walk {
            file,
            index,
            entry: function.entry,
            machine,
            states: BTreeMap::new(),
            pending: BTreeSet::new(),
            routine: Self::default(),
        };
        walk.flow_to(function.entry, &State::at_entry());
        walk.settle();
        // Landing pads and the targets of computed jumps have no edge to bring them a state.
        let mut next = 0;
        while let Some(&piece) = walk.routine.pieces.get(next) {
            let blocks = file.cfg.function_at(piece).map_or(&[][..], |f| &f.blocks);
            for block in blocks.iter().filter(|block| block.entered_indirectly) {
                if !walk.states.contains_key(&block.start) {
                    walk.flow_to(block.start, &State::unknown());
                    walk.settle();
                }
            }
            next += 1;
        }
        walk.machine.start_recording();
        for (start, mut state) in std::mem::take(&mut walk.states) {
            if let Some(block) = file.cfg.block_containing(start) {
                walk.run(block, &mut state, true);
            }
        }
        walk.routine.notes = walk.machine.finish();
        walk.routine
    }
}

impl Walk<'_> {
    /// Another function is left by a call, but its cold part or a jump into its middle is followed.
    fn is_inside(&self, to: Vaddr) -> bool {
        let cfg = &self.file.cfg;
        to == self.entry || (cfg.block_containing(to).is_some() && !cfg.is_callable(to))
    }

    fn flow_to(&mut self, to: Vaddr, state: &State) {
        let Some(piece) = self.file.cfg.function_containing(to) else {
            return;
        };
        if !self.routine.pieces.contains(&piece.entry) {
            self.routine.pieces.push(piece.entry);
        }
        let changed = match self.states.get_mut(&to) {
            Some(known) => known.join(state),
            None => self.states.insert(to, state.clone()).is_none(),
        };
        self.pending.extend(changed.then_some(to));
    }

    fn settle(&mut self) {
        let cfg = &self.file.cfg;
        while let Some(start) = self.pending.pop_first() {
            let Some(block) = cfg.block_containing(start) else {
                continue;
            };
            let mut state = self.states[&start].clone();
            self.run(block, &mut state, false);
            for to in cfg.successors(block) {
                if self.is_inside(to) {
                    self.flow_to(to, &state);
                }
            }
        }
    }

    fn run(&mut self, block: &Block, state: &mut State, is_final: bool) {
        for instruction in block.instructions(&self.file.image) {
            self.machine.step(&instruction, state);
        }
        if is_final && block.exit == Exit::Return {
            self.routine.returned = self.routine.returned.or(state.registers[RAX]);
        }
        let leaves = |branch: &&Branch| match (branch.kind, branch.target) {
            (BranchKind::Call, _) => true,
            (_, Aim::Direct(to)) => !self.is_inside(to),
            _ => true,
        };
        let Some(&branch) = self.file.cfg.branch_at(block.last()).filter(leaves) else {
            return;
        };
        let callee = self.file.callee(self.index, &branch);
        let arguments = ARGUMENTS.map(|register| state.registers[register]);
        let (stacked, counts_vectors) = (state.stacked, state.counts_vectors);
        let result = match &callee {
            Callee::Foreign(_, known, _) if known.yields == Yields::Number => Value::default(),
            Callee::Foreign(_, known, _) if known.yields == Yields::First => {
                arguments[0].moved(None)
            }
            _ => Value::made_by(branch.at.0),
        };
        let stores_pointers = match &callee {
            Callee::Foreign(name, _, true) => libc::may_store_pointers(name),
            _ => true,
        };
        let lent = match &callee {
            Callee::Foreign(_, known, _) => known.pointers,
            _ => libc::ALL_ARGUMENTS,
        };
        for index in (0..6).filter(|index| stores_pointers && lent >> index & 1 != 0) {
            self.machine.escape(arguments[index]);
        }
        if stores_pointers {
            self.machine.share_slots(state);
        }
        if branch.kind == BranchKind::Call {
            let keeps_registers = matches!((&callee, branch.target),
                (Callee::Own(_), Aim::Direct(to)) if !self.file.follows_the_abi.contains(&to));
            for register in CALLER_SAVED.into_iter().filter(|_| !keeps_registers) {
                state.registers[register] = Value::default();
            }
            state.registers[RAX] = result;
            (state.stacked, state.counts_vectors) = (None, false);
        } else if is_final {
            self.routine.returned = self.routine.returned.or(result);
        }
        if is_final {
            self.routine.calls.push(Call {
                branch,
                callee,
                arguments,
                stacked: stacked.filter(|_| branch.kind == BranchKind::Call),
                counts_vectors,
            });
        }
    }
}
