//! The format of ELF notes.

use crate::records::u32_at;

const HEADER: usize = 12;

/// The description of the first matching note in a run of notes aligned to `align`.
pub(crate) fn find<'a>(
    mut notes: &'a [u8],
    align: u64,
    owner: &str,
    kind: u32,
) -> Option<&'a [u8]> {
    let align = if align == 8 { 8 } else { 4 };
    loop {
        let header = notes.get(..HEADER)?;
        let name_end = HEADER + u32_at(header, 0) as usize;
        let start = name_end.next_multiple_of(align);
        let end = start + u32_at(header, 4) as usize;
        let name = notes.get(HEADER..name_end)?;
        if u32_at(header, 8) == kind && name.strip_suffix(&[0]) == Some(owner.as_bytes()) {
            return notes.get(start..end);
        }
        notes = notes.get(end.next_multiple_of(align)..)?;
    }
}
