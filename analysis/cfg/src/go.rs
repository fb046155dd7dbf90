//! Function bounds from the table that Go's runtime unwinds with, which survives `strip`.

use std::ops::Range;

use harden_elf::Image;

use crate::code::{read_i32, read_u64};

/// The table's first eight bytes on x86-64, in Go 1.18 and from Go 1.20.
const HEADERS: [u64; 2] = [0x0801_0000_ffff_fff0, 0x0801_0000_ffff_fff1];

/// Each range includes the padding after its function. Empty when the image is not Go's.
pub(crate) fn functions(image: &Image) -> Vec<Range<u64>> {
    let tables = image
        .sections()
        .iter()
        .filter(|section| section.name.ends_with(".gopclntab"));
    tables
        .filter_map(|section| parse(image, section.vaddr.0))
        .flatten()
        .collect()
}

fn parse(image: &Image, table: u64) -> Option<Vec<Range<u64>>> {
    let word = |index: u64| read_u64(image, table.checked_add(8 * index)?);
    if !HEADERS.contains(&word(0)?) {
        return None;
    }
    let (count, text, rows) = (word(1)?, word(3)?, table.checked_add(word(8)?)?);
    let entry = |row: u64| {
        let offset = read_i32(image, rows.checked_add(8 * row)?)? as u32;
        text.checked_add(offset.into())
    };
    // Zero means that the start of the text is filled in elsewhere, at run time.
    (text != 0).then(|| {
        (0..count)
            .map(|row| Some(entry(row)?..entry(row + 1)?))
            .collect()
    })?
}
