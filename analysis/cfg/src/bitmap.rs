//! A set of code addresses, at one bit each.

use std::ops::Range;

#[derive(Debug, Clone)]
pub(crate) struct Bitmap {
    base: u64,
    words: Vec<u64>,
}

impl Bitmap {
    pub fn new(span: Range<u64>) -> Bitmap {
        let words = vec![0; ((span.end - span.start) / 64 + 1) as usize];
        Bitmap {
            base: span.start,
            words,
        }
    }

    fn locate(&self, address: u64) -> (usize, u64) {
        let offset = address.wrapping_sub(self.base);
        ((offset / 64) as usize, 1 << (offset % 64))
    }

    pub fn get(&self, address: u64) -> bool {
        let (word, bit) = self.locate(address);
        self.words.get(word).is_some_and(|word| word & bit != 0)
    }

    /// Addresses outside the span are ignored.
    pub fn set(&mut self, address: u64) {
        let (word, bit) = self.locate(address);
        if let Some(word) = self.words.get_mut(word) {
            *word |= bit;
        }
    }

    /// The first member in `range`, which must lie inside the span.
    pub fn next_set(&self, range: Range<u64>) -> Option<u64> {
        self.next(range, 0)
    }

    /// The first address in `range` that is not a member.
    pub fn next_clear(&self, range: Range<u64>) -> Option<u64> {
        self.next(range, u64::MAX)
    }

    fn next(&self, range: Range<u64>, invert: u64) -> Option<u64> {
        let mut address = range.start;
        while address < range.end {
            let offset = address.checked_sub(self.base)?;
            let rest = (self.words.get((offset / 64) as usize)? ^ invert) >> (offset % 64);
            if rest != 0 {
                return Some(address + u64::from(rest.trailing_zeros())).filter(|&a| a < range.end);
            }
            address += 64 - offset % 64;
        }
        None
    }
}
