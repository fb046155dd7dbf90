//! The format of ELF notes.

use crate::records::u32_at;

const HEADER: usize = 12;

/// A note of this type has no description, and free text in place of an owner.
pub(crate) const NT_VERSION: u32 = 1;

pub(crate) struct Note<'a> {
    pub owner: &'a [u8],
    pub kind: u32,
    pub description: &'a [u8],
}

impl Note<'_> {
    pub fn is_version(&self) -> bool {
        self.kind == NT_VERSION && self.description.is_empty()
    }
}

/// The notes of a segment aligned to `align`, up to the first damaged one.
pub(crate) fn parse(mut notes: &[u8], align: u64) -> impl Iterator<Item = Note<'_>> {
    let align = if align == 8 { 8 } else { 4 };
    std::iter::from_fn(move || {
        let header = notes.get(..HEADER)?;
        let name_end = HEADER + u32_at(header, 0) as usize;
        let start = name_end.next_multiple_of(align);
        let end = start + u32_at(header, 4) as usize;
        let note = Note {
            owner: notes.get(HEADER..name_end)?.split(|&b| b == 0).next()?,
            kind: u32_at(header, 8),
            description: notes.get(start..end)?,
        };
        notes = notes.get(end.next_multiple_of(align)..).unwrap_or_default();
        Some(note)
    })
}

/// A note for a segment aligned to 4.
pub(crate) fn encode(owner: &str, kind: u32, description: &[u8]) -> Option<Vec<u8>> {
    let header = [
        u32::try_from(owner.len() + 1).ok()?,
        u32::try_from(description.len()).ok()?,
        kind,
    ];
    let mut note: Vec<u8> = header.iter().flat_map(|word| word.to_le_bytes()).collect();
    note.extend(owner.bytes());
    note.resize((note.len() + 1).next_multiple_of(4), 0);
    note.extend(description);
    note.resize(note.len().next_multiple_of(4), 0);
    Some(note)
}
