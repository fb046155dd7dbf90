//! The section headers of the file being written.
//!
//! The loader ignores them, but `strip` rebuilds a file from them and drops whatever they omit.

use std::ops::Range;

use super::{Editor, Outcome, refuse};
use crate::header::{self, E_SHSTRNDX};
use crate::records::{SYMBOL_SIZE, put, u16_at, u64_at};
use crate::{Cause, Image, Section, Vaddr, abi};

const ST_SHNDX: usize = 6;
const ST_VALUE: usize = 8;
const ST_SIZE: usize = 16;

pub(super) struct Entry {
    pub header: Section,
    /// The contents of a section that is not loaded.
    pub bytes: Vec<u8>,
    /// How far the section has moved, which its symbols must follow.
    pub shift: u64,
    /// The section that holds the rest of this one, if it was cut.
    pub rest: Option<usize>,
}

/// The input's sections, in order, and then the added ones.
pub(super) struct Sections {
    pub entries: Vec<Entry>,
    /// A file that came without section headers is written without them.
    pub present: bool,
    pub names: usize,
    original_count: usize,
}

/// The header of a loaded section that has no address or size yet.
pub(super) fn allocated(name: &str, kind: u32, flags: u32, align: u64) -> Section {
    Section {
        name: name.to_owned(),
        kind,
        flags: (abi::SHF_ALLOC | flags).into(),
        align,
        ..Section::default()
    }
}

/// Whether a section takes up addresses. `.tbss` overlaps the sections after it.
pub(super) fn occupies_memory(section: &Section) -> bool {
    let thread_local = section.flags & u64::from(abi::SHF_TLS) != 0;
    section.is_allocated() && !(thread_local && section.kind == abi::SHT_NOBITS)
}

impl Sections {
    pub fn of(image: &Image) -> Outcome<Self> {
        let count = image.sections().len();
        let names = usize::from(u16_at(image.bytes(), E_SHSTRNDX));
        if image
            .sections()
            .iter()
            .any(|s| s.kind == abi::SHT_SYMTAB_SHNDX)
            || count >= abi::SHN_LORESERVE.into()
        {
            return refuse("it has too many sections; strip it first");
        }
        if count > 0
            && image
                .sections()
                .get(names)
                .is_none_or(|s| s.kind != abi::SHT_STRTAB || s.is_allocated())
        {
            return Err(Cause::corrupt(
                "the section names are not in a string table",
            ));
        }
        let mut sections = Self {
            entries: Vec::new(),
            present: count > 0,
            names,
            original_count: count,
        };
        let mut stored = 0;
        for section in image.sections() {
            let index = sections.add(section.clone());
            if !section.is_allocated() {
                stored += section.file_size();
                if stored > image.bytes().len() as u64 {
                    return Err(Cause::corrupt("sections overlap in the file"));
                }
                sections.entries[index].bytes = header::contents(image.bytes(), section)?.to_vec();
            }
        }
        Ok(sections)
    }

    pub fn add(&mut self, header: Section) -> usize {
        self.entries.push(Entry {
            header,
            bytes: Vec::new(),
            shift: 0,
            rest: None,
        });
        self.entries.len() - 1
    }

    pub fn named(&self, name: &str) -> Option<usize> {
        self.entries
            .iter()
            .position(|entry| entry.header.name == name)
    }

    pub fn added_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut Section> {
        self.entries[self.original_count..]
            .iter_mut()
            .map(|entry| &mut entry.header)
    }

    /// The non-empty sections that take up any part of a range.
    pub fn overlapping(&self, range: &Range<Vaddr>) -> Vec<usize> {
        let overlaps = |s: &Section| {
            occupies_memory(s) && s.size > 0 && super::overlap(&(s.vaddr..s.end()), range)
        };
        (0..self.entries.len())
            .filter(|&index| overlaps(&self.entries[index].header))
            .collect()
    }

    pub fn shift(&mut self, index: usize, distance: u64) {
        let entry = &mut self.entries[index];
        entry.header.vaddr += distance;
        entry.shift = entry.shift.wrapping_add(distance);
    }

    /// Added sections go before the unloaded ones. `strip` removes some of those without updating
    /// `.dynsym`, so no loaded section's index may depend on them.
    fn final_order(&self) -> Vec<usize> {
        let loaded = |index: &usize| self.entries[*index].header.is_allocated();
        let cut = (0..self.original_count)
            .rfind(loaded)
            .map_or(1, |last| last + 1);
        let (added, unloaded): (Vec<_>, Vec<_>) =
            (self.original_count..self.entries.len()).partition(loaded);
        (0..cut)
            .chain(added)
            .chain(cut..self.original_count)
            .chain(unloaded)
            .collect()
    }

    /// Makes each symbol follow its section, or the piece of it that the symbol is in.
    fn update_symbols(&self, table: &mut [u8], new_index: &[u32], trim: bool) {
        for symbol in table.chunks_exact_mut(SYMBOL_SIZE) {
            let mut index = usize::from(u16_at(symbol, ST_SHNDX));
            let Some(entry) = self.entries.get(index).filter(|_| index != 0) else {
                continue;
            };
            let value = Vaddr(u64_at(symbol, ST_VALUE)) + entry.shift;
            while let Some(rest) = self.entries[index].rest {
                let cut = self.entries[rest].header.vaddr;
                if value < cut {
                    if trim {
                        put(
                            symbol,
                            ST_SIZE,
                            u64_at(symbol, ST_SIZE).min(cut - value).to_le_bytes(),
                        );
                    }
                    break;
                }
                index = rest;
            }
            put(symbol, ST_SHNDX, (new_index[index] as u16).to_le_bytes());
            put(symbol, ST_VALUE, value.0.to_le_bytes());
        }
    }
}

impl Editor<'_> {
    /// Puts the sections in their final order, and updates everything that holds an index.
    pub(super) fn renumber_sections(&mut self) -> Outcome {
        if !self.sections.present {
            return Ok(());
        }
        let order = self.sections.final_order();
        if order.len() >= abi::SHN_LORESERVE.into() {
            return refuse("it would have too many sections; strip it first");
        }
        let mut new_index = vec![0; order.len()];
        for (new, &old) in order.iter().enumerate() {
            new_index[old] = new as u32;
        }
        if let Some(at) = self.image.dynamic(abi::DT_SYMTAB).map(Vaddr) {
            let size = self.image.dynamic_symbols().len() * SYMBOL_SIZE;
            let mut symbols = self.original_mut(at, size)?.to_vec();
            // The size of an export matters to copy relocations, so it is kept even across a cut.
            self.sections
                .update_symbols(&mut symbols, &new_index, false);
            self.original_mut(at, size)?.copy_from_slice(&symbols);
        }
        let sections = &mut self.sections;
        for index in 0..order.len() {
            if sections.entries[index].header.kind == abi::SHT_SYMTAB {
                let mut symbols = std::mem::take(&mut sections.entries[index].bytes);
                sections.update_symbols(&mut symbols, &new_index, true);
                sections.entries[index].bytes = symbols;
            }
        }
        let renumber =
            |index: &mut u32| *index = new_index.get(*index as usize).copied().unwrap_or(*index);
        for Entry { header, .. } in &mut sections.entries {
            renumber(&mut header.link);
            if header.kind == abi::SHT_RELA || header.flags & u64::from(abi::SHF_INFO_LINK) != 0 {
                renumber(&mut header.info);
            }
        }
        sections.names = new_index[sections.names] as usize;
        let mut entries: Vec<_> = new_index
            .into_iter()
            .zip(sections.entries.drain(..))
            .collect();
        entries.sort_by_key(|(new, _)| *new);
        sections.entries = entries.into_iter().map(|(_, entry)| entry).collect();
        Ok(())
    }
}

/// Where a string starts in a string table, appending it unless it is already there.
pub(super) fn intern(table: &mut Vec<u8>, text: &[u8]) -> Outcome<u32> {
    let wanted = [text, &[0]].concat();
    let at = memchr::memmem::find(table, &wanted).unwrap_or_else(|| {
        table.extend(&wanted);
        table.len() - wanted.len()
    });
    u32::try_from(at).or_else(|_| refuse("a string table is limited to 4 GB"))
}
