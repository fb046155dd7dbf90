//! The own code of a program as the planner sees it: functions, their calls, and their pointers.

mod file;
pub mod libc;
mod machine;
mod origins;
mod recycling;
mod registers;
mod routine;
mod state;
mod value;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use harden_cfg::Block;
use harden_elf::{Vaddr, abi};
use iced_x86::{Instruction, Register};

pub use file::{Callee, OwnFile};
pub use machine::Source;
pub use routine::{Call, Routine};
pub use value::Value;

use crate::Target;
use crate::profile::Place;
use libc::Work;
use machine::Machine;

pub struct Code {
    /// The number of the first file, as places count.
    pub first: usize,
    pub files: Vec<OwnFile>,
    pub routines: BTreeMap<Place, Routine>,
    /// Functions that may be called through a pointer, or by code that is not analysed.
    pub address_taken: HashSet<Place>,
    /// The routine of each piece of code.
    owners: HashMap<Place, Place>,
    /// Each call's routine, and its number there.
    sites: HashMap<Place, (Place, usize)>,
    callers: HashMap<Place, Vec<Place>>,
    /// Functions that can reach the kernel, or code that is not known.
    impure: HashSet<Place>,
}

impl Code {
    pub fn analyse(target: &Target, mut files: Vec<OwnFile>) -> Self {
        file::bind(target, &mut files);
        let first = target.members.len();
        let mut routines = BTreeMap::new();
        for (file, index) in files.iter().zip(first..) {
            let functions = file.cfg.functions().iter();
            for function in functions.filter(|f| f.callable && !file.is_linked(f.entry)) {
                let routine = Routine::of(file, index, function, Machine::new(&file.image));
                routines.insert(Place::new(index, function.entry), routine);
            }
        }
        let mut code = Self {
            first,
            files,
            routines,
            address_taken: HashSet::new(),
            owners: HashMap::new(),
            sites: HashMap::new(),
            callers: HashMap::new(),
            impure: HashSet::new(),
        };
        code.index();
        code.find_address_taken();
        code.find_impure();
        code
    }

    fn index(&mut self) {
        self.owners.extend(self.routines.keys().map(|&at| (at, at)));
        for (&entry, routine) in &self.routines {
            let here = |address| Place::new(entry.member(), address);
            for &piece in &routine.pieces {
                self.owners.entry(here(piece)).or_insert(entry);
            }
            for (number, call) in routine.calls.iter().enumerate() {
                let at = here(call.branch.at);
                self.sites.entry(at).or_insert((entry, number));
                if let Callee::Own(callee) = call.callee {
                    self.callers.entry(callee).or_default().push(at);
                }
            }
        }
    }

    fn find_address_taken(&mut self) {
        let mut taken: BTreeSet<Place> = BTreeSet::new();
        for (file, index) in self.files.iter().zip(self.first..) {
            let image = &file.image;
            let exports = image.dynamic_symbols().iter().filter(|s| s.defined);
            let stored = image.relocations().iter().map(|r| r.addend as u64);
            let tags = [abi::DT_INIT, abi::DT_FINI].map(|tag| image.dynamic(tag));
            let data = (image.segments().iter())
                .filter(|s| s.is_load() && !image.is_position_independent())
                .filter_map(|segment| image.read_to_end(segment.vaddr))
                .flat_map(|bytes| {
                    bytes
                        .as_chunks::<8>()
                        .0
                        .iter()
                        .copied()
                        .map(u64::from_le_bytes)
                });
            let all = exports
                .map(|s| s.value.0)
                .chain(stored)
                .chain(tags.into_iter().flatten());
            taken.extend(all.chain(data).map(|at| Place::new(index, Vaddr(at))));
        }
        for (entry, routine) in &self.routines {
            for source in routine.notes.sources.values() {
                if let Source::Address(at) = *source {
                    taken.insert(Place::new(entry.member(), Vaddr(at)));
                }
            }
        }
        self.address_taken = (self.routines.keys().copied())
            .filter(|entry| taken.contains(entry) || self.callers(*entry).is_empty())
            .collect();
    }

    fn find_impure(&mut self) {
        let leaves = |call: &Call| !matches!(call.callee, Callee::Own(_)) && !self.is_pure(call);
        let mut waiting: Vec<Place> = (self.routines.iter())
            .filter(|(_, own)| own.notes.makes_system_call || own.calls.iter().any(leaves))
            .map(|(&entry, _)| entry)
            .collect();
        let mut impure = HashSet::new();
        while let Some(entry) = waiting.pop() {
            // What ends the process does no harm to its callers' other paths.
            let function = self.file(entry).cfg.function_at(entry.address());
            if impure.insert(entry) && function.is_some_and(|function| function.returns) {
                waiting.extend(self.callers(entry).iter().filter_map(|&at| self.owner(at)));
            }
        }
        self.impure = impure;
    }

    pub fn is_own(&self, at: Place) -> bool {
        (self.first..self.first + self.files.len()).contains(&at.member())
    }

    pub fn file(&self, at: Place) -> &OwnFile {
        &self.files[at.member() - self.first]
    }

    pub fn routine(&self, entry: Place) -> Option<&Routine> {
        self.routines.get(&entry)
    }

    /// A routine in which each load from outside the frame makes a value of its own.
    fn with_named_loads(&self, entry: Place) -> Option<Routine> {
        let file = self.is_own(entry).then(|| self.file(entry))?;
        let function = file.cfg.function_at(entry.address())?;
        let machine = Machine::new(&file.image).naming_loads();
        Some(Routine::of(file, entry.member(), function, machine))
    }

    /// What the input's entry point hands to the C library as its first argument.
    pub fn main(&self) -> Option<Place> {
        let OwnFile { image, cfg, .. } = self.files.first()?;
        let start = cfg.block_containing(image.entry())?.instructions(image);
        let gives = start.filter(|one| one.op0_register().full_register() == Register::RDI);
        let last = gives.last()?;
        let address = last
            .try_immediate(1)
            .unwrap_or(last.ip_rel_memory_address());
        Some(Place::new(self.first, Vaddr(address)))
    }

    /// The entry of the routine that holds an instruction.
    pub fn owner(&self, at: Place) -> Option<Place> {
        let cfg = &self.is_own(at).then(|| self.file(at))?.cfg;
        let piece = cfg.function_containing(at.address())?.entry;
        self.owners.get(&Place::new(at.member(), piece)).copied()
    }

    pub fn calls(&self, entry: Place) -> &[Call] {
        self.routine(entry).map_or(&[], |routine| &routine.calls)
    }

    /// Each call of a routine, with its place.
    pub fn sites(&self, entry: Place) -> impl Iterator<Item = (Place, &Call)> {
        let calls = self.calls(entry).iter();
        calls.map(move |call| (Place::new(entry.member(), call.branch.at), call))
    }

    pub fn call_at(&self, at: Place) -> Option<&Call> {
        let &(entry, number) = self.sites.get(&at)?;
        self.calls(entry).get(number)
    }

    /// The place of the call that returns to an address.
    pub fn call_before(&self, returns_to: Place) -> Option<Place> {
        let cfg = &self.is_own(returns_to).then(|| self.file(returns_to))?.cfg;
        let block = cfg.block_containing(returns_to.call().address())?;
        let at = Place::new(returns_to.member(), block.last());
        self.sites.contains_key(&at).then_some(at)
    }

    /// The direct calls and jumps to a function.
    pub fn callers(&self, entry: Place) -> &[Place] {
        self.callers.get(&entry).map_or(&[], Vec::as_slice)
    }

    /// What a call does, if it goes to the C library, be that a file or linked in.
    pub fn work(&self, call: &Call) -> Option<Work> {
        match call.callee {
            Callee::Own(entry) => self.file(entry).works.get(&entry.address()).copied(),
            _ => call.callee.work(),
        }
    }

    /// Where addresses are fixed and code has no unwind entries, the last three letters of a string
    /// can pass for a pointer to a function, in the middle of a real instruction.
    pub fn may_be_no_function(&self, entry: Place) -> bool {
        let (file, bytes) = (self.file(entry), entry.address().0.to_le_bytes());
        let function = file.cfg.function_at(entry.address());
        !file.image.is_position_independent()
            && function.is_some_and(|f| f.evidence == harden_cfg::Evidence::Pointer)
            && bytes[..3].iter().all(|byte| (b' '..=b'~').contains(byte))
    }

    /// Whether a call only works on memory.
    pub fn is_pure(&self, call: &Call) -> bool {
        match &call.callee {
            Callee::Own(entry) => self.is_pure_function(*entry),
            Callee::Library(_) => true,
            other => other.work() == Some(Work::Pure),
        }
    }

    pub fn is_pure_function(&self, entry: Place) -> bool {
        !self.impure.contains(&entry)
    }

    /// Whether a function uses an address that may have been parsed or calculated.
    pub fn calculates_addresses(&self, entry: Place) -> bool {
        let mut accesses = self
            .routine(entry)
            .into_iter()
            .flat_map(|own| &own.notes.accesses);
        accesses.any(|(_, pointer)| pointer.is_number())
    }

    pub fn blocks(&self, entry: Place) -> impl Iterator<Item = &Block> {
        let cfg = &self.file(entry).cfg;
        let pieces = self.routine(entry).into_iter().flat_map(|own| &own.pieces);
        let functions = pieces.filter_map(|&piece| cfg.function_at(piece));
        functions.flat_map(|function| &function.blocks)
    }

    pub fn touches_memory(&self, at: Place) -> bool {
        let file = self.file(at);
        let block = file.cfg.block_containing(at.address());
        block.is_some_and(|block| {
            block
                .memory_instructions(&file.image)
                .any(|own| own == at.address())
        })
    }

    fn instructions(&self, entry: Place) -> impl Iterator<Item = Instruction> {
        let image = &self.file(entry).image;
        self.blocks(entry)
            .flat_map(|block| block.instructions(image))
    }

    /// Whether a call can be made again with nothing but work on memory in between.
    pub fn is_in_pure_loop(&self, at: Place) -> bool {
        let cfg = &self.file(at).cfg;
        let mut seen = HashSet::new();
        let mut waiting: Vec<&Block> = cfg.block_containing(at.address()).into_iter().collect();
        while let Some(block) = waiting.pop() {
            let ahead = cfg.successors(block).filter(|&to| !cfg.is_callable(to));
            for next in ahead.filter_map(|to| cfg.block_containing(to)) {
                let end = Place::new(at.member(), next.last());
                if end == at {
                    return true;
                }
                if self.call_at(end).is_none_or(|call| self.is_pure(call)) && seen.insert(end) {
                    waiting.push(next);
                }
            }
        }
        false
    }
}
