//! Mutates an ELF file one table at a time, so that a header gets as much attention as the code.

use std::ops::Range;

use crate::{Rng, edge, mutate_in_place};

fn field(bytes: &[u8], at: usize, size: usize) -> usize {
    let stored = bytes.iter().skip(at).take(size);
    (stored.rev()).fold(0, |value, &byte| value << 8 | usize::from(byte))
}

/// The header, one of the two tables of headers, or what an entry of one describes.
fn part(bytes: &[u8], random: &mut Rng) -> Range<usize> {
    // For each table: its place, its count, an entry's size, and where that has a place and a size.
    let (table, count, entry, start, size) = match random.u8(..16) {
        0 => return 0..64,
        1 => return 0..bytes.len(),
        2..7 => (field(bytes, 32, 8), field(bytes, 56, 2), 56, 8, 32),
        _ => (field(bytes, 40, 8), field(bytes, 60, 2), 64, 24, 32),
    };
    let at = table.min(bytes.len()) + entry * random.usize(..count.max(1));
    let (start, size) = match random.u8(..3) {
        0 => (at, entry),
        _ => (field(bytes, at + start, 8), field(bytes, at + size, 8)),
    };
    start..start.saturating_add(size)
}

/// Changes the first file of an input.
pub fn mutate(bytes: &mut Vec<u8>, capacity: usize, random: &mut Rng) {
    let part = part(bytes, random);
    let Some(part) = bytes.get_mut(part).filter(|part| part.len() >= 8) else {
        return crate::mutate(bytes, capacity);
    };
    if random.bool() {
        return mutate_in_place(part, random);
    }
    let size = [2, 4, 8, 8][random.usize(..4)];
    let [at, other] = [(); 2].map(|()| size * random.usize(..part.len() / size));
    let value = match random.u8(..4) {
        0 => field(part, other, size) as u64,
        _ => edge(field(part, at, size) as u64, random),
    };
    part[at..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
}
