//! An ELF file by address, as the loader sees it.

use std::borrow::Cow;
use std::ops::Range;

use harden_limits as limits;
use object::LittleEndian as Le;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

use super::Error;
use crate::xed::Instruction;

pub const INT3: u8 = 0xcc;
const NT_VERSION: u32 = 1;

pub struct Segment<'a> {
    pub vaddr: u64,
    /// In memory, so with any zero fill.
    pub size: u64,
    pub flags: u32,
    pub holds_header: bool,
    pub bytes: Cow<'a, [u8]>,
}

impl Segment<'_> {
    pub fn is_executable(&self) -> bool {
        self.flags & elf::PF_X != 0
    }

    pub fn stored(&self) -> Range<u64> {
        self.vaddr..self.vaddr.saturating_add(self.bytes.len() as u64)
    }
}

/// A loaded section that is not empty.
pub struct Section<'a> {
    pub name: &'a [u8],
    pub range: Range<u64>,
    pub is_code: bool,
}

pub struct Loaded<'a> {
    pub entry: u64,
    pub headers: &'a [ProgramHeader64<Le>],
    pub segments: Vec<Segment<'a>>,
    pub sections: Vec<Section<'a>>,
    /// The text of each version note.
    pub notes: Vec<&'a str>,
}

/// Enough of a section's name to tell whether it is one of harden's.
fn start_of_name(names: &[u8], at: u32) -> &[u8] {
    let rest = names.get(at as usize..).unwrap_or_default();
    &rest[..rest.iter().take(256).take_while(|&&byte| byte != 0).count()]
}

impl<'a> Loaded<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, Error> {
        let header = FileHeader64::<Le>::parse(file)?;
        let headers = header.program_headers(header.endian()?, file)?;
        crate::headers::check_size(headers, file.len() as u64)?;
        let loads = headers.iter().filter(|h| h.p_type(Le) == elf::PT_LOAD);
        loads
            .clone()
            .try_for_each(|load| crate::mapping::end_of(load).map(drop))?;
        let segments = loads.map(|load| Segment {
            vaddr: load.p_vaddr(Le),
            size: load.p_memsz(Le),
            flags: load.p_flags(Le),
            holds_header: load.p_offset(Le) == 0,
            bytes: Cow::Borrowed(load.data(Le, file).unwrap_or_default()),
        });
        let notes = (headers.iter())
            .filter_map(|header| header.notes(Le, file).ok().flatten())
            .flat_map(|mut notes| std::iter::from_fn(move || notes.next().ok().flatten()))
            .filter(|note| note.n_type(Le) == NT_VERSION)
            .filter_map(|note| str::from_utf8(note.name()).ok());
        // The loader ignores section headers, so damaged ones are the same as none.
        let table = header.sections(Le, file).unwrap_or_default();
        limits::SECTIONS.check(table.len())?;
        let names = header.section_strings_index(Le, file);
        let names = names.and_then(|index| table.section(index)?.data(Le, file));
        let names = names.unwrap_or_default();
        let sections = table.iter().filter_map(|section| {
            let (start, flags) = (section.sh_addr(Le), section.sh_flags(Le));
            let range = start..start.checked_add(section.sh_size(Le))?;
            (flags & u64::from(elf::SHF_ALLOC) != 0 && !range.is_empty()).then(|| Section {
                name: start_of_name(names, section.sh_name(Le)),
                range,
                is_code: flags & u64::from(elf::SHF_EXECINSTR) != 0,
            })
        });
        Ok(Self {
            entry: header.e_entry(Le),
            headers,
            segments: segments.collect(),
            sections: sections.collect(),
            notes: notes.collect(),
        })
    }

    /// Whether these ranges together are no more than could be meant, which bounds work on them.
    pub fn has_room_for<'r>(&self, ranges: impl Iterator<Item = &'r Range<u64>>) -> bool {
        let total = ranges.fold(0u64, |sum, range| {
            sum.saturating_add(range.end - range.start)
        });
        let stored = self.segments.iter().map(|s| s.bytes.len() as u64).sum();
        limits::MAPPED_COPIES.check_multiple(total, stored).is_ok()
    }

    pub fn segment(&self, at: u64) -> Option<&Segment<'a>> {
        let holds = |s: &&Segment| at.checked_sub(s.vaddr).is_some_and(|into| into < s.size);
        self.segments.iter().rfind(holds)
    }

    /// Whether `at` is mapped, and not as code.
    pub fn is_data(&self, at: u64) -> bool {
        self.segment(at).is_some_and(|s| !s.is_executable())
    }

    /// The stored bytes from `at` to the end of its segment.
    pub fn rest(&self, at: u64) -> &[u8] {
        let rest = (self.segment(at)).and_then(|s| s.bytes.get((at - s.vaddr) as usize..));
        rest.unwrap_or_default()
    }

    /// The bytes of a range, which may run on into adjacent segments.
    pub fn read(&self, range: Range<u64>) -> Option<Cow<'_, [u8]>> {
        let size = usize::try_from(range.end.checked_sub(range.start)?).ok()?;
        if let Some(bytes) = self.rest(range.start).get(..size) {
            return Some(Cow::Borrowed(bytes));
        }
        let mut bytes = Vec::new();
        while bytes.len() < size {
            let rest = self.rest(range.start + bytes.len() as u64);
            rest.first()?;
            bytes.extend(&rest[..rest.len().min(size - bytes.len())]);
        }
        Some(Cow::Owned(bytes))
    }

    pub fn array<const N: usize>(&self, at: u64) -> Option<[u8; N]> {
        self.rest(at).first_chunk().copied()
    }

    pub fn bytes_mut(&mut self, at: u64, size: usize) -> Option<&mut [u8]> {
        let segment = (self.segments.iter_mut()).rfind(|s| s.stored().contains(&at))?;
        segment.bytes.to_mut()[(at - segment.vaddr) as usize..].get_mut(..size)
    }

    /// The instruction that the processor would run at `at`.
    pub fn instruction(&self, at: u64) -> Option<Instruction> {
        self.segment(at).filter(|segment| segment.is_executable())?;
        Instruction::decode(self.rest(at), at)
    }
}
