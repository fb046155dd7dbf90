//! Resolves the indirect jumps that compilers emit for `switch` and computed `goto`.
//!
//! ```text
//! lea    base, [rip + table]          jmp [table + index*8]
//! movsxd to, [base + index*4]
//! add    to, base                     lea base, [rip + table]
//! jmp    to                           jmp [base + index*8]
//! ```

use std::ops::Range;

use harden_elf::Vaddr;
use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use crate::code::{exit_of, read_i32, read_u64};
use crate::explore::Explorer;
use crate::{Exit, JumpTable};

/// How far before the jump its table's address and bound are looked for, in bytes.
const REACH: u64 = 96;

impl Explorer<'_> {
    /// `references` holds every address that code names, sorted: a table mostly ends at the next.
    pub fn resolve_table(&self, jump_at: u64, references: &[u64]) -> Option<JumpTable> {
        let home = self.home_of(jump_at);
        let lead_in =
            self.instructions_in(jump_at.saturating_sub(REACH).max(home.start)..jump_at + 1);
        let (load_index, base, entry_size) = table_load(&lead_in)?;
        let (before, load) = (&lead_in[..load_index], &lead_in[load_index]);
        let bound = bound(before, load.memory_index());
        let read = |table| {
            let targets = self.targets(table, entry_size, bound, &home, references);
            let (jump_at, table) = (Vaddr(jump_at), Vaddr(table));
            (!targets.is_empty()).then_some(JumpTable {
                jump_at,
                table,
                entry_size,
                targets,
                bound,
            })
        };
        if base == Register::None {
            return read(load.memory_displacement64());
        }
        let loads_base = |i: &&Instruction| {
            i.mnemonic() == Mnemonic::Lea
                && i.is_ip_rel_memory_operand()
                && i.op0_register() == base
        };
        if let Some(lea) = last_write(before, base)
            .map(|index| &before[index])
            .filter(loads_base)
        {
            return read(lea.memory_displacement64());
        }
        // A loop's table address is hoisted. With two candidates, nothing says which is meant.
        let whole = self.instructions_in(home.clone());
        let mut tables: Vec<_> = whole
            .iter()
            .filter(loads_base)
            .map(|i| i.memory_displacement64())
            .collect();
        tables.sort_unstable();
        tables.dedup();
        let mut candidates: Vec<_> = tables.into_iter().filter_map(read).collect();
        if candidates.len() > 1 {
            candidates.retain(|table| Some(table.targets.len() as u64) == bound);
        }
        candidates.pop().filter(|_| candidates.is_empty())
    }

    /// Whether the load at `by` takes a label of its own function, for a jump there to go to. Only a
    /// register that a callee must keep tells that from a tail call.
    pub fn is_jumped_to(&self, address: u64, by: u64) -> bool {
        use Register::{R12, R13, R14, R15, RBP, RBX};
        let register = self.layout.text.decode(by).decode().op0_register();
        let jumps = |i: &Instruction| exit_of(i) == Exit::Indirect && i.op0_register() == register;
        let home = self.home_of(by);
        matches!(register, RBX | RBP | R12 | R13 | R14 | R15)
            && home.contains(&address)
            && self.instructions_in(home).iter().any(jumps)
    }

    /// The extent of the function around `address`, or the room between known entries.
    fn home_of(&self, address: u64) -> Range<u64> {
        self.layout.described_range(address).unwrap_or_else(|| {
            let entries = &self.found.entries;
            let start = entries
                .range(..=address)
                .next_back()
                .map_or(address, |entry| *entry.0);
            let end = address + self.layout.text.tail(address).len() as u64;
            start
                ..entries
                    .range(address + 1..)
                    .next()
                    .map_or(end, |entry| end.min(*entry.0))
        })
    }

    fn instructions_in(&self, range: Range<u64>) -> Vec<Instruction> {
        let mut instructions = Vec::new();
        let mut from = range.start;
        while let Some(start) = self.found.starts.next_set(from..range.end) {
            from = start + 1;
            let known = |i: &Instruction| i.ip() < range.end && self.found.starts.get(i.ip());
            for instruction in self.layout.text.decode(start).into_iter().take_while(known) {
                from = from.max(instruction.next_ip());
                instructions.push(instruction);
            }
        }
        instructions
    }

    fn targets(
        &self,
        table: u64,
        size: u8,
        bound: Option<u64>,
        home: &Range<u64>,
        references: &[u64],
    ) -> Vec<Vaddr> {
        let next = references.get(references.partition_point(|&address| address <= table));
        let room = next.map_or(u64::MAX, |next| (next - table) / u64::from(size));
        let entry = |index: u64| {
            let at = table.checked_add(index * u64::from(size))?;
            match size {
                4 => Some(table.wrapping_add(read_i32(self.image, at)? as u64)),
                _ if self.image.is_position_independent() => self.layout.relative.get(&at).copied(),
                _ => read_u64(self.image, at),
            }
        };
        let described = self.layout.described_range(home.start).is_some();
        let is_case = |&target: &u64| {
            // Clang sends impossible cases to the end of the function.
            if self.found.starts.get(target) || (described && target == home.end) {
                return true;
            }
            home.contains(&target) && self.continues_as_code(target)
        };
        // A bound that disagrees with the neighbours' addresses belongs to some other comparison.
        let count = if described && size == 4 {
            room
        } else {
            bound.unwrap_or(room).min(room)
        };
        let mut targets: Vec<u64> = (0..count).map_while(entry).take_while(is_case).collect();
        let is_local = |target: &u64| home.contains(target) && *target != home.start;
        // An address inside the table may be named too, as the base of `array[index - 5]`.
        if targets.len() as u64 == room {
            let is_own = |target: &u64| is_local(target) || targets.contains(target);
            let rest = |end| (room..end).map_while(entry).take_while(is_case);
            let mut rest = match bound {
                Some(bound) => Vec::from_iter(rest(bound)),
                None if size == 8 => Vec::from_iter(rest(u64::MAX).take_while(is_own)),
                None => Vec::new(),
            };
            let is_whole = bound.is_none_or(|bound| room + rest.len() as u64 == bound);
            if is_whole && rest.iter().any(is_own) {
                targets.append(&mut rest);
            }
        }
        if let Some(bound) = bound
            .map(|bound| bound as usize)
            .filter(|&bound| bound < targets.len())
            && !targets[bound..].iter().any(is_local)
        {
            targets.truncate(bound);
        }
        // An array of function pointers makes this a tail call.
        if !targets.iter().any(is_local) && (size == 8 || bound != Some(targets.len() as u64)) {
            targets.clear();
        }
        targets.into_iter().map(Vaddr).collect()
    }
}

/// The instruction that reads the table, the register with its address, and the entry size.
fn table_load(lead_in: &[Instruction]) -> Option<(usize, Register, u8)> {
    let (jump, before) = lead_in.split_last()?;
    let absolute = |index: usize| {
        let load = &lead_in[index];
        let plain = load.memory_base() == Register::None || load.memory_displacement64() == 0;
        (load.memory_index_scale() == 8 && plain).then_some((index, load.memory_base(), 8))
    };
    if jump.op0_kind() == OpKind::Memory {
        return absolute(before.len());
    }
    let index = last_write(before, jump.op0_register())?;
    let sum = &before[index];
    let (left, right) = match sum.mnemonic() {
        Mnemonic::Mov => return absolute(index),
        Mnemonic::Add => (sum.op0_register(), sum.op1_register()),
        Mnemonic::Lea => (sum.memory_base(), sum.memory_index()),
        _ => return None,
    };
    [(left, right), (right, left)]
        .into_iter()
        .find_map(|(offset, base)| {
            let load_index = last_write(&before[..index], offset)?;
            let load = &before[load_index];
            match load.mnemonic() {
                Mnemonic::Movsxd if load.memory_base() == base => Some((load_index, base, 4)),
                // Without optimisation GCC loads with `mov`, widens with `cdqe` and repeats the `lea`.
                Mnemonic::Mov if load.memory_size().size() == 4 => Some((index, base, 4)),
                _ => None,
            }
        })
}

/// The last instruction of the straight line ending `code` that has `register` as destination.
fn last_write(code: &[Instruction], register: Register) -> Option<usize> {
    let falls = |i: &Instruction| matches!(exit_of(i), Exit::FallThrough | Exit::Conditional(_));
    let writes = |i: &Instruction| {
        i.op0_register().full_register() == register
            && !matches!(
                i.mnemonic(),
                Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Push
            )
    };
    let line = code.iter().enumerate().rev().take_while(|(_, i)| falls(i));
    line.filter(|_| register != Register::None)
        .find(|(_, i)| writes(i))
        .map(|(index, _)| index)
}

/// The number of entries, when `cmp index, n; ja default` leads straight to the load.
fn bound(before: &[Instruction], index: Register) -> Option<u64> {
    let guard = before
        .iter()
        .rposition(|i| exit_of(i) != Exit::FallThrough)?;
    let compare = before[..guard].iter().rfind(|i| i.rflags_modified() != 0)?;
    let only_copied = last_write(&before[guard..], index).is_none_or(|at| {
        matches!(
            before[guard + at].mnemonic(),
            Mnemonic::Mov | Mnemonic::Movzx
        )
    });
    let guards = before[guard].mnemonic() == Mnemonic::Ja && compare.mnemonic() == Mnemonic::Cmp;
    compare
        .try_immediate(1)
        .ok()
        .filter(|_| guards && only_copied)?
        .checked_add(1)
}
