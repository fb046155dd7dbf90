//! Gives the copies jump tables of their own. The originals stay as they are.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result};
use harden_cfg::{Cfg, JumpTable};
use harden_elf::{Access, Editor, Image, Segment, Vaddr};
use iced_x86::{Instruction, Mnemonic, Register};

use super::link::Linked;
use crate::mover::instructions_over;

/// Enough for any switch on a byte.
const TAIL: u64 = 256;

pub struct Tables {
    /// By the original's address: the longest reading of it, and its copy.
    copies: BTreeMap<Vaddr, (JumpTable, Vaddr)>,
}

/// The table that a jump indexes by its absolute address.
fn indexed_by(jump: &Instruction) -> Option<Vaddr> {
    (jump.is_jmp_near_indirect()
        && jump.memory_base() == Register::None
        && jump.memory_index() != Register::None)
        .then(|| Vaddr(jump.memory_displacement64()))
}

/// A table's end is inferred, and an index past the copy's end would go anywhere. So the copy takes
/// in what follows, as long as that leads to code.
fn with_tail(image: &Image, table: &JumpTable) -> JumpTable {
    let (known, size) = (table.targets.len() as u64, u64::from(table.entry_size));
    let entry = |index: u64| {
        let bytes = image.read(table.table + index * size, size as usize)?;
        let target = Vaddr(match size {
            4 => (table.table.0).wrapping_add(i32::from_le_bytes(bytes.try_into().ok()?) as u64),
            _ => u64::from_le_bytes(bytes.try_into().ok()?),
        });
        let mut loads = image.segments().iter().filter(|segment| segment.is_load());
        let holds = |load: &Segment| (load.vaddr..load.end()).contains(&target);
        (loads.any(|load| load.is_executable() && holds(load))).then_some(target)
    };
    let most = table.bound.unwrap_or(0).max(known).saturating_add(TAIL);
    let mut whole = table.clone();
    whole.targets.extend((known..most).map_while(entry));
    whole
}

impl Tables {
    pub fn reserve(editor: &mut Editor, image: &Image, cfg: &Cfg) -> Result<Self> {
        let loaded = HashSet::<Vaddr>::from_iter(cfg.address_loads().iter().map(|l| l.target));
        let mut copies: BTreeMap<Vaddr, (JumpTable, Vaddr)> = BTreeMap::new();
        for table in cfg.jump_tables() {
            let jump = instructions_over(image, cfg, table.jump_at..table.jump_at + 1).pop();
            let is_found = match table.entry_size {
                4 => loaded.contains(&table.table),
                _ => jump.as_ref().and_then(indexed_by) == Some(table.table),
            };
            let whole = with_tail(image, table);
            let is_longest = (copies.get(&table.table))
                .is_none_or(|old| old.0.targets.len() < whole.targets.len());
            if is_found && is_longest {
                copies.insert(table.table, (whole, Vaddr(0)));
            }
        }
        let size_of = |table: &JumpTable| {
            (table.targets.len() as u64 * u64::from(table.entry_size)).next_multiple_of(8)
        };
        let size = copies.values().map(|(table, _)| size_of(table)).sum();
        if size > 0 {
            let mut at = editor.add_section(".harden.jump_tables", Access::Read, size, 8)?;
            for (table, copy) in copies.values_mut() {
                *copy = at;
                at += size_of(table);
            }
        }
        Ok(Self { copies })
    }

    pub fn has_copy(&self, table: &JumpTable) -> bool {
        self.copies.contains_key(&table.table)
    }

    /// The instruction that finds a table's copy, if this one finds a table.
    pub fn redirect(&self, instruction: &Instruction) -> Option<Instruction> {
        let is_load =
            instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand();
        let (original, entry_size) = match is_load {
            true => (Vaddr(instruction.ip_rel_memory_address()), 4),
            false => (indexed_by(instruction)?, 8),
        };
        let (_, copy) = self
            .copies
            .get(&original)
            .filter(|found| found.0.entry_size == entry_size)?;
        let mut changed = *instruction;
        changed.set_memory_displacement64(copy.0);
        Some(changed)
    }

    pub fn fill(&self, editor: &mut Editor, linked: &Linked) -> Result<()> {
        for (table, copy) in self.copies.values() {
            let mut bytes = Vec::new();
            for target in &table.targets {
                let target = *linked.entries.get(target).unwrap_or(target);
                match table.entry_size {
                    4 => {
                        let distance = i32::try_from((target - *copy) as i64);
                        bytes.extend(distance.context("it reaches beyond 2 GB")?.to_le_bytes());
                    }
                    _ => bytes.extend(target.0.to_le_bytes()),
                }
            }
            editor.patch(*copy, &bytes)?;
        }
        Ok(())
    }
}
