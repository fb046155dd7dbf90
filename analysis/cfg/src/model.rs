//! What recovery reports.

use harden_elf::Vaddr;

/// A contiguous piece of code. A compiler's `.cold` part is a piece of its own, never callable.
#[derive(Debug, Clone)]
pub struct Function {
    pub entry: Vaddr,
    pub end: Vaddr,
    /// Sorted by start. Padding and data between blocks belong to none.
    pub blocks: Vec<Block>,
    pub evidence: Evidence,
    /// Entered with the return address at `[rsp]`.
    pub callable: bool,
    /// False when no path from the entry leads back to the caller.
    pub returns: bool,
}

impl Function {
    pub fn contains(&self, address: Vaddr) -> bool {
        self.entry <= address && address < self.end
    }

    pub fn block_containing(&self, address: Vaddr) -> Option<&Block> {
        self.block_index(address).map(|index| &self.blocks[index])
    }

    pub(crate) fn block_index(&self, address: Vaddr) -> Option<usize> {
        let index = self
            .blocks
            .partition_point(|b| b.start <= address)
            .checked_sub(1)?;
        (address < self.blocks[index].end).then_some(index)
    }
}

/// Why a function is believed to start where it does, weakest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Evidence {
    /// Its address is taken, and the bytes there decode as a well-formed function.
    Pointer,
    /// Other code jumps to it.
    Jump,
    /// An unwind entry, or a row of Go's function table, starts here.
    Unwind,
    /// Other code calls it.
    Call,
    /// A function symbol names it, or the loader runs it.
    Symbol,
}

/// Instructions that run in sequence. A call ends its block.
#[derive(Debug, Clone, Copy)]
pub struct Block {
    pub start: Vaddr,
    pub end: Vaddr,
    pub exit: Exit,
    /// Reached through a table, a pointer or the unwinder, or by no edge that was found.
    pub entered_indirectly: bool,
    pub(crate) last_len: u8,
}

impl Block {
    /// The address of the last instruction.
    pub fn last(&self) -> Vaddr {
        Vaddr(self.end.0 - u64::from(self.last_len))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    FallThrough,
    Jump(Vaddr),
    Conditional(Vaddr),
    Call {
        returns: bool,
    },
    /// `jmp [rip + x]`.
    Slot(Vaddr),
    /// An indirect jump with a [`JumpTable`].
    Table,
    /// Any other indirect jump: a tail call through a pointer, or a computed goto.
    Indirect,
    Return,
    /// `ud2`, `hlt` or `int3`.
    Trap,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Branch {
    pub at: Vaddr,
    pub len: u8,
    pub kind: BranchKind,
    pub target: Target,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BranchKind {
    Call,
    Jump,
    Conditional,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Direct(Vaddr),
    /// Through the pointer stored at this address.
    Slot(Vaddr),
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PltEntry {
    pub entry: Vaddr,
    pub jump_at: Vaddr,
    pub jump_len: u8,
    pub slot: Vaddr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AddressLoad {
    pub at: Vaddr,
    pub len: u8,
    pub target: Vaddr,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JumpTable {
    pub jump_at: Vaddr,
    pub table: Vaddr,
    /// 4 for offsets from the table's start, 8 for addresses.
    pub entry_size: u8,
    /// In table order.
    pub targets: Vec<Vaddr>,
    /// How many entries the comparison before the jump allows.
    pub bound: Option<u64>,
}

/// The canonical frame address (CFA) is `base + cfa_offset`; the return address is at `CFA - 8`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FrameRule {
    pub base: FrameBase,
    pub cfa_offset: i64,
    /// Where the caller's rbp is saved, relative to the CFA. `None` when rbp is unchanged.
    pub saved_rbp: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum FrameBase {
    Rsp,
    Rbp,
}

/// How much of the caller's stack, above the return address, a function may read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum StackArguments {
    Bytes(u32),
    Unbounded,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Summary {
    pub functions: usize,
    pub code_bytes: u64,
    pub data_bytes_in_code: u64,
    pub jump_tables: usize,
    pub unresolved_indirect_jumps: usize,
}
