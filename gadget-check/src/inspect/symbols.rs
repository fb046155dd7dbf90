//! Symbols by address, and their names as a programmer wrote them.

use std::ops::Range;

use object::LittleEndian as Le;
use object::elf::{self, FileHeader64};
use object::read::elf::{Sym, SymbolTable};

use super::layout::Sections;
use crate::headers::Headers;
use crate::source::Tables;

/// Symbols can nest, so the one that covers an address is not always the last to start before it.
const DEEPEST_NESTING: usize = 64;
/// A template's name can take pages, and a crafted one can expand without end.
const LONGEST_NAME: usize = 512;

pub(super) struct Symbol {
    /// Empty for a label.
    pub range: Range<u64>,
    pub is_data: bool,
    name: u32,
}

pub(super) struct Symbols<'a> {
    table: SymbolTable<'a, FileHeader64<Le>, &'a Tables<'a>>,
    sorted: Vec<Symbol>,
}

impl<'a> Symbols<'a> {
    pub fn read(headers: &Headers<'a>, sections: &Sections<'a>) -> Self {
        let table = [elf::SHT_SYMTAB, elf::SHT_DYNSYM]
            .into_iter()
            .filter_map(|kind| sections.symbols(Le, headers.data, kind).ok())
            .find(|table| !table.is_empty())
            .unwrap_or_default();
        let places = table.iter().filter(|symbol| {
            !matches!(symbol.st_shndx(Le), elf::SHN_UNDEF | elf::SHN_ABS)
                && !matches!(symbol.st_type(), elf::STT_SECTION | elf::STT_TLS)
        });
        let mut sorted: Vec<_> = places
            .map(|symbol| {
                let start = symbol.st_value(Le);
                Symbol {
                    range: start..start.saturating_add(symbol.st_size(Le)),
                    is_data: symbol.st_type() == elf::STT_OBJECT,
                    name: symbol.st_name(Le),
                }
            })
            .collect();
        sorted.sort_unstable_by_key(|symbol| (symbol.range.start, symbol.range.end));
        Self { table, sorted }
    }

    fn split(&self, at: u64) -> (&[Symbol], &[Symbol]) {
        (self.sorted).split_at(self.sorted.partition_point(|s| s.range.start <= at))
    }

    pub fn covering(&self, at: u64) -> Option<&Symbol> {
        let mut nearby = self.split(at).0.iter().rev().take(DEEPEST_NESTING);
        nearby.find(|symbol| symbol.range.contains(&at))
    }

    /// The last symbol that starts at or before this address, and the first after it.
    pub fn around(&self, at: u64) -> (Option<&Symbol>, Option<&Symbol>) {
        let (earlier, later) = self.split(at);
        (earlier.last(), later.first())
    }

    /// Of several names for one place, the shortest: their order changes from link to link.
    pub fn name(&self, symbol: &Symbol) -> Option<String> {
        let nearby = self.split(symbol.range.start).0.iter().rev();
        (nearby.take(DEEPEST_NESTING))
            .filter(|alias| alias.range == symbol.range)
            .filter_map(|alias| self.table.strings().get(alias.name).ok())
            .filter(|name| !name.is_empty())
            .min_by_key(|name| (name.len(), *name))
            .map(readable)
    }
}

pub(super) fn readable(name: &[u8]) -> String {
    use std::fmt::Write;

    let mangled = String::from_utf8_lossy(name);
    let mut out = Bounded(String::new());
    // Running out of room is an error, which stops a demangler.
    let _ = if let Ok(rust) = rustc_demangle::try_demangle(&mangled) {
        write!(out, "{rust:#}")
    } else if let Some(Ok(cpp)) = (name.starts_with(b"_Z")).then(|| cpp_demangle::Symbol::new(name))
    {
        cpp.structured_demangle(&mut out, &cpp_demangle::DemangleOptions::new())
    } else {
        Ok(())
    };
    if out.0.is_empty() {
        let _ = out.write_str(&mangled);
    }
    out.0
}

struct Bounded(String);

impl std::fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        for character in text.chars() {
            if self.0.len() >= LONGEST_NAME {
                return Err(std::fmt::Error);
            }
            self.0.push(character);
        }
        Ok(())
    }
}
