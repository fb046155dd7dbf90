//! The byte strings to look for, each with what it is.

use std::fmt;
use std::ops::Range;

/// A value and the way it is laid out in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    pub value: &'static str,
    pub layout: &'static str,
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.layout {
            "" => f.write_str(self.value),
            layout => write!(f, "{}, {layout}", self.value),
        }
    }
}

pub struct Needle {
    /// The number of the input that it comes from.
    pub input: usize,
    pub form: Form,
    /// Its place in [`Needles::bytes`]. The start is a multiple of [`WORD`].
    pub range: Range<usize>,
}

/// The unit of the search index, and so the shortest needle.
pub const WORD: usize = 8;

/// All needles in one buffer: a key log makes hundreds of thousands.
#[derive(Default)]
pub struct Needles {
    pub bytes: Vec<u8>,
    pub list: Vec<Needle>,
    /// The input that [`Needles::add`] attributes to.
    pub input: usize,
}

impl Needles {
    pub fn add(&mut self, value: &'static str, layout: &'static str, bytes: &[u8]) {
        if bytes.len() < WORD {
            return;
        }
        let start = self.bytes.len().next_multiple_of(WORD);
        self.bytes.resize(start, 0);
        self.bytes.extend_from_slice(bytes);
        self.list.push(Needle {
            input: self.input,
            form: Form { value, layout },
            range: start..self.bytes.len(),
        });
    }

    /// The number of the needle that holds this offset of the buffer.
    pub fn number_at(&self, offset: usize) -> usize {
        self.list
            .partition_point(|needle| needle.range.end <= offset)
    }
}

/// Whether these bytes are too irregular to be in a process by chance.
///
/// Fill patterns have few distinct bytes; counters and alphabets have few distinct steps.
pub fn is_distinctive(bytes: &[u8]) -> bool {
    let needed = (bytes.len() / 2).clamp(4, 6);
    let steps = bytes.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
    has_distinct(bytes.iter().copied(), needed) && has_distinct(steps, needed)
}

fn has_distinct(values: impl Iterator<Item = u8>, needed: usize) -> bool {
    let mut seen = [false; 256];
    let mut fresh = values.filter(|&value| !std::mem::replace(&mut seen[usize::from(value)], true));
    fresh.nth(needed - 1).is_some()
}

#[cfg(test)]
mod tests {
    use super::is_distinctive;

    #[test]
    fn regular_bytes_are_not_distinctive() {
        assert!(!is_distinctive(&[0; 64]));
        assert!(!is_distinctive(b"abababababababab"));
        assert!(!is_distinctive(b"0123456789abcdef"));
        assert!(is_distinctive(b"correct horse battery"));
    }
}
