//! What each function of a file does that survives stripping and a change of compiler.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;

use harden_cfg::{BranchKind, Cfg, Function, Target};
use harden_elf::{Image, Vaddr};
use iced_x86::{Instruction, Mnemonic, OpKind, Register};

/// Where glibc keeps the guard that it mixes into stored pointers, from the thread pointer.
const POINTER_GUARD: u64 = 0x30;

/// Stands for the number of a system call that the function's caller chooses.
pub const FIRST_ARGUMENT: libc::c_long = libc::c_long::MAX;

#[derive(Default)]
pub struct Traits {
    pub entry: Vaddr,
    pub instructions: usize,
    pub constants: BTreeSet<u64>,
    /// Addresses that it forms, of strings, objects and functions.
    pub addresses: BTreeSet<Vaddr>,
    pub system_calls: BTreeSet<u64>,
    /// The displacements at which it reads or writes through its first argument's register.
    pub argument_fields: BTreeSet<i64>,
    /// Those of its callees that return, which leaves out the reporting of failed checks.
    pub callees: Vec<Vaddr>,
    /// The last thread-local variable that it writes, from the thread pointer.
    pub thread_store: Option<i32>,
    pub calls_pointer: bool,
    pub reads_global_word: bool,
    pub mangles_pointers: bool,
    /// It loads the stack pointer from a register that is not the frame pointer.
    pub switches_stack: bool,
    /// It saves rax and rdx as if its caller counted on them, as `__builtin_eh_return` needs.
    pub saves_results: bool,
}

fn immediate(instruction: &Instruction) -> Option<u64> {
    (0..instruction.op_count()).find_map(|operand| instruction.try_immediate(operand).ok())
}

impl Traits {
    fn of(image: &Image, cfg: &Cfg, function: &Function) -> Self {
        let mut traits = Traits {
            entry: function.entry,
            callees: cfg.callees(function.entry),
            calls_pointer: (cfg.branches_in(function).iter())
                .any(|branch| branch.kind == BranchKind::Call && branch.target == Target::Unknown),
            ..Traits::default()
        };
        let returns = |callee: &Vaddr| cfg.function_at(*callee).is_some_and(|f| f.returns);
        traits.callees.retain(returns);
        // In address order, which is exact enough for a number that is loaded just before its use.
        let mut known = BTreeMap::from([(Register::RDI, FIRST_ARGUMENT as u64)]);
        let mut pushed = BTreeSet::new();
        for instruction in function.blocks.iter().flat_map(|b| b.instructions(image)) {
            traits.note(image, &instruction);
            let written = instruction.op0_register().full_register();
            match instruction.mnemonic() {
                Mnemonic::Syscall => traits.system_calls.extend(known.remove(&Register::RAX)),
                Mnemonic::Push => drop(pushed.insert(written)),
                Mnemonic::Mov if written != Register::None => {
                    let copied = known.get(&instruction.op1_register().full_register());
                    match immediate(&instruction).or(copied.copied()) {
                        Some(value) => known.insert(written, value),
                        None => known.remove(&written),
                    };
                }
                Mnemonic::Mov if instruction.segment_prefix() == Register::FS => {
                    let base = match instruction.memory_base() {
                        Register::None => Some(0),
                        register => known.get(&register).copied(),
                    };
                    let offset =
                        base.map(|at: u64| at.wrapping_add(instruction.memory_displacement64()));
                    traits.thread_store = offset.map(|at| at as i32).or(traits.thread_store);
                }
                Mnemonic::Xor if instruction.op0_register() == instruction.op1_register() => {
                    known.insert(written, 0);
                }
                Mnemonic::Cmp | Mnemonic::Test => {}
                _ => drop(known.remove(&written)),
            }
        }
        traits.saves_results = pushed.contains(&Register::RAX) && pushed.contains(&Register::RDX);
        traits
    }

    fn note(&mut self, image: &Image, instruction: &Instruction) {
        self.instructions += 1;
        if let Some(value) = immediate(instruction) {
            self.constants.insert(value);
            if !image.is_position_independent() && image.offset_of(Vaddr(value)).is_some() {
                self.addresses.insert(Vaddr(value));
            }
        }
        let (mnemonic, displacement) =
            (instruction.mnemonic(), instruction.memory_displacement64());
        self.switches_stack |= mnemonic == Mnemonic::Mov
            && instruction.op0_register() == Register::RSP
            && !matches!(instruction.op1_register(), Register::RBP | Register::None);
        if !instruction.op_kinds().any(|kind| kind == OpKind::Memory) {
            return;
        }
        match instruction.memory_base() {
            Register::RIP if mnemonic == Mnemonic::Lea => {
                self.addresses.insert(Vaddr(displacement));
            }
            Register::RIP => self.reads_global_word |= instruction.memory_size().size() == 8,
            Register::RDI => drop(self.argument_fields.insert(displacement as i64)),
            _ => {
                self.mangles_pointers |= mnemonic == Mnemonic::Xor
                    && instruction.segment_prefix() == Register::FS
                    && displacement == POINTER_GUARD;
            }
        }
    }

    pub fn has(&self, constant: u64) -> bool {
        self.constants.contains(&constant)
    }

    pub fn calls(&self, callee: Option<Vaddr>) -> bool {
        callee.is_some_and(|callee| self.callees.contains(&callee))
    }

    pub fn only_makes(&self, system_call: libc::c_long) -> bool {
        self.system_calls.iter().eq([&(system_call as u64)])
    }
}

/// The traits of all functions of a file.
pub struct Survey<'a> {
    pub image: &'a Image,
    pub cfg: &'a Cfg,
    functions: BTreeMap<Vaddr, Traits>,
}

impl<'a> Survey<'a> {
    pub fn of(image: &'a Image, cfg: &'a Cfg) -> Self {
        let functions = cfg.functions().iter();
        let functions = functions.map(|f| (f.entry, Traits::of(image, cfg, f)));
        Survey {
            image,
            cfg,
            functions: functions.collect(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Traits> {
        self.functions.values()
    }

    pub fn at(&self, entry: Option<Vaddr>) -> Option<&Traits> {
        self.functions.get(&entry?)
    }

    pub fn callers(&self, callee: Option<Vaddr>) -> impl Iterator<Item = &Traits> {
        let callers = callee.map(|callee| self.cfg.callers(callee));
        (callers.into_iter().flatten()).filter_map(|caller| self.functions.get(&caller))
    }

    pub fn callees(&self, caller: Option<Vaddr>) -> impl Iterator<Item = &Traits> {
        let callees = caller.map(|caller| self.cfg.callees(caller));
        (callees.into_iter().flatten()).filter_map(|callee| self.functions.get(&callee))
    }

    pub fn says(&self, function: &Traits, text: &str) -> bool {
        let string = |&at| CStr::from_bytes_until_nul(self.image.read_to_end(at)?).ok();
        let mut strings = function.addresses.iter().filter_map(string);
        strings.any(|string| string.to_bytes() == text.as_bytes())
    }

    /// The one function that refers to a string. A part that was split off stands for its owner.
    pub fn saying(&self, text: &str) -> Option<Vaddr> {
        let owner = |part: &Traits| match self.cfg.function_at(part.entry) {
            Some(function) if function.callable && function.returns => Some(part.entry),
            _ => only(self.callers(Some(part.entry))),
        };
        let speakers = self.all().filter(|function| self.says(function, text));
        let owners: BTreeSet<_> = speakers.filter_map(owner).collect();
        owners.first().copied().filter(|_| owners.len() == 1)
    }

    pub fn most_called<'t>(&self, among: impl Iterator<Item = &'t Traits>) -> Option<Vaddr> {
        let entries = among.map(|function| function.entry);
        entries.max_by_key(|&entry| self.cfg.callers(entry).len())
    }
}

/// A guess between two candidates would hook the wrong code, so none is made.
pub fn only<'t>(mut candidates: impl Iterator<Item = &'t Traits>) -> Option<Vaddr> {
    let first = candidates.next()?;
    candidates.next().is_none().then_some(first.entry)
}
