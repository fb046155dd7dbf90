//! Reads the dynamic table and what it points to, as the loader does: without section headers.

use std::ops::Range;

use harden_limits as limits;

use crate::records::{
    DT_RELR, DT_RELRSZ, DYNAMIC_SIZE, RELA_SIZE, SYMBOL_SIZE, string_at, u32_at, u64_at,
};
use crate::{Cause, Image, Relocation, RelocationRecord, Symbol, Vaddr, abi};

/// The (tag, value) pairs before the first `DT_NULL`.
pub(crate) fn entries(image: &Image) -> Result<Vec<(u64, u64)>, Cause> {
    let Some(segment) = image.segment(abi::PT_DYNAMIC) else {
        return Ok(Vec::new());
    };
    let table = read(image, segment.vaddr, segment.file_size, "the dynamic table")?;
    let entries = table
        .chunks_exact(DYNAMIC_SIZE)
        .map(|e| (u64_at(e, 0), u64_at(e, 8)));
    let entries = entries.take_while(|&(tag, _)| tag != 0);
    limits::DYNAMIC_ENTRIES.check(entries.clone().count())?;
    Ok(entries.collect())
}

fn read<'a>(image: &'a Image, at: Vaddr, size: u64, what: &str) -> Result<&'a [u8], Cause> {
    image
        .read(at, size as usize)
        .ok_or_else(|| Cause::corrupt(format!("{what} at {at} is outside the file's segments")))
}

/// The table named by a pair of tags, empty if either is absent.
fn table<'a>(
    image: &'a Image,
    address: u32,
    size: u32,
    what: &str,
) -> Result<(Vaddr, &'a [u8]), Cause> {
    match (image.dynamic(address), image.dynamic(size)) {
        (Some(at), Some(size @ 1..)) => Ok((Vaddr(at), read(image, Vaddr(at), size, what)?)),
        _ => Ok((Vaddr(0), &[])),
    }
}

pub(crate) fn string_table(image: &Image) -> Result<&[u8], Cause> {
    Ok(table(
        image,
        abi::DT_STRTAB,
        abi::DT_STRSZ,
        "the dynamic string table",
    )?
    .1)
}

/// Each name is tried in each folder, and any number of entries may share one long string.
pub(crate) fn check_strings(image: &Image) -> Result<(), Cause> {
    let (table, mut total) = (string_table(image)?, 0);
    for &(tag, at) in image.dynamic_entries() {
        let is_list = match u32::try_from(tag) {
            Ok(abi::DT_RPATH | abi::DT_RUNPATH) => true,
            Ok(abi::DT_NEEDED | abi::DT_SONAME | abi::DT_FILTER | abi::DT_AUXILIARY) => false,
            _ => continue,
        };
        let rest = table.get(at as usize..).unwrap_or_default();
        let text = &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())];
        total += text.len();
        limits::LOADER_STRINGS.check(total)?;
        match is_list {
            true => limits::SEARCH_FOLDERS.check(text.split(|&byte| byte == b':').count())?,
            false => limits::PATH.check(text.len())?,
        }
    }
    Ok(())
}

/// The string of every entry with this tag.
pub(crate) fn strings(image: &Image, tag: u32) -> Result<Vec<String>, Cause> {
    let table = string_table(image)?;
    let entries = image
        .dynamic_entries()
        .iter()
        .filter(|entry| entry.0 == u64::from(tag));
    let strings: Option<_> = entries.map(|entry| string_at(table, entry.1)).collect();
    strings
        .ok_or_else(|| Cause::corrupt("a library name or search path is outside the string table"))
}

pub(crate) fn relocations(image: &Image) -> Result<Vec<Relocation>, Cause> {
    let mut all = Vec::new();
    if image.segment(abi::PT_DYNAMIC).is_none() {
        // A static program applies its own IRELATIVE relocations, which only a section locates.
        let mut stored = 0;
        for section in image
            .sections()
            .iter()
            .filter(|s| s.kind == abi::SHT_RELA && s.is_allocated() && s.size > 0)
        {
            let table = read(image, section.vaddr, section.size, "a relocation table")?;
            stored += table.len();
            limits::RELOCATIONS.check(stored / RELA_SIZE)?;
            all.extend(Relocation::parse_table(table, section.vaddr).filter(|r| r.symbol == 0));
        }
        return Ok(all);
    }
    let (rela_at, rela) = table(image, abi::DT_RELA, abi::DT_RELASZ, "the relocation table")?;
    let (plt_at, plt) = table(
        image,
        abi::DT_JMPREL,
        abi::DT_PLTRELSZ,
        "the PLT relocation table",
    )?;
    let (_, packed) = table(image, DT_RELR, DT_RELRSZ, "the packed relocation table")?;
    // One word of that table stands for up to 63.
    let unpacked = unpack(packed).take(limits::RELOCATIONS.most as usize + 1);
    limits::RELOCATIONS.check((rela.len() + plt.len()) / RELA_SIZE + unpacked.count())?;
    all.extend(Relocation::parse_table(rela, rela_at));
    // Some linkers count the PLT's relocations in DT_RELASZ too.
    if !(rela_at..rela_at + rela.len() as u64).contains(&plt_at) {
        all.extend(Relocation::parse_table(plt, plt_at));
    }
    for at in unpack(packed) {
        all.push(Relocation {
            at,
            kind: abi::R_X86_64_RELATIVE,
            symbol: 0,
            addend: u64_at(read(image, at, 8, "a relocated word")?, 0) as i64,
            record: RelocationRecord::Packed,
        });
    }
    Ok(all)
}

/// In RELR an even word is an address, and an odd one is a bitmap of the 63 words that follow.
pub(crate) fn unpack(table: &[u8]) -> impl Iterator<Item = Vaddr> {
    let mut next = Vaddr(0);
    table.chunks_exact(8).flat_map(move |word| {
        let word = u64_at(word, 0);
        let (start, bitmap, words) = if word & 1 == 0 {
            (Vaddr(word), 1, 1)
        } else {
            (next, word >> 1, 63)
        };
        next = start + 8 * words;
        (0..words)
            .filter(move |bit| bitmap >> bit & 1 != 0)
            .map(move |bit| start + 8 * bit)
    })
}

pub(crate) fn symbols(image: &Image) -> Result<Vec<Symbol>, Cause> {
    let at = image.dynamic(abi::DT_SYMTAB).map(Vaddr);
    let referenced = image
        .relocations()
        .iter()
        .map(|r| r.symbol as u64)
        .max()
        .unwrap_or(0);
    let Some(at) = at else {
        return match referenced {
            0 => Ok(Vec::new()),
            _ => Err(Cause::corrupt(
                "relocations name symbols, but there is no symbol table",
            )),
        };
    };
    let section = image
        .sections()
        .iter()
        .find(|s| s.kind == abi::SHT_DYNSYM && s.vaddr == at);
    let count = match section {
        Some(section) => section.size / SYMBOL_SIZE as u64,
        None => hashed_symbols(image)
            .ok_or_else(|| Cause::corrupt("the symbol hash table is damaged"))?,
    };
    let size = count.max(referenced + 1).saturating_mul(SYMBOL_SIZE as u64);
    Symbol::parse_table(
        read(image, at, size, "the dynamic symbol table")?,
        string_table(image)?,
    )?
    .ok_or_else(|| Cause::corrupt("a symbol's name is outside the string table"))
}

/// No tag gives the size of the symbol table, but a hash table reaches its last export.
pub(crate) fn hashed_symbols(image: &Image) -> Option<u64> {
    let word = |at: Vaddr| image.read(at, 4).map(|bytes| u64::from(u32_at(bytes, 0)));
    if let Some(hash) = image.dynamic(abi::DT_HASH) {
        return word(Vaddr(hash) + 4);
    }
    let Some(hash) = image.dynamic(abi::DT_GNU_HASH).map(Vaddr) else {
        return Some(0);
    };
    let (bucket_count, first_hashed) = (word(hash)?, word(hash + 4)?);
    let buckets = hash + 16 + 8 * word(hash + 8)?;
    let chains = buckets + 4 * bucket_count;
    let starts = image
        .read(buckets, 4 * bucket_count as usize)?
        .chunks_exact(4);
    let mut last = starts
        .map(|start| u64::from(u32_at(start, 0)))
        .max()
        .unwrap_or(0);
    if last < first_hashed {
        return Some(first_hashed);
    }
    while word(chains + 4 * (last - first_hashed))? & 1 == 0 {
        last += 1;
        limits::SYMBOLS.check(last).ok()?;
    }
    Some(last + 1)
}

/// The records of `DT_VERDEF` or `DT_VERNEED`, at `first`.
///
/// Both are lists of records that each own a list. A record ends with the distance to the first of
/// its own, then the distance to the next record, which is 0 in the last one.
pub(crate) fn version_records(
    image: &Image,
    tag: u32,
    first: Vaddr,
) -> impl Iterator<Item = Range<Vaddr>> {
    let (outer_size, inner_size) = match tag {
        abi::DT_VERDEF => (20, 8),
        _ => (16, 16),
    };
    linked_records(image, first, outer_size).flat_map(move |outer| {
        let distance = image.read(outer + (outer_size - 8), 4);
        let own = distance.map(|word| outer + u64::from(u32_at(word, 0)));
        let inner = (own.into_iter()).flat_map(move |own| linked_records(image, own, inner_size));
        std::iter::once(outer..outer + outer_size).chain(inner.map(move |at| at..at + inner_size))
    })
}

/// Any number of records may own one long list.
pub(crate) fn check_versions(image: &Image) -> Result<(), Cause> {
    let limit = limits::VERSION_RECORDS;
    for tag in [abi::DT_VERDEF, abi::DT_VERNEED] {
        if let Some(first) = image.dynamic(tag) {
            let records = version_records(image, tag, Vaddr(first));
            limit.check(records.take(limit.most as usize + 1).count())?;
        }
    }
    Ok(())
}

/// Walks a list of version records, whose last word is the distance to the next.
pub(crate) fn linked_records(
    image: &Image,
    first: Vaddr,
    size: u64,
) -> impl Iterator<Item = Vaddr> {
    std::iter::successors(Some(first), move |&record| {
        let next = u32_at(image.read(record + (size - 4), 4)?, 0);
        (next != 0).then(|| record + u64::from(next))
    })
}
