//! Finds the tables that only headers point to, and that can therefore move or grow.

use std::ops::Range;

use super::{Editor, Outcome, holds_gadget, overlap, refuse};
use crate::header::{E_PHNUM, E_PHOFF};
use crate::records::{DT_RELR, DT_RELRSZ, SEGMENT_SIZE, SYMBOL_SIZE, u16_at, u32_at, u64_at};
use crate::{FileOffset, Image, Section, Segment, Vaddr, abi, note};

pub(super) const NOTE_SECTION: &str = ".note.harden";

/// Follows a program header table that has a segment to itself. `strip` misplaces a segment that
/// has no section.
pub(super) const ANCHOR_SECTION: &str = ".harden.anchor";

/// The owners of notes that tools write for other tools. A program may address its own notes.
const TOOL_NOTES: [&[u8]; 4] = [b"GNU", b"FDO", b"Go", b"harden"];

/// The tags that give a table's address, each with the tag that gives its size, if there is one.
const TAGS: [(u32, Option<u32>); 10] = [
    (abi::DT_HASH, None),
    (abi::DT_GNU_HASH, None),
    (abi::DT_SYMTAB, None),
    (abi::DT_STRTAB, Some(abi::DT_STRSZ)),
    (abi::DT_VERSYM, None),
    (abi::DT_VERDEF, None),
    (abi::DT_VERNEED, None),
    (abi::DT_RELA, Some(abi::DT_RELASZ)),
    (abi::DT_JMPREL, Some(abi::DT_PLTRELSZ)),
    (DT_RELR, Some(DT_RELRSZ)),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// The program header table.
    Headers,
    Interpreter,
    Notes,
    /// `.eh_frame_hdr`.
    FrameIndex,
    /// The table whose address is in this dynamic tag.
    Tagged(u32),
}

pub(super) struct Table {
    pub role: Role,
    /// Where the input has it. Empty for a new table.
    pub old: Range<Vaddr>,
    /// Where it is now, or `None` while it needs a place.
    pub at: Option<Vaddr>,
    pub bytes: Vec<u8>,
    pub align: u64,
    /// The section headers and program headers that describe it, or part of it.
    pub sections: Vec<usize>,
    pub segments: Vec<usize>,
}

/// Whether a tag gives the address or size of a table that the editor places.
pub(super) fn is_table_tag(tag: u32) -> bool {
    TAGS.iter()
        .any(|&(address, size)| tag == address || Some(tag) == size)
}

impl Editor<'_> {
    /// Takes every movable table out of memory, until `place_tables` finds it a place again.
    pub(super) fn lift_tables(&mut self) -> Outcome {
        let candidates = candidates(self.image);
        harden_limits::MOVED_TABLES.check(candidates.len())?;
        for (role, old, align) in &candidates {
            let alone = candidates
                .iter()
                .filter(|other| overlap(&other.1, old))
                .count()
                == 1;
            if let Some(table) = self.movable(*role, old, *align).filter(|_| alone) {
                self.memory.bytes_mut(old.start, table.bytes.len())?.fill(0);
                self.tables.push(table);
            }
        }
        self.tables.sort_by_key(|table| table.old.start);
        if self.table(Role::Headers).is_none() {
            let segments =
                (0..self.segments.len()).filter(|&i| self.segments[i].kind == abi::PT_PHDR);
            self.tables.push(Table {
                segments: segments.collect(),
                ..Table::new(Role::Headers, Vec::new(), 8)
            });
        }
        self.drop_header_segment();
        self.trim_last_segment();
        Ok(())
    }

    fn movable(&self, role: Role, old: &Range<Vaddr>, align: u64) -> Option<Table> {
        let bytes = self
            .image
            .read(old.start, (old.end - old.start) as usize)
            .filter(|b| !b.is_empty())?;
        let inside = |start: Vaddr, size: u64| old.contains(&start) && size <= old.end - start;
        let mut sections = self.sections.overlapping(old);
        // With packed relocations `.rela.dyn` may be empty, and must not end up inside a table.
        sections.extend(self.sections.entries.iter().position(|entry| {
            let header = &entry.header;
            header.kind == abi::SHT_RELA && header.size == 0 && header.vaddr == old.start
        }));
        let headers = || {
            sections
                .iter()
                .map(|&index| &self.sections.entries[index].header)
        };
        let described = headers().all(|s| inside(s.vaddr, s.size))
            && (role == Role::Headers || !self.sections.present || !sections.is_empty());
        let movable = match role {
            Role::FrameIndex => self.frame_index.is_some(),
            Role::Notes if !sections.is_empty() && headers().all(|s| s.name == NOTE_SECTION) => {
                true
            }
            Role::Notes => note::parse(bytes, align)
                .all(|note| note.is_version() || TOOL_NOTES.contains(&note.owner)),
            _ => true,
        };
        if !described || !movable || is_referenced(self.image, old) {
            return None;
        }
        let describes = |s: &Segment| s.file_size > 0 && inside(s.vaddr, s.file_size);
        Some(Table {
            old: old.clone(),
            at: Some(old.start),
            segments: (0..self.segments.len())
                .filter(|&i| describes(&self.segments[i]))
                .collect(),
            align: headers()
                .map(|s| s.align)
                .max()
                .filter(|a| a.is_power_of_two() && *a <= 64)
                .unwrap_or(align),
            sections,
            ..Table::new(role, bytes.to_vec(), align)
        })
    }

    /// Removes the segment that an earlier edit made for the program headers alone.
    fn drop_header_segment(&mut self) {
        let Some(anchor) = self.sections.named(ANCHOR_SECTION) else {
            return;
        };
        let anchor = &self.sections.entries[anchor].header;
        let Some(headers) = self
            .tables
            .iter_mut()
            .find(|t| t.role == Role::Headers && t.old.end == anchor.vaddr)
        else {
            return;
        };
        let own = self
            .memory
            .loads
            .iter()
            .position(|load| load.vaddr == headers.old.start && load.end() == anchor.end());
        if let Some(index @ 1..) = own {
            self.memory.loads.remove(index);
            headers.at = None;
        }
    }

    /// Frees the tables that an earlier edit left at the very end, so that they move up past new
    /// sections and leave no dead copy behind.
    fn trim_last_segment(&mut self) {
        let index = self.memory.loads.len() - 1;
        let load = &mut self.memory.loads[index];
        if index == 0 || !load.is_plain() {
            return;
        }
        for table in self.tables.iter_mut().rev().filter(|t| t.at.is_some()) {
            if table.role == Role::Headers
                || !load.stores(&table.old)
                || !is_padding(self.image, table.old.end..load.end())
            {
                break;
            }
            load.resize_to(table.old.start);
            table.at = None;
        }
        if load.bytes.is_empty() {
            self.memory.loads.pop();
        }
    }

    pub(super) fn table(&mut self, role: Role) -> Option<&mut Table> {
        self.tables.iter_mut().find(|table| table.role == role)
    }

    /// Adds a table that has a section and a program header of its own.
    pub(super) fn add_table(&mut self, role: Role, kind: u32, section: Section, bytes: Vec<u8>) {
        let align = section.align;
        let (offset, vaddr) = (FileOffset(0), Vaddr(0));
        self.segments.push(Segment {
            kind,
            flags: abi::PF_R,
            offset,
            vaddr,
            file_size: 0,
            mem_size: 0,
            align,
        });
        self.tables.push(Table {
            sections: vec![self.sections.add(section)],
            segments: vec![self.segments.len() - 1],
            ..Table::new(role, bytes, align)
        });
    }

    /// Stores each table at its new address. The program headers follow once offsets are known.
    pub(super) fn write_tables(&mut self) -> Outcome {
        for table in &mut self.tables {
            let Some(at) = table.at else {
                return refuse("a table was left without an address");
            };
            if let (Role::FrameIndex, Some(index)) = (table.role, &self.frame_index) {
                let Some(bytes) = index.encode(at) else {
                    return refuse("its unwind index would be more than 2 GB from its code");
                };
                table.bytes = bytes;
            }
            self.memory
                .bytes_mut(at, table.bytes.len())?
                .copy_from_slice(&table.bytes);
        }
        self.tables
            .iter()
            .try_for_each(|table| self.check_not_gadget(table))
    }

    /// Some linkers put tables in the executable segment, where a new value could be a gadget.
    pub(super) fn check_not_gadget(&self, table: &Table) -> Outcome {
        let at = table.at.unwrap_or_default();
        let Some(load) = self
            .memory
            .loads
            .iter()
            .find(|load| load.is_executable() && load.stores(&(at..at + 1)))
        else {
            return Ok(());
        };
        let start = (at - load.vaddr) as usize;
        let end = load.bytes.len().min(start + table.bytes.len() + 2);
        if holds_gadget(&load.bytes[start.saturating_sub(2)..end]) {
            return refuse(format!(
                "the table at {at} is executable and would hold a WRPKRU or XRSTOR; relink with -z separate-code"
            ));
        }
        Ok(())
    }
}

impl Table {
    fn new(role: Role, bytes: Vec<u8>, align: u64) -> Self {
        Self {
            role,
            old: Vaddr(0)..Vaddr(0),
            at: None,
            bytes,
            align,
            sections: Vec::new(),
            segments: Vec::new(),
        }
    }

    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }
}

/// Whether a range is no more than the zeros that align one table after another.
pub(super) fn is_padding(image: &Image, range: Range<Vaddr>) -> bool {
    let size = range.end - range.start;
    size < 8
        && image
            .read(range.start, size as usize)
            .is_some_and(|bytes| bytes.iter().all(|&b| b == 0))
}

/// Whether a relocation or an export shows that the program itself uses a range.
fn is_referenced(image: &Image, range: &Range<Vaddr>) -> bool {
    let target = |r: &crate::Relocation| {
        r.kind == abi::R_X86_64_RELATIVE && range.contains(&Vaddr(r.addend as u64))
    };
    let exported = |s: &crate::Symbol| {
        s.defined && s.size > 0 && s.kind != abi::STT_TLS && range.contains(&s.value)
    };
    image
        .relocations()
        .iter()
        .any(|r| range.contains(&r.at) || target(r))
        || image.dynamic_symbols().iter().any(exported)
}

/// The role, extent and alignment of every table that the headers name.
fn candidates(image: &Image) -> Vec<(Role, Range<Vaddr>, u64)> {
    let mut found = Vec::new();
    let offset = u64_at(image.bytes(), E_PHOFF);
    let mut loads = image.segments().iter().filter(|s| s.is_load());
    if let Some(load) = loads.find(|s| s.offset.0 <= offset && offset - s.offset.0 < s.file_size) {
        let start = load.vaddr + (offset - load.offset.0);
        let size = u64::from(u16_at(image.bytes(), E_PHNUM)) * SEGMENT_SIZE as u64;
        found.push((Role::Headers, start..start + size, 8));
    }
    for segment in image.segments() {
        let (role, align) = match segment.kind {
            abi::PT_INTERP => (Role::Interpreter, 1),
            abi::PT_NOTE => (Role::Notes, if segment.align == 8 { 8 } else { 4 }),
            abi::PT_GNU_EH_FRAME => (Role::FrameIndex, 4),
            _ => continue,
        };
        found.push((
            role,
            segment.vaddr..segment.vaddr + segment.file_size,
            align,
        ));
    }
    for (tag, size_tag) in TAGS {
        let Some(at) = image.dynamic(tag).map(Vaddr) else {
            continue;
        };
        let section = image
            .sections()
            .iter()
            .find(|s| s.is_allocated() && s.vaddr == at && s.size > 0);
        let size = match (size_tag, section) {
            (Some(size_tag), _) => image.dynamic(size_tag),
            (None, Some(section)) => Some(section.size),
            (None, None) => measure(image, tag, at),
        };
        let align = if tag == abi::DT_STRTAB { 1 } else { 8 };
        found.extend(size.map(|size| (Role::Tagged(tag), at..at + size, align)));
    }
    found
}

/// The size of a table that neither a tag nor a section gives.
fn measure(image: &Image, tag: u32, at: Vaddr) -> Option<u64> {
    let word = |at: Vaddr| image.read(at, 4).map(|bytes| u64::from(u32_at(bytes, 0)));
    let symbols = image.dynamic_symbols().len() as u64;
    match tag {
        abi::DT_SYMTAB => Some(symbols * SYMBOL_SIZE as u64),
        abi::DT_VERSYM => Some(symbols * 2),
        abi::DT_HASH => Some(8 + 4 * (word(at)? + word(at + 4)?)),
        abi::DT_GNU_HASH => {
            let chains = crate::dynamic::hashed_symbols(image)?.checked_sub(word(at + 4)?)?;
            Some(16 + 8 * word(at + 8)? + 4 * (word(at)? + chains))
        }
        abi::DT_VERDEF | abi::DT_VERNEED => {
            let records = crate::dynamic::version_records(image, tag, at);
            Some(records.map(|record| record.end).max()? - at)
        }
        _ => None,
    }
}
