//! Mutates archives, and mends the checksums of the tar headers in them.

use std::ops::Range;

use crate::{Rng, mutate_in_place};

const BLOCK: usize = 512;
const MAGIC_AT: usize = 257;
const CHECKSUM: Range<usize> = 148..156;

fn headers(bytes: &[u8]) -> Vec<usize> {
    let magics = memchr::memmem::find_iter(bytes, b"ustar");
    let starts = magics.filter_map(|at| at.checked_sub(MAGIC_AT));
    starts.filter(|at| at + BLOCK <= bytes.len()).collect()
}

pub fn mutate(bytes: &mut Vec<u8>, capacity: usize, random: &mut Rng) {
    match (random.u8(..3), random.choice(headers(bytes))) {
        // The block after a header may extend it.
        (0, Some(at)) => {
            let end = bytes.len().min(at + 2 * BLOCK);
            mutate_in_place(&mut bytes[at..end], random);
        }
        (1, _) => mutate_in_place(bytes, random),
        _ => crate::mutate(bytes, capacity),
    }
    for at in headers(bytes) {
        let header = &mut bytes[at..][..BLOCK];
        header[CHECKSUM].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[CHECKSUM].copy_from_slice(format!("{sum:06o}\0 ").as_bytes());
    }
}
