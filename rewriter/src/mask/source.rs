//! The file that is copied: its code, and where its branches lead.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use harden_cfg::{Callee, Cfg, Flow, Function, Target};
use harden_elf::{Image, Vaddr, abi};

use crate::copy::slot_names;

/// What a stub does for a caller that is inside a domain already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// It goes on to this function of the file. If `level` is not 0, only at that level.
    Function { entry: Vaddr, level: u8 },
    /// It goes on through this slot.
    Slot(Vaddr),
    /// Its gate has work to do, and then calls a `function` of the file or something else. With
    /// `keeps`, callers may count on any register.
    Gate {
        function: Option<Vaddr>,
        keeps: bool,
        /// The callee may take an argument in a vector register.
        takes_vectors: bool,
    },
}

/// The stubs of a file, which get no copies.
#[derive(Default)]
pub struct Stubs {
    pub routes: HashMap<Vaddr, Route>,
    pub code: Vec<Range<Vaddr>>,
    /// The functions that gates call, for callers in any file.
    pub gated: Vec<Vaddr>,
}

/// How a copy makes a call.
pub enum Call {
    Copy(Vaddr),
    Slot(Vaddr),
    Stub(Vaddr),
    KeepingStub(Vaddr),
}

pub struct Source<'a> {
    pub image: &'a Image,
    pub cfg: &'a Cfg,
    pub flow: Flow,
    pub stubs: &'a Stubs,
    /// Where one function's code leads into another's.
    pub entries: HashSet<Vaddr>,
    /// The cases of jump tables, and landing pads.
    pub known_labels: HashSet<Vaddr>,
    /// Slots of thread-local descriptors, whose functions keep every register.
    pub descriptors: HashSet<Vaddr>,
    /// The slot of the function that a stack protector calls.
    stack_protector: Option<Vaddr>,
}

impl Stubs {
    /// False only for a stub whose callee is known to take no argument in a vector register.
    pub fn takes_vectors(&self, target: Vaddr) -> bool {
        match self.routes.get(&target) {
            Some(&Route::Gate { takes_vectors, .. }) => takes_vectors,
            _ => true,
        }
    }

    fn call(&self, cfg: &Cfg, target: Vaddr) -> Call {
        match (self.routes.get(&target), cfg.plt_entry_at(target)) {
            (Some(&Route::Function { entry, level: 0 }), _) => self.call(cfg, entry),
            (Some(&Route::Slot(slot)), _) => Call::Slot(slot),
            (Some(Route::Gate { keeps: true, .. }), _) => Call::KeepingStub(target),
            (Some(_), _) => Call::Stub(target),
            (None, Some(entry)) => Call::Slot(entry.slot),
            (None, None) => Call::Copy(target),
        }
    }
}

impl<'a> Source<'a> {
    pub fn new(image: &'a Image, cfg: &'a Cfg, stubs: &'a Stubs, landing_pads: &[Vaddr]) -> Self {
        let names = slot_names(image);
        let import = |slot| Callee::Import(names.get(&slot).map(|&name| name.to_owned()));
        let callee_of = |target| match target {
            Target::Direct(target) => match (stubs.call(cfg, target), stubs.routes.get(&target)) {
                (Call::Copy(entry), _) => Callee::Local(entry),
                (Call::Slot(slot), _) => import(slot),
                (
                    _,
                    Some(
                        &(Route::Gate {
                            function: Some(entry),
                            ..
                        }
                        | Route::Function { entry, .. }),
                    ),
                ) => Callee::Local(entry),
                _ => Callee::Unknown,
            },
            Target::Slot(slot) => import(slot),
            Target::Unknown => Callee::Unknown,
        };
        let tables = cfg.jump_tables().iter().flat_map(|table| &table.targets);
        let mut source = Self {
            image,
            cfg,
            flow: cfg.flow(image, &callee_of, &stubs.code, &stubs.gated),
            stubs,
            stack_protector: (names.iter())
                .filter_map(|(&slot, &name)| (name == "__stack_chk_fail").then_some(slot))
                .max(),
            entries: landing_pads.iter().copied().collect(),
            known_labels: tables.chain(landing_pads).copied().collect(),
            descriptors: (image.relocations().iter())
                .filter_map(|r| (r.kind == abi::R_X86_64_TLSDESC).then_some(r.at))
                .collect(),
        };
        for function in cfg.functions() {
            let next = function
                .blocks
                .iter()
                .flat_map(|block| cfg.successors(block));
            source
                .entries
                .extend(next.filter(|&at| !function.contains(at)));
        }
        let called = cfg
            .branches()
            .iter()
            .filter_map(|branch| match branch.target {
                Target::Direct(target) => Some(target),
                _ => None,
            });
        source.entries.extend(called);
        source
    }

    pub fn has_fixed_addresses(&self) -> bool {
        !self.image.is_position_independent()
    }

    pub fn functions(&self) -> impl Iterator<Item = &'a Function> {
        self.cfg
            .functions()
            .iter()
            .filter(|function| !self.is_stub(function.entry))
    }

    fn is_stub(&self, at: Vaddr) -> bool {
        self.stubs.code.iter().any(|code| code.contains(&at))
    }

    pub fn call(&self, target: Vaddr) -> Call {
        self.stubs.call(self.cfg, target)
    }

    pub fn reports_smashed_stack(&self, call: Vaddr) -> bool {
        let slot = self
            .cfg
            .branch_at(call)
            .and_then(|branch| match branch.target {
                Target::Direct(target) => match self.call(target) {
                    Call::Slot(slot) => Some(slot),
                    _ => None,
                },
                other => self.cfg.slot_of(other),
            });
        slot.is_some() && slot == self.stack_protector
    }

    /// Whether a branch from another function can go on in a copy.
    pub fn has_copy(&self, at: Vaddr) -> bool {
        !self.is_stub(at)
            && self
                .cfg
                .block_containing(at)
                .is_some_and(|block| block.start == at)
    }
}
