//! The loadable segments of the file being written, and the free space around them.

use std::ops::Range;

use super::{Outcome, refuse};
use crate::records::slice;
use crate::{FileOffset, Image, PAGE_SIZE, Relocation, Vaddr, abi};

/// Code reaches no further than this with a 32-bit displacement.
const LARGEST_SECTION: u64 = 1 << 31;
const LARGEST_SKIP: u64 = 1 << 28;
const INT3: u8 = 0xcc;

/// A `PT_LOAD` and its contents.
#[derive(Clone)]
pub(super) struct Load {
    pub vaddr: Vaddr,
    pub flags: u32,
    pub align: u64,
    pub bytes: Vec<u8>,
    /// How many zero bytes follow `bytes` in memory only.
    pub zeros: u64,
    /// The file offset to keep, if what comes before still allows it.
    pub offset: Option<FileOffset>,
}

impl Load {
    pub fn new(vaddr: Vaddr, flags: u32) -> Self {
        Self {
            vaddr,
            flags,
            align: PAGE_SIZE,
            bytes: Vec::new(),
            zeros: 0,
            offset: None,
        }
    }

    pub fn stored_end(&self) -> Vaddr {
        self.vaddr + self.bytes.len() as u64
    }

    pub fn end(&self) -> Vaddr {
        self.stored_end() + self.zeros
    }

    pub fn is_executable(&self) -> bool {
        self.flags & abi::PF_X != 0
    }

    /// Whether tables can be put at its end: neither writable nor executable, and with no `.bss`.
    pub fn is_plain(&self) -> bool {
        self.flags == abi::PF_R && self.zeros == 0
    }

    pub fn stores(&self, range: &Range<Vaddr>) -> bool {
        self.vaddr <= range.start && range.start <= range.end && range.end <= self.stored_end()
    }

    pub fn resize_to(&mut self, end: Vaddr) {
        self.bytes.resize((end - self.vaddr) as usize, 0);
    }
}

/// Never empty, and sorted by address.
pub(super) struct Memory {
    pub loads: Vec<Load>,
    /// No new segment starts below this.
    floor: Vaddr,
}

impl Memory {
    pub fn of(image: &Image) -> Self {
        let loads = image
            .segments()
            .iter()
            .filter(|s| s.is_load())
            .map(|s| Load {
                vaddr: s.vaddr,
                flags: s.flags,
                align: s.align,
                bytes: slice(image.bytes(), s.offset, s.file_size)
                    .unwrap_or_default()
                    .to_vec(),
                zeros: s.mem_size - s.file_size,
                offset: Some(s.offset),
            });
        Self {
            loads: loads.collect(),
            floor: relocation_reach(image),
        }
    }

    pub fn last(&self) -> &Load {
        &self.loads[self.loads.len() - 1]
    }

    pub fn end(&self) -> Vaddr {
        self.last().end()
    }

    /// The index of the segment that stores a whole range.
    pub fn storing(&self, range: &Range<Vaddr>) -> Option<usize> {
        self.loads.iter().position(|load| load.stores(range))
    }

    pub fn bytes_mut(&mut self, at: Vaddr, len: usize) -> Outcome<&mut [u8]> {
        let Some(index) = self.storing(&(at..at + len as u64)) else {
            return refuse(format!(
                "the {len} bytes at {at} are not stored in one segment"
            ));
        };
        let load = &mut self.loads[index];
        Ok(&mut load.bytes[(at - load.vaddr) as usize..][..len])
    }

    /// Where a new segment starts: on a fresh page, at the offset within it at which the file ends.
    pub fn next_address(&self) -> Vaddr {
        self.end().max(self.floor).align_up(PAGE_SIZE) + self.last().stored_end().0 % PAGE_SIZE
    }

    /// Reserves space above everything else.
    pub fn allocate(&mut self, flags: u32, size: u64, align: u64) -> Outcome<Vaddr> {
        if !align.is_power_of_two() || align > PAGE_SIZE {
            return refuse(format!(
                "alignment {align} is not a power of two up to {PAGE_SIZE}"
            ));
        }
        if size >= LARGEST_SECTION {
            return refuse(format!("a section of {size} bytes is too large"));
        }
        let last = self.last();
        // The end of the input's writable data is left alone: programs know it as `_end`.
        let may_extend = last.offset.is_none() || flags & abi::PF_W == 0;
        if last.flags != flags || last.zeros > 0 || !may_extend {
            self.loads
                .push(Load::new(self.next_address().align_up(align), flags));
        }
        let index = self.loads.len() - 1;
        let load = &mut self.loads[index];
        let start = load.end().align_up(align);
        let fill = if load.is_executable() { INT3 } else { 0 };
        load.bytes
            .resize((start + size - load.vaddr) as usize, fill);
        Ok(start)
    }

    /// Reserves writable pages that the file does not store.
    pub fn allocate_zeros(&mut self, size: u64) -> Outcome<Vaddr> {
        if size >= LARGEST_SECTION {
            return refuse(format!("a section of {size} bytes is too large"));
        }
        let start = self.allocate(abi::PF_R | abi::PF_W, 0, PAGE_SIZE)?;
        let index = self.loads.len() - 1;
        self.loads[index].zeros = size;
        Ok(start)
    }

    /// How far a segment can grow within its last page.
    pub fn page_room_after(&self, index: usize) -> u64 {
        let load = &self.loads[index];
        let page_end = load.end().align_up(PAGE_SIZE);
        let limit = self
            .loads
            .get(index + 1)
            .map_or(page_end, |next| next.vaddr.min(page_end));
        if load.zeros > 0 {
            0
        } else {
            limit - load.end()
        }
    }

    /// The padding between a segment and the next one in the file.
    pub fn file_room_after(&self, index: usize) -> u64 {
        let load = &self.loads[index];
        let Some(next) = self.loads.get(index + 1) else {
            return u64::MAX;
        };
        let to_congruence = (next.vaddr - load.stored_end()) % PAGE_SIZE;
        match (load.offset, next.offset) {
            (Some(start), Some(next)) => next
                .0
                .saturating_sub(start.0 + load.bytes.len() as u64)
                .max(to_congruence),
            _ => to_congruence,
        }
    }

    /// How far a segment can grow without making the file larger.
    pub fn free_room_after(&self, index: usize) -> u64 {
        self.page_room_after(index).min(self.file_room_after(index))
    }

    /// Whether `size` more bytes between a segment and the next cost nothing, or one page of many.
    pub fn affords(&self, index: usize, size: u64) -> bool {
        let stored: usize = self.loads.iter().map(|load| load.bytes.len()).sum();
        size <= self.file_room_after(index) || stored as u64 >= 50 * PAGE_SIZE
    }

    /// Stops storing a range if it is all zeros and nothing is stored after it in its segment.
    pub fn unstore_zeros(&mut self, range: Range<Vaddr>) -> bool {
        let Some(load) = self
            .loads
            .iter_mut()
            .find(|load| load.stores(&range) && load.stored_end() == range.end)
        else {
            return false;
        };
        let all_zero = load.bytes[(range.start - load.vaddr) as usize..]
            .iter()
            .all(|&b| b == 0);
        if all_zero {
            load.resize_to(range.start);
            load.zeros += range.end - range.start;
        }
        all_zero
    }
}

/// `eu-elflint` takes a relocation to be as wide as its symbol, even a function, and reports a text
/// relocation if that reaches a read-only segment. Skipping those addresses costs no file space.
fn relocation_reach(image: &Image) -> Vaddr {
    let end = |relocation: &Relocation| {
        let size = image.dynamic_symbols().get(relocation.symbol)?.size;
        let is_plausible = size < LARGEST_SKIP && image.offset_of(relocation.at).is_some();
        is_plausible.then(|| relocation.at + size + 1)
    };
    image
        .relocations()
        .iter()
        .filter_map(end)
        .max()
        .unwrap_or_default()
}
