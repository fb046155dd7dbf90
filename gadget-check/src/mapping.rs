//! Works out which bytes of a file end up in executable pages.
//!
//! The loader maps whole pages, so a segment brings along its neighbours in the file. It maps in
//! header order, and a later segment takes over any page that it shares with an earlier one.

use object::LittleEndian as Le;
use object::elf::{EM_X86_64, FileHeader64, PF_X, PT_LOAD, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

use crate::Error;

const PAGE: u64 = 4096;
const ADDRESS_LIMIT: u64 = 1 << 56;

/// File bytes that are executable at an address. Zero fill is left out: no sequence has a zero.
#[derive(Clone, Copy)]
pub(crate) struct Mapping<'a> {
    pub vaddr: u64,
    pub offset: u64,
    pub bytes: &'a [u8],
}

impl Mapping<'_> {
    fn end(&self) -> u64 {
        self.vaddr + self.bytes.len() as u64
    }

    /// The part between two addresses, if there is any.
    fn clip(&self, start: u64, end: u64) -> Option<Self> {
        let (start, end) = (start.max(self.vaddr), end.min(self.end()));
        let skipped = start - self.vaddr;
        (start < end).then(|| Self {
            vaddr: start,
            offset: self.offset + skipped,
            bytes: &self.bytes[skipped as usize..][..(end - start) as usize],
        })
    }
}

/// The executable mappings of a file, in address order.
pub(crate) fn executable(file: &[u8]) -> Result<Vec<Mapping<'_>>, Error> {
    let header = FileHeader64::<Le>::parse(file)?;
    if header.e_machine(header.endian()?) != EM_X86_64 {
        return Err(Error::Foreign);
    }
    let segments = header.program_headers(Le, file)?;
    let mut loads = segments
        .iter()
        .filter(|segment| segment.p_type(Le) == PT_LOAD)
        .peekable();
    loads.peek().ok_or(Error::NotLoadable)?;

    let mut mappings: Vec<Mapping> = Vec::new();
    for segment in loads.filter(|segment| segment.p_memsz(Le) > 0 || segment.p_filesz(Le) > 0) {
        let (pages, end) = map(file, segment)?;
        let survivors = mappings
            .iter()
            .flat_map(|old| [old.clip(0, pages.vaddr), old.clip(end, u64::MAX)]);
        mappings = survivors.flatten().collect();
        if segment.p_flags(Le) & PF_X != 0 {
            mappings.push(pages);
        }
    }
    mappings.sort_by_key(|mapping| mapping.vaddr);
    Ok(mappings)
}

/// The file pages of a segment, and the end of all its pages in memory.
///
/// The start of `.bss` keeps its file bytes here, because the kernel clears it only if it is writable.
fn map<'a>(file: &'a [u8], segment: &ProgramHeader64<Le>) -> Result<(Mapping<'a>, u64), Error> {
    let (vaddr, offset, stored) = (
        segment.p_vaddr(Le),
        segment.p_offset(Le),
        segment.p_filesz(Le),
    );
    let bad = |problem| Err(Error::BadSegment { vaddr, problem });
    let end = vaddr.saturating_add(segment.p_memsz(Le).max(stored));
    if end > ADDRESS_LIMIT {
        return bad("is outside user space");
    }
    let lead = vaddr % PAGE;
    if offset % PAGE != lead {
        return bad("is not aligned with its file offset");
    }
    if stored > 0 && offset.saturating_add(stored) > file.len() as u64 {
        return bad("runs past the end of the file");
    }
    let rest = file.get((offset - lead) as usize..).unwrap_or_default();
    let length = (lead + stored)
        .next_multiple_of(PAGE)
        .min(rest.len() as u64);
    let pages = Mapping {
        vaddr: vaddr - lead,
        offset: offset - lead,
        bytes: &rest[..length as usize],
    };
    Ok((pages, end.next_multiple_of(PAGE)))
}

/// What the processor fetches from `start` in the first mapping, running on into adjacent ones.
pub(crate) fn bytes_from<'a>(
    mappings: &'a [Mapping],
    start: usize,
) -> impl Iterator<Item = u8> + Clone + 'a {
    let adjacent = mappings
        .windows(2)
        .take_while(|pair| pair[0].end() == pair[1].vaddr);
    mappings[0].bytes[start..]
        .iter()
        .chain(adjacent.flat_map(|pair| pair[1].bytes))
        .copied()
}
