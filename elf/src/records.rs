//! The fixed-size records of an ELF file.

use harden_limits as limits;

use crate::{Cause, FileOffset, Vaddr, abi};

pub(crate) const HEADER_SIZE: usize = 64;
pub(crate) const SEGMENT_SIZE: usize = 56;
pub(crate) const SECTION_SIZE: usize = 64;
pub(crate) const SYMBOL_SIZE: usize = 24;
pub(crate) const RELA_SIZE: usize = 24;
pub(crate) const DYNAMIC_SIZE: usize = 16;

// The object crate does not define the tags of packed relocations.
pub(crate) const DT_RELRSZ: u32 = 35;
pub(crate) const DT_RELR: u32 = 36;

/// Reads a field of a record whose length the caller has checked.
fn field<const N: usize>(record: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| record[at + i])
}

pub(crate) fn u16_at(record: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(field(record, at))
}

pub(crate) fn u32_at(record: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(field(record, at))
}

pub(crate) fn u64_at(record: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(field(record, at))
}

/// Overwrites a field of a record whose length the caller has checked.
pub(crate) fn put<const N: usize>(record: &mut [u8], at: usize, field: [u8; N]) {
    record[at..at + N].copy_from_slice(&field);
}

pub(crate) fn words(values: &[u64]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect()
}

pub(crate) fn slice(bytes: &[u8], start: FileOffset, size: u64) -> Option<&[u8]> {
    bytes.get(start.0 as usize..)?.get(..size as usize)
}

/// The NUL-terminated string at `at` in a string table.
pub(crate) fn string_at(table: &[u8], at: u64) -> Option<String> {
    let text = std::ffi::CStr::from_bytes_until_nul(table.get(at as usize..)?).ok()?;
    Some(text.to_string_lossy().into_owned())
}

/// Whether the string at `at` is `text`. It reads no further than that takes.
pub(crate) fn is_string_at(table: &[u8], at: u64, text: &str) -> bool {
    let rest = table.get(at as usize..);
    let after = rest.and_then(|rest| rest.strip_prefix(text.as_bytes()));
    after.is_some_and(|after| after.first() == Some(&0))
}

/// Copies the names of a table's records, any number of which may name one long string.
pub(crate) struct Names<'a> {
    strings: &'a [u8],
    stored: u64,
    copied: u64,
}

impl<'a> Names<'a> {
    pub fn new(strings: &'a [u8], records: &[u8]) -> Self {
        Self {
            strings,
            stored: (strings.len() + records.len()) as u64,
            copied: 0,
        }
    }

    /// Sections and symbols both start with the place of their name.
    pub fn of(&mut self, record: &[u8]) -> Result<Option<String>, Cause> {
        let rest = self.strings.get(u32_at(record, 0) as usize..);
        let rest = rest.unwrap_or_default();
        let length = memchr::memchr(0, rest);
        self.copied += length.unwrap_or(rest.len()) as u64;
        limits::NAME_COPIES.check_multiple(self.copied, self.stored)?;
        limits::NAME_BYTES.check(self.copied)?;
        Ok(length.map(|length| String::from_utf8_lossy(&rest[..length]).into_owned()))
    }
}

/// A program header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// `PT_*`.
    pub kind: u32,
    /// `PF_*`.
    pub flags: u32,
    pub offset: FileOffset,
    pub vaddr: Vaddr,
    pub file_size: u64,
    pub mem_size: u64,
    pub align: u64,
}

impl Segment {
    pub(crate) fn parse(record: &[u8]) -> Self {
        Self {
            kind: u32_at(record, 0),
            flags: u32_at(record, 4),
            offset: FileOffset(u64_at(record, 8)),
            vaddr: Vaddr(u64_at(record, 16)),
            file_size: u64_at(record, 32),
            mem_size: u64_at(record, 40),
            align: u64_at(record, 48),
        }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let kind_and_flags = u64::from(self.kind) | u64::from(self.flags) << 32;
        let (offset, vaddr) = (self.offset.0, self.vaddr.0);
        words(&[
            kind_and_flags,
            offset,
            vaddr,
            vaddr,
            self.file_size,
            self.mem_size,
            self.align,
        ])
    }

    pub fn is_load(&self) -> bool {
        self.kind == abi::PT_LOAD
    }

    /// Whether the loader maps this segment executable.
    pub fn is_executable(&self) -> bool {
        self.is_load() && self.flags & abi::PF_X != 0
    }

    /// The end in memory, zero-filled part included.
    pub fn end(&self) -> Vaddr {
        self.vaddr + self.mem_size
    }

    pub fn contains(&self, address: Vaddr) -> bool {
        (self.vaddr..self.end()).contains(&address)
    }

    /// Where `len` bytes at `address` are in the file, if this segment stores all of them.
    pub(crate) fn offset_of(&self, address: Vaddr, len: u64) -> Option<FileOffset> {
        let start = address.0.checked_sub(self.vaddr.0)?;
        (start.checked_add(len)? <= self.file_size).then(|| self.offset + start)
    }
}

/// A section header. `Image::sections` keeps the null section, so positions are section indices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Section {
    pub name: String,
    /// `SHT_*`.
    pub kind: u32,
    /// `SHF_*`.
    pub flags: u64,
    pub vaddr: Vaddr,
    pub offset: FileOffset,
    pub size: u64,
    pub link: u32,
    pub info: u32,
    pub align: u64,
    pub entry_size: u64,
}

impl Section {
    pub(crate) fn parse(record: &[u8], name: String) -> Self {
        Self {
            name,
            kind: u32_at(record, 4),
            flags: u64_at(record, 8),
            vaddr: Vaddr(u64_at(record, 16)),
            offset: FileOffset(u64_at(record, 24)),
            size: u64_at(record, 32),
            link: u32_at(record, 40),
            info: u32_at(record, 44),
            align: u64_at(record, 48),
            entry_size: u64_at(record, 56),
        }
    }

    pub(crate) fn encode(&self, name: u32) -> Vec<u8> {
        let name_and_kind = u64::from(name) | u64::from(self.kind) << 32;
        let link_and_info = u64::from(self.link) | u64::from(self.info) << 32;
        words(&[
            name_and_kind,
            self.flags,
            self.vaddr.0,
            self.offset.0,
            self.size,
            link_and_info,
            self.align,
            self.entry_size,
        ])
    }

    pub fn is_allocated(&self) -> bool {
        self.flags & u64::from(abi::SHF_ALLOC) != 0
    }

    pub fn is_executable(&self) -> bool {
        self.flags & u64::from(abi::SHF_EXECINSTR) != 0
    }

    pub fn end(&self) -> Vaddr {
        self.vaddr + self.size
    }

    pub(crate) fn file_size(&self) -> u64 {
        if matches!(self.kind, abi::SHT_NOBITS | abi::SHT_NULL) {
            0
        } else {
            self.size
        }
    }
}

/// A symbol. Tables keep the null symbol, so `index` is also the position in the table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    pub index: usize,
    pub name: String,
    pub value: Vaddr,
    pub size: u64,
    /// `STT_*`.
    pub kind: u8,
    /// `STB_*`.
    pub binding: u8,
    pub defined: bool,
}

impl Symbol {
    /// `None` if a name is outside `names`.
    pub(crate) fn parse_table(table: &[u8], names: &[u8]) -> Result<Option<Vec<Self>>, Cause> {
        limits::SYMBOLS.check(table.len() / SYMBOL_SIZE)?;
        let mut names = Names::new(names, table);
        let parse = |(index, record): (usize, &[u8])| {
            Ok(names.of(record)?.map(|name| Self {
                index,
                name,
                value: Vaddr(u64_at(record, 8)),
                size: u64_at(record, 16),
                kind: record[4] & 0xf,
                binding: record[4] >> 4,
                defined: u16_at(record, 6) != abi::SHN_UNDEF,
            }))
        };
        table
            .chunks_exact(SYMBOL_SIZE)
            .enumerate()
            .map(parse)
            .collect()
    }
}

/// A relocation applied at load time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relocation {
    pub at: Vaddr,
    /// `R_X86_64_*`.
    pub kind: u32,
    /// An index into `Image::dynamic_symbols`, or 0 for none.
    pub symbol: usize,
    pub addend: i64,
    pub record: RelocationRecord,
}

/// Where a relocation is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RelocationRecord {
    /// In the RELA record at this address.
    Rela(Vaddr),
    /// In the RELR bitmap, with the addend in the relocated word.
    Packed,
}

impl Relocation {
    pub(crate) fn parse_table(table: &[u8], start: Vaddr) -> impl Iterator<Item = Self> {
        table
            .chunks_exact(RELA_SIZE)
            .enumerate()
            .map(move |(index, record)| Self {
                at: Vaddr(u64_at(record, 0)),
                kind: u32_at(record, 8),
                symbol: u32_at(record, 12) as usize,
                addend: u64_at(record, 16) as i64,
                record: RelocationRecord::Rela(start + (index * RELA_SIZE) as u64),
            })
    }
}
