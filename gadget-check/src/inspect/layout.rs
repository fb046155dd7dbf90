//! What a file's tables say is at an address. They only explain a sequence and never hide one, so
//! a damaged table is treated as a missing one.

use std::ops::Range;

use harden_limits::{CONSULTED_HEADERS, SECTIONS};
use object::LittleEndian as Le;
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable};

use super::frames::Frames;
use super::go;
use super::symbols::{self, Symbols};
use crate::Finding;
use crate::headers::{Headers, has_flag};
use crate::mapping::PAGE;
use crate::source::Tables;

pub(super) type Sections<'a> = SectionTable<'a, FileHeader64<Le>, &'a Tables<'a>>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Contents {
    #[default]
    Unknown,
    Padding,
    Data,
    /// Instructions, from the start of the range.
    Function(Range<u64>),
    /// A stretch that may hold instructions, but that no table gives a size to.
    Unmarked {
        range: Range<u64>,
        follows_function: bool,
    },
}

#[derive(Default)]
pub(super) struct Place {
    pub contents: Contents,
    pub symbol: Option<String>,
    pub section: Option<String>,
}

pub(super) struct Layout<'a> {
    headers: Headers<'a>,
    sections: Sections<'a>,
    symbols: Symbols<'a>,
    frames: Frames,
    go: Option<go::Table>,
}

impl<'a> Layout<'a> {
    pub fn new(headers: Headers<'a>) -> Self {
        let sections = headers.file.sections(Le, headers.data).ok();
        let sections = sections
            .filter(|all| SECTIONS.check(all.len()).is_ok())
            .unwrap_or_default();
        Self {
            symbols: Symbols::read(&headers, &sections),
            go: go::find(&sections),
            headers,
            sections,
            frames: Frames::default(),
        }
    }

    /// The link-time address of the file page at this offset.
    pub fn page_address(&self, offset: u64) -> Option<u64> {
        let loads = self.headers.segments_of(elf::PT_LOAD).filter(|load| {
            let (start, size) = load.file_range(Le);
            (start - start % PAGE..start.saturating_add(size)).contains(&offset)
        });
        let load = loads.max_by_key(|load| is_executable(load))?;
        let distance = load.p_vaddr(Le).wrapping_sub(load.p_offset(Le));
        Some(offset.wrapping_add(distance))
    }

    /// Whether another address may be looked up after this many. Each takes a pass over the headers.
    pub fn may_place(&self, earlier: usize) -> bool {
        let headers = self.headers.segments.len() + self.sections.len();
        ((earlier * headers) as u64) < CONSULTED_HEADERS
    }

    /// `bias` is what the finding's address, and those of the result, add to the file's.
    pub fn place(&self, finding: &Finding, bias: u64) -> Place {
        let (vaddr, offset) = (finding.vaddr.wrapping_sub(bias), finding.offset);
        let holds = |(start, size): (u64, u64)| offset.wrapping_sub(start) < size;
        let mut sections = self.sections.iter();
        let section =
            sections.find(|s| has_flag(s, elf::SHF_ALLOC) && s.file_range(Le).is_some_and(holds));
        let segment = self.headers.load_at(vaddr).filter(|s| is_executable(s));
        let mut loads = self.headers.segments_of(elf::PT_LOAD);
        let span = |start: u64, size| start..start.saturating_add(size);

        let (contents, symbol) = match (segment, section) {
            (None, _) if loads.any(|load| holds(load.file_range(Le))) => (Contents::Data, None),
            (None, _) => (Contents::Padding, None),
            (Some(_), Some(section)) if has_flag(section, elf::SHF_EXECINSTR) => {
                self.in_code(vaddr, span(section.sh_addr(Le), section.sh_size(Le)), true)
            }
            (Some(_), Some(_)) => {
                let symbol = self.symbols.covering(vaddr);
                (Contents::Data, symbol.and_then(|s| self.symbols.name(s)))
            }
            (Some(_), None) if self.is_header(offset) => (Contents::Data, None),
            (Some(_), None) if self.sections.iter().any(|s| has_flag(s, elf::SHF_ALLOC)) => {
                (Contents::Padding, None)
            }
            (Some(load), None) => {
                self.in_code(vaddr, span(load.p_vaddr(Le), load.p_filesz(Le)), false)
            }
        };
        Place {
            contents: contents.moved_by(bias),
            symbol,
            section: section.and_then(|section| self.name_of(section)),
        }
    }

    fn is_header(&self, offset: u64) -> bool {
        let table_size = size_of_val(self.headers.segments) as u64;
        offset < size_of_val(self.headers.file) as u64
            || offset.wrapping_sub(self.headers.file.e_phoff(Le)) < table_size
    }

    fn name_of(&self, section: &SectionHeader64<Le>) -> Option<String> {
        let name = self.sections.section_name(Le, section).ok()?;
        Some(String::from_utf8_lossy(name).into_owned())
    }

    /// `bounds` is a code section, or else a segment, which may hold data too.
    fn in_code(&self, at: u64, bounds: Range<u64>, is_section: bool) -> (Contents, Option<String>) {
        if let Some(symbol) = self.symbols.covering(at) {
            let contents = match symbol.is_data {
                true => Contents::Data,
                false => Contents::Function(symbol.range.clone()),
            };
            return (contents, self.symbols.name(symbol));
        }
        if let Some((range, name)) = self
            .go
            .and_then(|go| go::function_at(&self.headers, go, at))
        {
            return (Contents::Function(range), Some(symbols::readable(name)));
        }
        let (frame, next_frame) = self.frames.around(&self.headers, &self.sections, at);
        let (previous, next) = self.symbols.around(at);
        let label_from = |start| previous.filter(|s| s.range.is_empty() && s.range.start >= start);
        let name = |label: Option<_>| label.and_then(|label| self.symbols.name(label));
        if let Some(frame) = frame.as_ref().filter(|frame| frame.contains(&at)) {
            let contents = Contents::Function(frame.clone());
            return (contents, name(label_from(frame.start)));
        }

        let entry = self.headers.file.e_entry(Le);
        let last_end = frame.map(|f| f.end).max(previous.map(|s| s.range.end));
        let last_end = last_end.filter(|&end| end >= bounds.start);
        let start = [last_end, Some(entry).filter(|&entry| entry <= at)];
        let start = start.into_iter().flatten().fold(bounds.start, u64::max);
        let end = [
            next_frame,
            next.map(|symbol| symbol.range.start),
            Some(entry).filter(|&entry| entry > at),
        ];
        let end = end.into_iter().flatten().fold(bounds.end, u64::min);
        let label = label_from(start);
        let contents = if label.is_some_and(|label| label.is_data) {
            Contents::Data
        } else if is_section || start == entry {
            Contents::Unmarked {
                range: start..end,
                follows_function: last_end == Some(start) && label.is_none() && start != entry,
            }
        } else {
            Contents::Unknown
        };
        (contents, name(label))
    }
}

impl Contents {
    fn moved_by(mut self, bias: u64) -> Self {
        if let Self::Function(range) | Self::Unmarked { range, .. } = &mut self {
            *range = range.start.wrapping_add(bias)..range.end.wrapping_add(bias);
        }
        self
    }
}

fn is_executable(segment: &ProgramHeader64<Le>) -> bool {
    segment.p_flags(Le) & elf::PF_X != 0
}
