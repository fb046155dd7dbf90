//! Recovers functions, control flow and liveness from stripped x86-64 code.
//!
//! [`Cfg::recover`] gathers what the file says about itself (`layout`, `unwind`, `plt`), decodes
//! outward from there (`explore`), and cuts the result into functions and blocks (`assemble`).
//! Questions that need dataflow (`stack`, `liveness`) decode again, one function at a time.

mod assemble;
mod bitmap;
mod code;
mod explore;
mod flow;
mod go;
mod jump_table;
mod layout;
mod liveness;
mod loops;
mod model;
mod plausible;
mod plt;
mod portable;
mod stack;
mod unwind;

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;

use harden_elf::{Image, Vaddr};

pub use flow::{CallFacts, Callee, Flow, Heights, Registers};
pub use liveness::{Live, Liveness};
pub use model::*;
pub use unwind::Unwind;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: cannot recover its code: {cause}", path.display())]
    Malformed { path: PathBuf, cause: String },
}

/// The code of one image.
#[derive(Debug, Clone)]
pub struct Cfg {
    functions: Vec<Function>,
    branches: Vec<Branch>,
    plt_entries: Vec<PltEntry>,
    address_loads: Vec<AddressLoad>,
    jump_tables: Vec<JumpTable>,
    instruction_starts: bitmap::Bitmap,
    instruction_bytes: bitmap::Bitmap,
    text: Vec<Range<u64>>,
    go_code: Range<u64>,
    /// Sorted.
    portable_code: Vec<Range<Vaddr>>,
    data_in_code: Vec<Range<Vaddr>>,
    slots: HashMap<u64, layout::Slot>,
    unwind: Unwind,
    /// (callee, caller), sorted.
    reverse_calls: OnceLock<Vec<(Vaddr, Vaddr)>>,
}

impl Cfg {
    pub fn recover(image: &Image) -> Result<Cfg, Error> {
        Self::recover_with(image, &[])
    }

    /// Also starts from `entries`, for a file whose symbols and pointers now lead to stubs.
    pub fn recover_with(image: &Image, entries: &[Vaddr]) -> Result<Cfg, Error> {
        let malformed = |cause| Error::Malformed {
            path: image.path().to_path_buf(),
            cause,
        };
        let unwind = Unwind::read(image).map_err(malformed)?;
        let mut layout = layout::Layout::read(image, &unwind).map_err(malformed)?;
        layout.named.extend(entries.iter().map(|entry| entry.0));
        let found = explore::explore(image, &layout, &unwind);
        let mut cfg = assemble::assemble(layout, found, unwind);
        cfg.mark_non_returning();
        cfg.portable_code = portable::find(image, &cfg);
        Ok(cfg)
    }

    /// Sorted by entry and disjoint. PLT entries are not functions.
    pub fn functions(&self) -> &[Function] {
        &self.functions
    }

    pub fn function_at(&self, entry: Vaddr) -> Option<&Function> {
        self.function_containing(entry).filter(|f| f.entry == entry)
    }

    pub fn function_containing(&self, address: Vaddr) -> Option<&Function> {
        self.function_index(address)
            .map(|index| &self.functions[index])
    }

    fn function_index(&self, address: Vaddr) -> Option<usize> {
        let index = self
            .functions
            .partition_point(|f| f.entry <= address)
            .checked_sub(1)?;
        (address < self.functions[index].end).then_some(index)
    }

    pub fn block_containing(&self, address: Vaddr) -> Option<&Block> {
        self.function_containing(address)?.block_containing(address)
    }

    /// Whether a recovered instruction, in a function or the PLT, starts here.
    pub fn is_instruction(&self, address: Vaddr) -> bool {
        self.instruction_starts.get(address.0)
    }

    /// Every call, and every jump that leaves its function, sorted by address.
    ///
    /// A jump through a jump table is not listed, and an unresolved one is.
    pub fn branches(&self) -> &[Branch] {
        &self.branches
    }

    /// Sorted by entry.
    pub fn plt_entries(&self) -> &[PltEntry] {
        &self.plt_entries
    }

    pub fn plt_entry_at(&self, entry: Vaddr) -> Option<&PltEntry> {
        let index = self
            .plt_entries
            .binary_search_by_key(&entry, |e| e.entry)
            .ok()?;
        Some(&self.plt_entries[index])
    }

    /// Every `lea reg, [rip + x]`, sorted by address.
    pub fn address_loads(&self) -> &[AddressLoad] {
        &self.address_loads
    }

    /// Sorted by the address of the jump.
    pub fn jump_tables(&self) -> &[JumpTable] {
        &self.jump_tables
    }

    pub fn jump_table_for(&self, jump_at: Vaddr) -> Option<&JumpTable> {
        let index = self
            .jump_tables
            .binary_search_by_key(&jump_at, |t| t.jump_at)
            .ok()?;
        Some(&self.jump_tables[index])
    }

    /// The stretches of executable sections that are neither code nor padding, sorted.
    pub fn data_in_code(&self) -> &[Range<Vaddr>] {
        &self.data_in_code
    }

    /// The first of those that ends after `address`.
    pub fn data_in_code_after(&self, address: Vaddr) -> Option<&Range<Vaddr>> {
        let data = &self.data_in_code;
        data.get(data.partition_point(|range| range.end <= address))
    }

    /// Whether this byte is alignment filler in an executable section, which no known path runs.
    pub fn is_padding(&self, address: Vaddr) -> bool {
        let next_data = self.data_in_code_after(address);
        !self.instruction_bytes.get(address.0)
            && self.text.iter().any(|part| part.contains(&address.0))
            && !next_data.is_some_and(|range| range.contains(&address))
    }

    /// Whether Go's runtime describes this address in its own tables.
    pub fn is_go_code(&self, address: Vaddr) -> bool {
        self.go_code.contains(&address.0)
    }

    /// Whether this lies in a block of generated code that the program may run from a copy.
    pub fn is_portable_code(&self, address: Vaddr) -> bool {
        let blocks = &self.portable_code;
        let next = blocks.get(blocks.partition_point(|block| block.end <= address));
        next.is_some_and(|block| block.contains(&address))
    }

    pub fn unwind(&self) -> &Unwind {
        &self.unwind
    }

    /// Whether a function starts here that expects its return address at `[rsp]`.
    pub fn is_callable(&self, address: Vaddr) -> bool {
        self.function_at(address).is_some_and(|f| f.callable)
    }

    /// How to find the caller's frame while the call that returns here is in progress.
    pub fn frame_rule(&self, return_address: Vaddr) -> Option<FrameRule> {
        self.unwind.rule_at(return_address.0.checked_sub(1)?)
    }

    /// Where a branch arrives in this image, looking through the PLT and the GOT at the image's
    /// own definition. `None` for imports and unknown targets.
    pub fn resolve(&self, target: Target) -> Option<Vaddr> {
        match (self.slot_of(target), target) {
            (Some(slot), _) => self.slots.get(&slot.0)?.definition.map(Vaddr),
            (None, Target::Direct(address)) => Some(address),
            (None, _) => None,
        }
    }

    /// The GOT slot that a branch goes through, itself or by way of the PLT.
    pub fn slot_of(&self, target: Target) -> Option<Vaddr> {
        match target {
            Target::Direct(address) => self.plt_entry_at(address).map(|entry| entry.slot),
            Target::Slot(slot) => Some(slot),
            Target::Unknown => None,
        }
    }

    /// The part of [`Cfg::branches`] that lies in `function`.
    pub fn branches_in(&self, function: &Function) -> &[Branch] {
        let first = self.branches.partition_point(|b| b.at < function.entry);
        let end = self.branches.partition_point(|b| b.at < function.end);
        &self.branches[first..end]
    }

    /// Entries of the functions in this image that `entry` calls, jumps to or runs into, sorted.
    pub fn callees(&self, entry: Vaddr) -> Vec<Vaddr> {
        let Some(function) = self.function_at(entry) else {
            return Vec::new();
        };
        let branched = self
            .branches_in(function)
            .iter()
            .filter_map(|b| self.resolve(b.target));
        let reached = function
            .blocks
            .iter()
            .flat_map(|block| self.successors(block));
        let mut callees: Vec<Vaddr> = branched
            .chain(reached.filter(|&next| !function.contains(next)))
            .filter_map(|address| Some(self.function_containing(address)?.entry))
            .collect();
        callees.sort_unstable();
        callees.dedup();
        callees
    }

    /// The inverse of [`Cfg::callees`], sorted.
    pub fn callers(&self, entry: Vaddr) -> Vec<Vaddr> {
        let edges = self.reverse_calls.get_or_init(|| {
            let from = |caller| self.callees(caller).into_iter().map(move |to| (to, caller));
            let mut edges: Vec<_> = self.functions.iter().flat_map(|f| from(f.entry)).collect();
            edges.sort_unstable();
            edges
        });
        let first = edges.partition_point(|edge| edge.0 < entry);
        edges[first..]
            .iter()
            .take_while(|edge| edge.0 == entry)
            .map(|edge| edge.1)
            .collect()
    }

    /// The known places where execution continues after `block`, in any function.
    pub fn successors(&self, block: &Block) -> impl Iterator<Item = Vaddr> {
        let (jump, falls) = match block.exit {
            Exit::FallThrough | Exit::Call { returns: true } => (None, true),
            Exit::Jump(target) => (Some(target), false),
            Exit::Conditional(target) => (Some(target), true),
            _ => (None, false),
        };
        let table = match block.exit {
            Exit::Table => self
                .jump_table_for(block.last())
                .map_or(&[][..], |t| &t.targets),
            _ => &[],
        };
        jump.into_iter()
            .chain(falls.then_some(block.end))
            .chain(table.iter().copied())
    }

    /// The entry of [`Cfg::branches`] for the instruction at `at`.
    pub fn branch_at(&self, at: Vaddr) -> Option<&Branch> {
        let index = self.branches.binary_search_by_key(&at, |b| b.at).ok()?;
        Some(&self.branches[index])
    }

    pub fn summary(&self) -> Summary {
        let blocks = || self.functions.iter().flat_map(|f| &f.blocks);
        Summary {
            functions: self.functions.len(),
            code_bytes: blocks().map(|b| b.end.0 - b.start.0).sum(),
            data_bytes_in_code: self.data_in_code.iter().map(|r| r.end.0 - r.start.0).sum(),
            jump_tables: self.jump_tables.len(),
            unresolved_indirect_jumps: blocks().filter(|b| b.exit == Exit::Indirect).count(),
        }
    }
}
