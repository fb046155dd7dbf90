//! Finds whole and partial copies of many needles in one pass.
//!
//! Any 15 bytes of a needle include one of its aligned 8-byte words. So only those words are
//! indexed, the haystack is probed at every byte, and each hit is extended both ways. Unlike an
//! automaton over every window, the index for thousands of connections is built in milliseconds.

use std::ops::Range;

use crate::needles::{Needle, Needles, WORD, is_distinctive};

/// The filter has 2^this bits for each bucket, so that few probes go further.
const FILTER_SHIFT: u32 = 5;

pub struct Index<'a> {
    needles: &'a Needles,
    /// The number of hash bits that select a bit of the filter.
    bits: u32,
    filter: Vec<u64>,
    /// Chains of word numbers plus one; zero ends a chain.
    buckets: Vec<u32>,
    next: Vec<u32>,
}

/// A run of the haystack that equals part of a needle.
pub struct Hit<'a> {
    pub range: Range<usize>,
    pub needle: &'a Needle,
}

impl<'a> Index<'a> {
    pub fn new(needles: &'a Needles) -> Self {
        let words = needles.bytes.len() / WORD;
        let buckets = (words / 2).next_power_of_two().max(1 << 12);
        let bits = buckets.ilog2() + FILTER_SHIFT;
        let mut index = Self {
            needles,
            bits,
            filter: vec![0; 1 << (bits - 6)],
            buckets: vec![0; buckets],
            next: vec![0; words],
        };
        for needle in &needles.list {
            for number in needle.range.start / WORD..needle.range.end / WORD {
                index.insert(number);
            }
        }
        index
    }

    fn insert(&mut self, number: usize) {
        let word = word_at(&self.needles.bytes, number * WORD);
        if is_fill(word) {
            return;
        }
        let hash = self.hash(word);
        self.filter[hash / 64] |= 1 << (hash % 64);
        let bucket = &mut self.buckets[hash >> FILTER_SHIFT];
        self.next[number] = std::mem::replace(bucket, number as u32 + 1);
    }

    fn hash(&self, word: u64) -> usize {
        (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - self.bits)) as usize
    }

    /// Every run of at least `min_length` bytes of a needle, or all of a shorter needle.
    pub fn hits(&self, haystack: &[u8], min_length: usize) -> Vec<Hit<'a>> {
        let mut hits = Vec::new();
        for position in 0..haystack.len().saturating_sub(WORD - 1) {
            let word = word_at(haystack, position);
            let hash = self.hash(word);
            if self.filter[hash / 64] & (1 << (hash % 64)) == 0 {
                continue;
            }
            let mut link = self.buckets[hash >> FILTER_SHIFT];
            while let Some(number) = (link as usize).checked_sub(1) {
                if word_at(&self.needles.bytes, number * WORD) == word {
                    hits.extend(self.extend(haystack, position, number * WORD, min_length));
                }
                link = self.next[number];
            }
        }
        hits
    }

    /// The hits, with those that overlap joined and named after the longest.
    pub fn copies(&self, haystack: &[u8], min_length: usize) -> Vec<Hit<'a>> {
        let mut hits = self.hits(haystack, min_length);
        hits.sort_by_key(|hit| (hit.range.start, hit.needle.range.start));
        let mut copies: Vec<Hit> = Vec::new();
        let mut longest = 0;
        for hit in hits {
            match copies.last_mut() {
                Some(copy) if hit.range.start < copy.range.end => {
                    copy.range.end = copy.range.end.max(hit.range.end);
                    if hit.range.len() > longest {
                        longest = hit.range.len();
                        copy.needle = hit.needle;
                    }
                }
                _ => {
                    longest = hit.range.len();
                    copies.push(hit);
                }
            }
        }
        copies
    }

    fn extend(
        &self,
        haystack: &[u8],
        position: usize,
        offset: usize,
        min_length: usize,
    ) -> Option<Hit<'a>> {
        let needle = &self.needles.list[self.needles.number_at(offset)];
        let head = &self.needles.bytes[needle.range.start..offset];
        let tail = &self.needles.bytes[offset..needle.range.end];
        if let Some(previous) = head.last_chunk::<WORD>()
            && haystack[..position].ends_with(previous)
            && !is_fill(u64::from_le_bytes(*previous))
        {
            // The word before has already reported this run.
            return None;
        }
        let before = common_length(head.iter().rev(), haystack[..position].iter().rev());
        let after = common_length(tail.iter(), haystack[position..].iter());
        let range = position - before..position + after;
        let long_enough = range.len() >= min_length.min(needle.range.len());
        (long_enough && is_distinctive(&haystack[range.clone()])).then_some(Hit { range, needle })
    }
}

fn word_at(bytes: &[u8], offset: usize) -> u64 {
    let mut word = [0; WORD];
    word.copy_from_slice(&bytes[offset..offset + WORD]);
    u64::from_le_bytes(word)
}

/// Whether the word repeats two bytes. Memory is full of such words, so they are not indexed.
fn is_fill(word: u64) -> bool {
    word == word.rotate_left(16)
}

fn common_length<'b>(a: impl Iterator<Item = &'b u8>, b: impl Iterator<Item = &'b u8>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha512};

    use super::*;

    fn copies(needles: &[&[u8]], haystack: &[u8]) -> Vec<(usize, usize)> {
        let mut all = Needles::default();
        for needle in needles {
            all.add("value", "", needle);
        }
        let copies = Index::new(&all).copies(haystack, 16);
        copies
            .iter()
            .map(|copy| (copy.range.start, copy.range.end))
            .collect()
    }

    #[test]
    fn any_sixteen_bytes_count_and_fifteen_do_not() {
        let secret = &Sha512::digest("a")[..61];
        for start in 0..=secret.len() - 16 {
            let found = |length| copies(&[secret], &secret[start..start + length]);
            assert_eq!(found(16), [(0, 16)]);
            assert_eq!(found(15), []);
        }
    }

    #[test]
    fn overlapping_hits_are_one_copy_and_neighbours_are_two() {
        let secret = &Sha512::digest("b")[..];
        assert_eq!(copies(&[&secret[..40], &secret[20..]], secret), [(0, 64)]);
        assert_eq!(copies(&[secret], &secret.repeat(2)), [(0, 64), (64, 128)]);
    }

    #[test]
    fn padding_in_a_secret_does_not_match_empty_memory() {
        let secret = [&[0; 32], &Sha512::digest("c")[..]].concat();
        assert_eq!(copies(&[&secret], &[0; 256]), []);
        assert_eq!(copies(&[&secret], &secret), [(0, 96)]);
    }
}
