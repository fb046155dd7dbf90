//! Cuts the instructions that were found into functions and blocks.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::OnceLock;

use harden_elf::Vaddr;

use crate::code::{exit_of, target_of};
use crate::explore::Found;
use crate::layout::Layout;
use crate::{Block, Branch, BranchKind, Cfg, Evidence, Exit, Function, Target, Unwind};

pub(crate) fn assemble(layout: Layout, mut found: Found, unwind: Unwind) -> Cfg {
    let mut branches = Vec::new();
    let mut functions = Vec::new();
    for (extent, evidence) in extents(&layout, &found) {
        let blocks = cut_blocks(&layout, &found, extent.clone(), &mut branches);
        let Some(last) = blocks.last() else { continue };
        let entry = Vaddr(extent.start);
        let end = Vaddr(last.end.0.min(extent.end));
        let callable = !layout.cold.contains(&entry.0) && unwind.may_be_entry(entry.0);
        functions.push(Function {
            entry,
            end,
            blocks,
            evidence,
            callable,
            returns: true,
        });
    }
    found.address_loads.shrink_to_fit();
    let mut cfg = Cfg {
        functions,
        branches,
        data_in_code: data_in_code(&layout, &found),
        text: layout.text.ranges().collect(),
        go_code: layout.go_code,
        portable_code: Vec::new(),
        instruction_bytes: found.covered,
        plt_entries: layout.plt_entries,
        address_loads: found.address_loads,
        jump_tables: found.jump_tables,
        instruction_starts: found.starts,
        slots: layout.slots,
        unwind,
        reverse_calls: OnceLock::new(),
    };
    cfg.mark_fragments(|address| found.taken.get(address.0));
    cfg
}

/// Each function reaches to the next entry, or to the end of its unwind entry or section.
fn extents(layout: &Layout, found: &Found) -> Vec<(Range<u64>, Evidence)> {
    let mut extents = Vec::new();
    for part in layout.text.ranges() {
        let mut from = part.start;
        while let Some(start) = found.starts.next_set(from..part.end) {
            if let Some(plt) = layout.plt.iter().find(|plt| plt.contains(&start)) {
                from = plt.end;
                continue;
            }
            let next_entry = found
                .entries
                .range(start + 1..)
                .next()
                .map(|entry| *entry.0);
            let next_plt = layout
                .plt
                .iter()
                .map(|plt| plt.start)
                .filter(|&plt| plt > start);
            let home_end = layout.described_range(start).map(|home| home.end);
            from = next_plt
                .chain(next_entry)
                .chain(home_end)
                .fold(part.end, u64::min);
            let evidence = found.entries.get(&start).copied().unwrap_or(Evidence::Jump);
            extents.push((start..from, evidence));
        }
    }
    extents
}

fn cut_blocks(
    layout: &Layout,
    found: &Found,
    extent: Range<u64>,
    branches: &mut Vec<Branch>,
) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut from = extent.start;
    while let Some(mut start) = found.starts.next_set(from..extent.end) {
        from = start + 1;
        for instruction in layout.text.decode(start) {
            let (at, next, len) = (
                Vaddr(instruction.ip()),
                instruction.next_ip(),
                instruction.len() as u8,
            );
            let continues = found.starts.get(next) && next < extent.end;
            let mut exit = exit_of(&instruction);
            if exit == Exit::FallThrough && continues && !found.leaders.get(next) {
                continue;
            }
            let leaves = |target: Vaddr| !extent.contains(&target.0);
            let kind = match exit {
                Exit::Call { .. } => {
                    let named = layout.is_named_non_returning(target_of(&instruction));
                    let room = continues
                        || layout
                            .described_range(at.0)
                            .is_none_or(|home| next < home.end);
                    exit = Exit::Call {
                        returns: !named && room && found.starts.get(next),
                    };
                    Some(BranchKind::Call)
                }
                Exit::Indirect
                    if found
                        .jump_tables
                        .binary_search_by_key(&at, |t| t.jump_at)
                        .is_ok() =>
                {
                    exit = Exit::Table;
                    None
                }
                Exit::Indirect | Exit::Slot(_) => Some(BranchKind::Jump),
                Exit::Jump(target) if leaves(target) => Some(BranchKind::Jump),
                Exit::Conditional(target) if leaves(target) => Some(BranchKind::Conditional),
                _ => None,
            };
            branches.extend(kind.map(|kind| Branch {
                at,
                len,
                kind,
                target: target_of(&instruction),
            }));
            let entered_indirectly = found.indirect.get(start);
            blocks.push(Block {
                start: Vaddr(start),
                end: Vaddr(next),
                exit,
                entered_indirectly,
                last_len: len,
            });
            (start, from) = (next, next);
            if !continues {
                break;
            }
        }
    }
    blocks.shrink_to_fit();
    blocks
}

fn data_in_code(layout: &Layout, found: &Found) -> Vec<Range<Vaddr>> {
    let mut data = Vec::new();
    for part in layout.text.ranges() {
        let mut from = part.start;
        while let Some(gap) = found.covered.next_clear(from..part.end) {
            from = found.covered.next_set(gap..part.end).unwrap_or(part.end);
            let named = found
                .taken
                .next_set(gap..from)
                .into_iter()
                .chain(found.accessed.next_set(gap..from));
            // Padding follows code. What opens a section may be the rest of a table.
            let padding_end = if gap == part.start {
                gap
            } else {
                layout.text.skip_padding(gap..from)
            };
            let start = named.fold(padding_end, u64::min);
            data.extend((start < from).then_some(Vaddr(start)..Vaddr(from)));
        }
    }
    data
}

impl Cfg {
    /// A `.cold` part of a function without a frame has the unwind rule of an entry. What gives it
    /// away is that nothing calls it, and that it is entered or left the way labels are.
    fn mark_fragments(&mut self, is_taken: impl Fn(Vaddr) -> bool) {
        let mut fragments: HashSet<Vaddr> = HashSet::new();
        fragments.extend(self.jump_tables.iter().flat_map(|table| &table.targets));
        for branch in self
            .branches
            .iter()
            .filter(|branch| branch.kind != BranchKind::Call)
        {
            let Target::Direct(target) = branch.target else {
                continue;
            };
            let (Some(from), Some(to)) = (
                self.function_containing(branch.at),
                self.function_containing(target),
            ) else {
                continue;
            };
            if target != to.entry {
                fragments.extend(
                    [from.entry, to.entry]
                        .into_iter()
                        .filter(|&entry| !is_taken(entry)),
                );
            } else if branch.kind == BranchKind::Conditional && !is_taken(target) {
                fragments.insert(target);
            }
        }
        for function in &mut self.functions {
            let unproven = function.evidence == Evidence::Jump && !is_taken(function.entry);
            if unproven
                || (function.evidence < Evidence::Call && fragments.contains(&function.entry))
            {
                function.callable = false;
            }
        }
    }

    /// Spreads "never returns" from callees to callers until nothing changes.
    pub(crate) fn mark_non_returning(&mut self) {
        loop {
            let mut changed = false;
            for index in 0..self.functions.len() {
                if self.functions[index].returns && !self.may_return(&self.functions[index]) {
                    self.functions[index].returns = false;
                    changed = true;
                }
            }
            let stuck = self
                .branches
                .iter()
                .filter(|b| b.kind == BranchKind::Call && !self.comes_back(b.target));
            for at in stuck.map(|branch| branch.at).collect::<Vec<_>>() {
                let Some(function) = self
                    .function_index(at)
                    .map(|index| &mut self.functions[index])
                else {
                    continue;
                };
                if let Some(block) = function.block_index(at) {
                    function.blocks[block].exit = Exit::Call { returns: false };
                }
            }
            if !changed {
                return;
            }
        }
    }

    /// A function reached through a slot may be interposed, so only its name is trusted.
    fn comes_back(&self, target: Target) -> bool {
        match (self.slot_of(target), target) {
            (Some(slot), _) => self.slots.get(&slot.0).is_none_or(|slot| slot.returns),
            (None, Target::Direct(entry)) => self.function_at(entry).is_none_or(|f| f.returns),
            (None, _) => true,
        }
    }

    fn may_return(&self, function: &Function) -> bool {
        let mut seen = vec![false; function.blocks.len()];
        // Landing pads count: a function may catch what its callee throws, and return.
        let mut pending: Vec<usize> = (0..seen.len())
            .filter(|&i| i == 0 || function.blocks[i].entered_indirectly)
            .collect();
        while let Some(index) = pending.pop() {
            if std::mem::replace(&mut seen[index], true) {
                continue;
            }
            let block = &function.blocks[index];
            match block.exit {
                Exit::Return | Exit::Indirect => return true,
                Exit::Slot(slot) if self.comes_back(Target::Slot(slot)) => return true,
                _ => {}
            }
            for next in self.successors(block) {
                match function.block_index(next) {
                    Some(next) => pending.push(next),
                    None if self.comes_back(Target::Direct(next)) => return true,
                    None => {}
                }
            }
        }
        false
    }
}
