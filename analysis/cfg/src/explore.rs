//! Finds every instruction, by recursive descent from the surest evidence to the weakest.

use std::collections::{BTreeMap, HashSet};
use std::mem::take;
use std::ops::Range;

use harden_elf::unwinding::Handlers;
use harden_elf::{Image, Vaddr};
use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use crate::bitmap::Bitmap;
use crate::code::{exit_of, target_of};
use crate::layout::Layout;
use crate::{AddressLoad, Evidence, Exit, JumpTable, Target, Unwind};

pub(crate) struct Found {
    pub starts: Bitmap,
    /// Every byte of every instruction.
    pub covered: Bitmap,
    /// Where blocks must start.
    pub leaders: Bitmap,
    /// Leaders that are reached other than by a direct branch.
    pub indirect: Bitmap,
    /// Addresses held by data or computed by code.
    pub taken: Bitmap,
    /// Addresses that are known to be read as data.
    pub accessed: Bitmap,
    pub entries: BTreeMap<u64, Evidence>,
    pub address_loads: Vec<AddressLoad>,
    pub jump_tables: Vec<JumpTable>,
}

pub(crate) struct Explorer<'a> {
    pub image: &'a Image,
    pub layout: &'a Layout<'a>,
    pub found: Found,
    pending: Vec<u64>,
    /// Return addresses outside described functions, where the callee may not come back.
    continuations: Vec<u64>,
    indirect_jumps: Vec<u64>,
    /// Starts of described functions that have an unresolved indirect jump.
    dispatchers: HashSet<u64>,
    /// Every address that an operand names.
    references: Vec<u64>,
    /// Taken addresses in the text that are not judged yet, with the instruction that takes them.
    candidates: Vec<(u64, Option<u64>)>,
}

pub(crate) fn explore(image: &Image, layout: &Layout, unwind: &Unwind) -> Found {
    let bitmap = || Bitmap::new(layout.text.span());
    let found = Found {
        starts: bitmap(),
        covered: bitmap(),
        leaders: bitmap(),
        indirect: bitmap(),
        taken: bitmap(),
        accessed: bitmap(),
        entries: layout
            .described
            .iter()
            .map(|range| (range.start, Evidence::Unwind))
            .collect(),
        address_loads: Vec::new(),
        jump_tables: Vec::new(),
    };
    let mut explorer = Explorer {
        image,
        layout,
        found,
        pending: Vec::new(),
        continuations: Vec::new(),
        indirect_jumps: Vec::new(),
        dispatchers: HashSet::new(),
        references: Vec::new(),
        candidates: Vec::new(),
    };
    explorer.seed(unwind);
    explorer.descend();
    // Cases are swept before tables are read, so that a table's end is told by where instructions
    // start and by the tables that those cases name.
    explorer.sweep_described();
    while explorer.follow_tables() || explorer.sweep_described() || explorer.follow_pointers() {}
    explorer.finish()
}

impl Explorer<'_> {
    fn seed(&mut self, unwind: &Unwind) {
        let layout = self.layout;
        for instruction in layout
            .plt
            .iter()
            .flat_map(|plt| layout.text.decode_range(plt.clone()))
        {
            self.mark(&instruction);
        }
        for object in &layout.objects {
            self.found.accessed.set(object.start);
        }
        for &pointer in &layout.pointers {
            self.take_address(pointer, None);
        }
        for entry in &unwind.entries {
            let read = |table| Handlers::read(self.image, Vaddr(table), Vaddr(entry.start));
            if let Some(handlers) = entry.lsda.and_then(read) {
                handlers.pads().for_each(|pad| self.enter_indirectly(pad.0));
            }
        }
        layout
            .named
            .iter()
            .for_each(|&entry| self.add_entry(entry, Evidence::Symbol));
        layout
            .described
            .iter()
            .rev()
            .for_each(|range| self.enter(range.start));
    }

    fn add_entry(&mut self, entry: u64, evidence: Evidence) {
        if self.layout.may_hold_code(entry) {
            let known = self.found.entries.entry(entry).or_insert(evidence);
            *known = evidence.max(*known);
            self.enter(entry);
        }
    }

    fn enter(&mut self, address: u64) {
        self.found.leaders.set(address);
        if !self.found.starts.get(address) {
            self.pending.push(address);
        }
    }

    fn enter_indirectly(&mut self, address: u64) {
        self.found.indirect.set(address);
        self.enter(address);
    }

    fn take_address(&mut self, address: u64, by: Option<u64>) {
        if self.layout.text.contains(address) {
            self.found.taken.set(address);
            self.candidates.push((address, by));
        }
    }

    fn mark(&mut self, instruction: &Instruction) {
        self.found.starts.set(instruction.ip());
        (instruction.ip()..instruction.next_ip()).for_each(|byte| self.found.covered.set(byte));
    }

    fn descend(&mut self) {
        loop {
            if let Some(start) = self.pending.pop() {
                self.follow_line(start);
            } else if let Some(next) = self.continuations.pop() {
                if self.continues_as_code(next) {
                    self.enter(next);
                }
            } else {
                return;
            }
        }
    }

    /// Decodes from `start` until control cannot pass to the next instruction.
    fn follow_line(&mut self, start: u64) {
        if self.found.starts.get(start) {
            return;
        }
        let home = self.layout.described_range(start);
        for instruction in self.layout.text.decode(start) {
            let (at, next) = (instruction.ip(), instruction.next_ip());
            if self.found.starts.get(at) {
                return self.found.leaders.set(at);
            }
            if instruction.is_invalid() {
                return;
            }
            self.mark(&instruction);
            self.note_operands(&instruction);
            let at_end = home.as_ref().is_some_and(|home| next >= home.end);
            match exit_of(&instruction) {
                Exit::FallThrough => {}
                Exit::Conditional(target) => self.enter(target.0),
                Exit::Jump(target) => return self.enter(target.0),
                Exit::Indirect => return self.indirect_jumps.push(at),
                Exit::Call { .. } => {
                    let target = target_of(&instruction);
                    match target {
                        // `call 1f; 1: pop` reads the program counter and enters no function.
                        Target::Direct(callee) if callee.0 == next && !at_end => {}
                        Target::Direct(callee) => self.add_entry(callee.0, Evidence::Call),
                        _ => {}
                    }
                    if at_end || self.layout.is_named_non_returning(target) {
                        return;
                    }
                    if home.is_none() {
                        return self.continuations.push(next);
                    }
                }
                _ => return,
            }
            // Hand-written code may run on past the end of its unwind entry.
            if at_end {
                return self.continuations.push(next);
            }
        }
    }

    fn note_operands(&mut self, instruction: &Instruction) {
        let (at, target) = (instruction.ip(), instruction.memory_displacement64());
        let is_lea = instruction.mnemonic() == Mnemonic::Lea;
        if instruction.memory_base() == Register::RIP {
            self.references.push(target);
            if is_lea {
                let len = instruction.len() as u8;
                self.found.address_loads.push(AddressLoad {
                    at: Vaddr(at),
                    len,
                    target: Vaddr(target),
                });
                self.take_address(target, Some(at));
            } else {
                self.found.accessed.set(target);
            }
        } else if !self.image.is_position_independent() {
            if instruction.memory_base() == Register::None && instruction.memory_index_scale() == 8
            {
                self.references.push(target);
            }
            let last = instruction.op_count().saturating_sub(1);
            let wide = matches!(
                instruction.op_kind(last),
                OpKind::Immediate32 | OpKind::Immediate32to64 | OpKind::Immediate64
            );
            if wide && matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Push) {
                let loads_register = instruction.op0_register() != Register::None;
                self.take_address(instruction.immediate(last), loads_register.then_some(at));
            }
        }
    }

    /// Takes the unreached parts of described functions for code, unless they look like data.
    fn sweep_described(&mut self) -> bool {
        let mut progressed = false;
        for home in &self.layout.described {
            let mut from = home.start;
            while let Some(gap) = self.found.covered.next_clear(from..home.end) {
                let end = self
                    .found
                    .covered
                    .next_set(gap..home.end)
                    .unwrap_or(home.end);
                let start = self.layout.text.skip_padding(gap..end);
                from = end;
                if start < end && self.is_unreached_code(start..end, home) {
                    self.enter_indirectly(start);
                    self.descend();
                    (from, progressed) = (start + 1, true);
                }
            }
        }
        progressed
    }

    fn is_unreached_code(&self, gap: Range<u64>, home: &Range<u64>) -> bool {
        // A taken address is a label only if the function has a jump that could go there.
        let may_be_label = self.dispatchers.contains(&home.start);
        let data = self.found.accessed.next_set(gap.clone()).unwrap_or(gap.end);
        let taken = self
            .found
            .taken
            .next_set(gap.clone())
            .filter(|_| !may_be_label);
        let end = data.min(taken.unwrap_or(gap.end));
        gap.start < end && self.decodes_cleanly(gap.start..end)
    }

    fn follow_tables(&mut self) -> bool {
        let jumps = take(&mut self.indirect_jumps);
        self.references.sort_unstable();
        self.references.dedup();
        for &jump in &jumps {
            self.dispatchers
                .extend(self.layout.described_range(jump).map(|home| home.start));
            if let Some(table) = self.resolve_table(jump, &self.references) {
                self.found.accessed.set(table.table.0);
                for target in &table.targets {
                    if self.found.starts.get(target.0) || self.is_inside_with(jump, target.0) {
                        self.enter_indirectly(target.0);
                    }
                }
                self.found.jump_tables.push(table);
            }
        }
        self.descend();
        !jumps.is_empty()
    }

    fn is_inside_with(&self, jump: u64, target: u64) -> bool {
        self.layout
            .described_range(jump)
            .is_none_or(|home| home.contains(&target))
    }

    fn follow_pointers(&mut self) -> bool {
        let mut candidates = take(&mut self.candidates);
        candidates.retain(|&(address, _)| !self.found.covered.get(address));
        candidates.sort_unstable();
        let mut progressed = false;
        for uses in candidates.chunk_by(|a, b| a.0 == b.0) {
            let address = uses[0].0;
            if uses
                .iter()
                .filter_map(|taken| taken.1)
                .any(|at| self.is_dereferenced(at))
            {
                self.found.accessed.set(address);
            } else if !self.found.covered.get(address)
                && self.layout.described_range(address).is_none()
                && self.looks_like_function(address)
            {
                match uses
                    .iter()
                    .all(|&(_, by)| by.is_some_and(|by| self.is_jumped_to(address, by)))
                {
                    true => self.enter_indirectly(address),
                    false => self.add_entry(address, Evidence::Pointer),
                }
                self.descend();
                progressed = true;
            }
        }
        progressed
    }

    fn finish(mut self) -> Found {
        let found = &mut self.found;
        let mut rest = self.layout.text.span();
        while let Some(address) = found.taken.next_set(rest.clone()) {
            found.leaders.set(address);
            found.indirect.set(address);
            rest.start = address + 1;
        }
        found.entries.retain(|&entry, _| found.starts.get(entry));
        found.address_loads.sort_unstable_by_key(|load| load.at);
        found
            .jump_tables
            .sort_unstable_by_key(|table| table.jump_at);
        self.found
    }
}
