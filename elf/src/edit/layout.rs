//! Lays segments and sections out in the file, and writes the headers that say where they went.
//!
//! Segments share file pages, which saves padding. But the loader maps whole pages, so data next to
//! code is also mapped executable. Data that would put a gadget there starts on a page of its own.

use super::memory::Load;
use super::sections::intern;
use super::tables::Role;
use super::{Editor, Outcome, holds_gadget, refuse};
use crate::header::{E_PHNUM, E_PHOFF, E_SHNUM, E_SHOFF, E_SHSTRNDX};
use crate::records::{HEADER_SIZE, SECTION_SIZE, SEGMENT_SIZE, put, u16_at, u64_at};
use crate::{FileOffset, Image, PAGE_SIZE, Segment, Vaddr, abi};

const PAGE: usize = PAGE_SIZE as usize;

#[derive(Default)]
struct File {
    bytes: Vec<u8>,
    /// The end of the last page that is mapped executable.
    executable_end: usize,
    loads: Vec<Segment>,
}

impl File {
    /// Whether putting `bytes` at `offset` leaves a gadget in a page that code shares with data.
    fn would_expose(&self, offset: usize, bytes: &[u8], executable: bool) -> bool {
        let page = offset - offset % PAGE;
        let mut before = self.bytes.get(page..).unwrap_or_default().to_vec();
        before.resize(offset - page, 0);
        // Two bytes of context catch a sequence that crosses the boundary.
        let (kept, taken) = match executable {
            true => (before.len(), 2),
            false if offset < self.executable_end => (2, self.executable_end - offset + 2),
            false => return false,
        };
        holds_gadget(
            &[
                &before[before.len().saturating_sub(kept)..],
                &bytes[..taken.min(bytes.len())],
            ]
            .concat(),
        )
    }

    fn append_at(&mut self, offset: usize, bytes: &[u8]) -> FileOffset {
        self.bytes.resize(offset, 0);
        self.bytes.extend(bytes);
        FileOffset(offset as u64)
    }

    fn append_load(&mut self, load: &Load) {
        let next_congruent = |from: usize| from + (load.vaddr.0 as usize).wrapping_sub(from) % PAGE;
        let wanted = load
            .offset
            .filter(|_| !load.bytes.is_empty())
            .map_or(0, |offset| offset.0 as usize);
        let mut offset = next_congruent(self.bytes.len().max(wanted));
        match self.loads.last() {
            // The later mapping of a shared page replaces the earlier, so both must show the same bytes.
            Some(last)
                if last.end() > load.vaddr.page_start() && last.mem_size == last.file_size =>
            {
                offset = (last.offset + (load.vaddr - last.vaddr)).0 as usize;
            }
            _ if self.would_expose(offset, &load.bytes, load.is_executable()) => {
                offset = next_congruent(self.bytes.len().next_multiple_of(PAGE));
            }
            _ => {}
        }
        let offset = self.append_at(offset, &load.bytes);
        if load.is_executable() {
            self.executable_end = self.bytes.len().next_multiple_of(PAGE);
        }
        let mut align = load.align;
        if align > PAGE_SIZE && load.vaddr.0 % align != offset.0 % align {
            // Keeping a large alignment would cost megabytes. The loader aligns the whole image to
            // the largest of any segment, so the first one can carry it.
            if let Some(first) = self
                .loads
                .first_mut()
                .filter(|first| first.vaddr.0 % align == first.offset.0 % align)
            {
                first.align = first.align.max(align);
            }
            align = PAGE_SIZE;
        }
        let file_size = load.bytes.len() as u64;
        let mem_size = file_size + load.zeros;
        self.loads.push(Segment {
            kind: abi::PT_LOAD,
            flags: load.flags,
            offset,
            vaddr: load.vaddr,
            file_size,
            mem_size,
            align,
        });
    }

    fn append_unloaded(&mut self, bytes: &[u8], align: u64) -> FileOffset {
        let offset = self
            .bytes
            .len()
            .next_multiple_of(align.clamp(1, PAGE_SIZE) as usize);
        let exposed = self.would_expose(offset, bytes, false);
        self.append_at(if exposed { self.executable_end } else { offset }, bytes)
    }

    /// Where a loaded range is. An empty one may sit at the very end of a segment.
    fn offset_of(&self, at: Vaddr, size: u64) -> Option<FileOffset> {
        let load = self
            .loads
            .iter()
            .rfind(|load| load.vaddr <= at && at <= load.end() && size <= load.end() - at)?;
        Some(load.offset + (at - load.vaddr))
    }
}

impl Editor<'_> {
    pub(super) fn write_file(&mut self) -> Outcome<Vec<u8>> {
        let mut file = File::default();
        if self.memory.loads.first().is_none_or(|first| {
            first.offset != Some(FileOffset(0)) || first.bytes.len() < HEADER_SIZE
        }) {
            file.bytes.extend(&self.image.bytes()[..HEADER_SIZE]);
        }
        for load in &self.memory.loads {
            file.append_load(load);
        }
        self.write_program_headers(&mut file)?;
        if self.sections.present {
            self.write_sections(&mut file)?;
        }
        file.append_unloaded(trailer(self.image), 1);
        Ok(file.bytes)
    }

    fn write_program_headers(&mut self, file: &mut File) -> Outcome {
        for segment in &mut self.segments {
            match file.offset_of(segment.vaddr, segment.file_size.min(1)) {
                _ if segment.mem_size == 0 && segment.file_size == 0 => {}
                Some(offset) => segment.offset = offset,
                None if segment.file_size == 0 => {}
                None => {
                    return refuse(format!(
                        "its program header of type {:#x} describes bytes that are not loaded",
                        segment.kind
                    ));
                }
            }
        }
        let (early, late): (Vec<&Segment>, Vec<_>) = self
            .segments
            .iter()
            .partition(|s| matches!(s.kind, abi::PT_PHDR | abi::PT_INTERP));
        let mut bytes: Vec<u8> = early
            .into_iter()
            .chain(&file.loads)
            .chain(late)
            .flat_map(Segment::encode)
            .collect();
        let table = self
            .tables
            .iter()
            .find(|table| table.role == Role::Headers && table.bytes.len() >= bytes.len());
        let place = table
            .and_then(|table| Some((table, table.at?, file.offset_of(table.at?, table.size())?)));
        let Some((table, at, offset)) = place else {
            return refuse("there is no room for its program headers");
        };
        // Slots that were reserved and not needed become `PT_NULL`.
        bytes.resize(table.bytes.len(), 0);
        let count = bytes.len() / SEGMENT_SIZE;
        if harden_limits::SEGMENTS.check(count).is_err() {
            return refuse("it would have too many segments");
        }
        self.memory
            .bytes_mut(at, bytes.len())?
            .copy_from_slice(&bytes);
        self.check_not_gadget(table)?;
        file.bytes[offset.0 as usize..][..bytes.len()].copy_from_slice(&bytes);
        put(&mut file.bytes, E_PHOFF, offset.0.to_le_bytes());
        put(&mut file.bytes, E_PHNUM, (count as u16).to_le_bytes());
        Ok(())
    }

    fn write_sections(&mut self, file: &mut File) -> Outcome {
        let sections = &mut self.sections;
        let mut names = std::mem::take(&mut sections.entries[sections.names].bytes);
        let offsets = sections
            .entries
            .iter()
            .map(|entry| intern(&mut names, entry.header.name.as_bytes()));
        let name_offsets = offsets.collect::<Outcome<Vec<_>>>()?;
        sections.entries[sections.names].bytes = names;

        let mut table = Vec::new();
        for (entry, name) in sections.entries.iter_mut().zip(name_offsets) {
            let header = &mut entry.header;
            if header.is_allocated() {
                let stored = header.file_size();
                let occupied = if super::sections::occupies_memory(header) {
                    header.size
                } else {
                    0
                };
                match file.offset_of(header.vaddr, occupied) {
                    // The offset of `.bss` says where it would start, which is where the data ends.
                    Some(offset) => {
                        header.offset = if stored == 0 {
                            offset.min(stored_end(file, header.vaddr, header.flags))
                        } else {
                            offset
                        }
                    }
                    None if stored == 0 => {}
                    None => {
                        return refuse(format!(
                            "its section {} is in no segment",
                            crate::printable(&header.name)
                        ));
                    }
                }
            } else if header.file_size() > 0 || !entry.bytes.is_empty() {
                header.offset = file.append_unloaded(&entry.bytes, header.align);
                header.size = entry.bytes.len() as u64;
            } else if header.kind != abi::SHT_NULL {
                header.offset = FileOffset(file.bytes.len() as u64);
            }
            table.extend(header.encode(name));
        }
        let offset = file.append_unloaded(&table, 8);
        put(&mut file.bytes, E_SHOFF, offset.0.to_le_bytes());
        put(
            &mut file.bytes,
            E_SHNUM,
            (sections.entries.len() as u16).to_le_bytes(),
        );
        put(
            &mut file.bytes,
            E_SHSTRNDX,
            (sections.names as u16).to_le_bytes(),
        );
        Ok(())
    }
}

/// The end in the file of the segment around an address. Thread-local zeros are not part of it.
fn stored_end(file: &File, at: Vaddr, flags: u64) -> FileOffset {
    let load = file
        .loads
        .iter()
        .rfind(|load| load.vaddr <= at)
        .filter(|_| flags & u64::from(abi::SHF_TLS) == 0);
    load.map_or(FileOffset(u64::MAX), |load| load.offset + load.file_size)
}

/// Bytes after everything that the headers describe, such as an appended archive or signature.
fn trailer(image: &Image) -> &[u8] {
    let bytes = image.bytes();
    let segments = image
        .segments()
        .iter()
        .filter(|s| s.file_size > 0 && s.kind != abi::PT_NULL)
        .map(|s| s.offset + s.file_size);
    let sections = image
        .sections()
        .iter()
        .filter(|s| s.file_size() > 0)
        .map(|s| s.offset + s.size);
    let tables = [
        FileOffset(u64_at(bytes, E_PHOFF))
            + u64::from(u16_at(bytes, E_PHNUM)) * SEGMENT_SIZE as u64,
        FileOffset(u64_at(bytes, E_SHOFF)) + (image.sections().len() * SECTION_SIZE) as u64,
    ];
    let end = segments
        .chain(sections)
        .chain(tables)
        .max()
        .unwrap_or_default();
    bytes.get(end.0 as usize..).unwrap_or_default()
}
