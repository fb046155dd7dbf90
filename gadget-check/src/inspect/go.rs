//! Function names and bounds from the table that Go 1.18 and later keep for stack traces.

use std::ops::Range;

use object::read::elf::SectionHeader;
use object::{LittleEndian as Le, ReadRef, U32Bytes, U64Bytes};

use super::layout::Sections;
use crate::headers::Headers;

const MAGICS: [u32; 2] = [0xffff_fff0, 0xffff_fff1];
// Offsets of fields in the table's header.
const FUNCTION_COUNT: u64 = 8;
const TEXT_START: u64 = 24;
const NAMES: u64 = 32;
const FUNCTIONS: u64 = 64;

/// Where the table is in the file, and the address of `.text`.
#[derive(Clone, Copy)]
pub(super) struct Table {
    offset: u64,
    size: u64,
    text: Option<u64>,
}

pub(super) fn find(sections: &Sections) -> Option<Table> {
    let (mut table, mut text) = (None, None);
    for section in sections.iter() {
        match sections.section_name(Le, section) {
            Ok(b".gopclntab" | b".data.rel.ro.gopclntab") => table = table.or(Some(section)),
            Ok(b".text") => text = text.or(Some(section.sh_addr(Le))),
            _ => {}
        }
    }
    let (offset, size) = table?.file_range(Le)?;
    Some(Table { offset, size, text })
}

pub(super) fn function_at<'a>(
    headers: &Headers<'a>,
    found: Table,
    at: u64,
) -> Option<(Range<u64>, &'a [u8])> {
    let (table, size) = (found.offset, found.size);
    let data = headers.data;
    let word = |offset| Some(data.read_at::<U32Bytes<Le>>(offset).ok()?.get(Le));
    let field = |offset| {
        let value = data.read_at::<U64Bytes<Le>>(table.checked_add(offset)?);
        Some(value.ok()?.get(Le))
    };
    if !MAGICS.contains(&word(table)?) {
        return None;
    }
    let text = match field(TEXT_START)? {
        0 => found.text?,
        start => start,
    };
    // Each entry is a function's start and the place of its record. The last only marks the end.
    let functions = table.checked_add(field(FUNCTIONS)?)?;
    let count = field(FUNCTION_COUNT)?.checked_add(1)? as usize;
    let entries: &[[U32Bytes<Le>; 2]] = data.read_slice_at(functions, count).ok()?;
    let start_of = |[start, _]: &[U32Bytes<Le>; 2]| text.saturating_add(start.get(Le).into());
    let next = entries.partition_point(|entry| start_of(entry) <= at);
    let entry = &entries[next.checked_sub(1)?];
    let range = start_of(entry)..start_of(entries.get(next)?);

    let name = word(functions + u64::from(entry[1].get(Le)) + 4)?;
    let name = (table.checked_add(field(NAMES)?)?).checked_add(name.into())?;
    let name = data.read_bytes_at_until(name..table.checked_add(size)?, 0);
    Some((range, name.ok()?))
}
