//! The bounds of functions, from the unwind tables that even a stripped file keeps.

use std::cell::OnceCell;
use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};
use object::read::elf::{ProgramHeader, SectionHeader};
use object::{I32Bytes, LittleEndian as Le, ReadRef, elf};

use super::layout::Sections;
use crate::headers::Headers;

/// How linkers start the index: version 1, then encodings that all come to 32-bit numbers.
const USUAL_INDEX: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
// Offsets in the index, and of the function's start and length in an entry.
const INDEX_COUNT: u64 = 8;
const INDEX_PAIRS: u64 = 12;
const ENTRY_START: u64 = 8;
const ENTRY_LENGTH: u64 = 12;

/// The last function that starts at or before an address, and the start of the next.
pub(super) type Neighbours = (Option<Range<u64>>, Option<u64>);

#[derive(Default)]
pub(super) struct Frames {
    /// Read only if there is no usual index. A large library's table takes longer than its scan.
    all: OnceCell<Vec<Range<u64>>>,
}

impl Frames {
    pub fn around(&self, headers: &Headers, sections: &Sections, at: u64) -> Neighbours {
        search_index(headers, at).unwrap_or_else(|| {
            let all = self.all.get_or_init(|| read(headers, sections));
            let (earlier, later) = all.split_at(all.partition_point(|frame| frame.start <= at));
            (earlier.last().cloned(), later.first().map(|f| f.start))
        })
    }
}

/// The index is a sorted list of pairs: a function's start, and its entry.
fn search_index(headers: &Headers, at: u64) -> Option<Neighbours> {
    let index = headers
        .segments_of(elf::PT_GNU_EH_FRAME)
        .next()?
        .p_vaddr(Le);
    let word = |base: u64, distance: u64| {
        let offset = headers.offset_of(base.checked_add(distance)?)?;
        Some(headers.data.read_at::<I32Bytes<Le>>(offset).ok()?.get(Le))
    };
    let pointer = |n: u64| index.checked_add_signed(word(index, INDEX_PAIRS + 4 * n)?.into());
    if word(index, 0)?.to_le_bytes() != USUAL_INDEX {
        return None;
    }
    let count = u64::try_from(word(index, INDEX_COUNT)?).ok()?;
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        if pointer(2 * middle)? <= at {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    let next = (low < count).then(|| pointer(2 * low)).flatten();
    let Some(last) = low.checked_sub(1) else {
        return Some((None, next));
    };
    let (start, entry) = (pointer(2 * last)?, pointer(2 * last + 1)?);
    // If the entry gives the same start in the usual encoding, its length is in that one too.
    let stated = entry.checked_add_signed(word(entry, ENTRY_START)?.into())?;
    let length = u64::try_from(word(entry, ENTRY_LENGTH)?).ok()?;
    (stated.checked_add(ENTRY_START)? == start)
        .then_some((Some(start..start.saturating_add(length)), next))
}

/// In order of their starts.
fn read(headers: &Headers, sections: &Sections) -> Vec<Range<u64>> {
    let by_name = || {
        let (_, section) = sections.section_by_name(Le, b".eh_frame")?;
        Some((section.sh_addr(Le), section.data(Le, headers.data).ok()?))
    };
    let Some((vaddr, bytes)) = by_name().or_else(|| through_index(headers)) else {
        return Vec::new();
    };
    let bases = BaseAddresses::default().set_eh_frame(vaddr);
    let table = EhFrame::new(bytes, LittleEndian);
    let mut entries = table.entries(&bases);
    let mut frames = Vec::new();
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(frame) = partial.parse(EhFrame::cie_from_offset)
        {
            let start = frame.initial_address();
            frames.push(start..start.saturating_add(frame.len()));
        }
    }
    frames.sort_unstable_by_key(|frame| frame.start);
    frames
}

/// The table as the unwinder finds it, with the rest of its segment.
fn through_index<'a>(headers: &Headers<'a>) -> Option<(u64, &'a [u8])> {
    let index = headers.segments_of(elf::PT_GNU_EH_FRAME).next()?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index.p_vaddr(Le));
    let parsed = EhFrameHdr::new(index.data(Le, headers.data).ok()?, LittleEndian).parse(&bases, 8);
    let vaddr = parsed.ok()?.eh_frame_ptr().direct().ok()?;
    let load = headers.load_at(vaddr)?;
    let size = load.p_filesz(Le) - vaddr.wrapping_sub(load.p_vaddr(Le));
    let bytes = headers.data.read_bytes_at(headers.offset_of(vaddr)?, size);
    Some((vaddr, bytes.ok()?))
}
