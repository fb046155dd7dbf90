//! Works out which bytes of a file end up in executable pages.
//!
//! The loader maps whole pages, so a segment brings along its neighbours in the file. It maps in
//! header order, and a later segment takes over any page that it shares with an earlier one.

use object::LittleEndian as Le;
use object::elf::{PF_X, PT_LOAD, ProgramHeader64};
use object::read::elf::ProgramHeader;

use crate::Error;
use crate::code::Region;
use crate::headers::Headers;

pub(crate) const PAGE: u64 = 4096;
const ADDRESS_LIMIT: u64 = 1 << 56;

/// The executable regions of a file, in address order. Zero fill is left out: no sequence has a
/// zero.
pub(crate) fn executable(headers: &Headers, file_size: u64) -> Result<Vec<Region>, Error> {
    let mut loads = headers.segments_of(PT_LOAD).peekable();
    loads.peek().ok_or(Error::NotLoadable)?;

    let mut regions: Vec<Region> = Vec::new();
    for segment in loads.filter(|segment| segment.p_memsz(Le) > 0 || segment.p_filesz(Le) > 0) {
        let (pages, end) = map(file_size, segment)?;
        let first = regions.partition_point(|old| old.end() <= pages.vaddr);
        let last = regions.partition_point(|old| old.vaddr < end);
        let covered = &regions[first..last];
        let replacements = [
            covered.first().and_then(|old| old.clip(0, pages.vaddr)),
            (segment.p_flags(Le) & PF_X != 0 && pages.length > 0).then_some(pages),
            covered.last().and_then(|old| old.clip(end, u64::MAX)),
        ];
        regions.splice(first..last, replacements.into_iter().flatten());
    }
    harden_limits::EXECUTABLE_BYTES.check(regions.iter().map(|r| r.length).sum::<u64>())?;
    Ok(regions)
}

/// Where a segment ends in memory. Within user space, sums of addresses and sizes cannot overflow.
pub(crate) fn end_of(segment: &ProgramHeader64<Le>) -> Result<u64, Error> {
    let (vaddr, size) = (
        segment.p_vaddr(Le),
        segment.p_memsz(Le).max(segment.p_filesz(Le)),
    );
    let end = vaddr.saturating_add(size);
    if size > 0 && end > ADDRESS_LIMIT {
        let problem = "is outside user space";
        return Err(Error::BadSegment { vaddr, problem });
    }
    Ok(end)
}

/// The file pages of a segment, and the end of all its pages in memory.
///
/// The start of `.bss` keeps its file bytes here, because the kernel clears it only if it is writable.
fn map(file_size: u64, segment: &ProgramHeader64<Le>) -> Result<(Region, u64), Error> {
    let (vaddr, offset, stored) = (
        segment.p_vaddr(Le),
        segment.p_offset(Le),
        segment.p_filesz(Le),
    );
    let bad = |problem| Err(Error::BadSegment { vaddr, problem });
    let end = end_of(segment)?;
    let lead = vaddr % PAGE;
    if offset % PAGE != lead {
        return bad("is not aligned with its file offset");
    }
    if stored > 0 && offset.saturating_add(stored) > file_size {
        return bad("runs past the end of the file");
    }
    let pages = Region {
        vaddr: vaddr - lead,
        offset: offset - lead,
        length: (lead + stored)
            .next_multiple_of(PAGE)
            .min(file_size.saturating_sub(offset - lead)),
    };
    Ok((pages, end.next_multiple_of(PAGE)))
}
