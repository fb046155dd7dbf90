//! Function bounds from the table that Go's runtime unwinds with, which survives `strip`.

use std::ops::Range;

use harden_elf::{Image, Vaddr, abi};

use crate::code::{read, read_i32, read_u64};

/// The table's first eight bytes on x86-64, in Go 1.18 and from Go 1.20.
const HEADERS: [u64; 2] = [0x0801_0000_ffff_fff0, 0x0801_0000_ffff_fff1];

// Positions, in words, in the table's header and in the runtime's `moduledata`.
const HEADER_COUNT: u64 = 1;
const HEADER_ROWS: u64 = 8;
const HEADER_NAMES: u64 = 4;
const MODULE_NAMES: u64 = 1;
const MODULE_TEXT: u64 = 22;

/// Each range includes the padding after its function. Empty when the image is not Go's.
pub(crate) fn functions(image: &Image) -> Vec<Range<u64>> {
    let is_go = |name: &str| name.ends_with(".gopclntab") || name.starts_with(".go.");
    let sections = image.sections();
    if !sections.is_empty() && !sections.iter().any(|section| is_go(&section.name)) {
        return Vec::new();
    }
    // `moduledata` is writable, and starts with a pointer to the table.
    let writable = image
        .segments()
        .iter()
        .filter(|s| s.is_load() && s.flags & abi::PF_W != 0);
    let mut modules = writable.flat_map(|segment| {
        let stored = read(image, segment.vaddr.0, segment.file_size).map_or(0, <[u8]>::len);
        (segment.vaddr.0.next_multiple_of(8)..(segment.vaddr + stored as u64).0).step_by(8)
    });
    modules
        .find_map(|module| parse(image, module))
        .unwrap_or_default()
}

fn parse(image: &Image, module: u64) -> Option<Vec<Range<u64>>> {
    let word = |base: u64, index: u64| read_u64(image, (Vaddr(base) + 8 * index).0);
    let table = word(module, 0)?;
    if !HEADERS.contains(&word(table, 0)?)
        || word(module, MODULE_NAMES)? != table.checked_add(word(table, HEADER_NAMES)?)?
    {
        return None;
    }
    let text = word(module, MODULE_TEXT)?;
    let rows = table.checked_add(word(table, HEADER_ROWS)?)?;
    let entry = |row: u64| {
        let offset = read_i32(image, rows.checked_add(8 * row)?)? as u32;
        text.checked_add(offset.into())
    };
    let count = word(table, HEADER_COUNT)?;
    // Many words may lead here, so a count that is too large must fail before the rows are read.
    read(image, rows, count.checked_mul(8)?.checked_add(4)?)?;
    (0..count)
        .map(|row| Some(entry(row)?..entry(row + 1)?))
        .collect()
}
