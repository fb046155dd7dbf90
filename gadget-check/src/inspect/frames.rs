//! The bounds of functions, from the unwind tables that even a stripped file keeps.

use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};
use object::read::elf::{ProgramHeader, SectionHeader};
use object::{LittleEndian as Le, ReadRef, elf};

use super::layout::Sections;
use crate::headers::Headers;

/// In order of their starts.
pub(super) fn read(headers: &Headers, sections: &Sections) -> Vec<Range<u64>> {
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
            // A signal trampoline's entry starts one byte before its first instruction.
            && !frame.is_signal_trampoline()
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
