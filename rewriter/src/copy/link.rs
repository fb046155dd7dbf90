//! Gives the copies their addresses, and fills in the distances between them.

use std::collections::HashMap;

use anyhow::{Context, Result};
use harden_elf::Vaddr;

use super::assembly::{Aim, Assembly};
use crate::gadgets::RULES;
use crate::mover::INT3;

const ALIGNMENT: usize = 16;
/// A distance may happen to spell a forbidden sequence. Its function then moves on by a byte, within
/// room that is left after each.
const MOST_SHIFT: usize = 7;

fn room(copy: &Assembly) -> usize {
    (copy.len() + MOST_SHIFT + 1).next_multiple_of(ALIGNMENT)
}

pub fn size(copies: &[Assembly]) -> u64 {
    copies.iter().map(room).sum::<usize>() as u64
}

pub struct Linked {
    pub base: Vaddr,
    pub bytes: Vec<u8>,
    /// Of each copy.
    pub starts: Vec<Vaddr>,
    /// By original address.
    pub entries: HashMap<Vaddr, Vaddr>,
}

fn place(copies: &[Assembly], base: Vaddr, offsets: &[usize]) -> Result<Linked> {
    let starts: Vec<Vaddr> = offsets.iter().map(|&offset| base + offset as u64).collect();
    let entries: HashMap<Vaddr, Vaddr> = (copies.iter().zip(&starts))
        .flat_map(|(copy, &start)| {
            copy.entries
                .iter()
                .map(move |&(from, offset)| (from, start + offset as u64))
        })
        .collect();
    let mut bytes = vec![INT3; size(copies) as usize];
    for ((copy, &start), &offset) in copies.iter().zip(&starts).zip(offsets) {
        let code = &mut bytes[offset..][..copy.len()];
        code.copy_from_slice(&copy.bytes);
        for fixup in &copy.fixups {
            let target = match fixup.aim {
                Aim::Label(label) => copy.offset_of(label).map(|offset| start + offset as u64),
                Aim::Copy(original) => entries.get(&original).copied(),
                Aim::File(address) => Some(address),
            };
            let target =
                target.with_context(|| format!("copied code has no place for {:x?}", fixup.aim))?;
            let distance = i32::try_from(target.0.wrapping_sub(start.0 + fixup.next as u64) as i64)
                .with_context(|| format!("{target} is more than 2 GB from its copy"))?;
            code[fixup.field..][..4].copy_from_slice(&distance.to_le_bytes());
        }
    }
    Ok(Linked {
        base,
        bytes,
        starts,
        entries,
    })
}

/// A sequence that no shift removes is left to the last pass.
pub fn link(copies: &[Assembly], base: Vaddr) -> Result<Linked> {
    let mut end = 0;
    let firsts: Vec<usize> = copies
        .iter()
        .map(|copy| {
            end += room(copy);
            end - room(copy)
        })
        .collect();
    let mut offsets = firsts.clone();
    loop {
        let linked = place(copies, base, &offsets)?;
        let is_sequence = |&at: &usize| {
            linked.bytes[at..]
                .get(..RULES.pattern_len)
                .is_some_and(RULES.is_forbidden)
        };
        let sequences = memchr::memchr_iter(0x0f, &linked.bytes).filter(is_sequence);
        let mut faulty: Vec<usize> = sequences
            .map(|at| firsts.partition_point(|&first| first <= at) - 1)
            .collect();
        faulty.dedup();
        faulty.retain(|&index| offsets[index] < firsts[index] + MOST_SHIFT);
        if faulty.is_empty() {
            return Ok(linked);
        }
        faulty.into_iter().for_each(|index| offsets[index] += 1);
    }
}
