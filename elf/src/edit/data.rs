//! Moves data, with the relocations that fill it in.

use std::ops::Range;

use super::sections::allocated;
use super::tables::Role;
use super::{Editor, Outcome, check_name, refuse};
use crate::records::{DT_RELR, DT_RELRSZ, RELA_SIZE, put, words};
use crate::{Error, PAGE_SIZE, RelocationRecord, Section, Vaddr, abi};

/// How many words one bitmap of packed relocations covers.
const BITMAP_WORDS: u64 = 63;

impl Editor<'_> {
    /// Adds whole, writable pages of zeros that take no room in the file, and cannot be patched.
    pub fn add_zero_pages(&mut self, name: &str, size: u64) -> Result<Vaddr, Error> {
        self.attempt(|editor| {
            check_name(name)?;
            let vaddr = editor.memory.allocate_zeros(size)?;
            editor.sections.add(Section {
                vaddr,
                size,
                ..allocated(name, abi::SHT_NOBITS, abi::SHF_WRITE, PAGE_SIZE)
            });
            Ok(vaddr)
        })
    }

    /// Makes a word of an added section point to `target`, wherever the file is loaded.
    pub fn add_pointer(&mut self, at: Vaddr, target: Vaddr) -> Result<(), Error> {
        self.patch(at, &target.0.to_le_bytes())?;
        if !self.image.is_position_independent() {
            return Ok(());
        }
        self.attempt(|editor| {
            let Some(table) = editor.table(Role::Tagged(abi::DT_RELA)) else {
                return refuse("it has no table of relocations that can grow; relink it");
            };
            (table.bytes).extend(words(&[at.0, abi::R_X86_64_RELATIVE.into(), target.0]));
            let size = table.size();
            editor.update_dynamic(abi::DT_RELASZ, size);
            Ok(())
        })
    }

    /// Moves bytes of the input, as patched so far, to an added section, and leaves zeros behind.
    ///
    /// What points at them is the caller's to change.
    pub fn move_data(&mut self, from: Range<Vaddr>, to: Vaddr) -> Result<(), Error> {
        self.attempt(|editor| editor.relocate(from, to))
    }

    pub(super) fn relocate(&mut self, from: Range<Vaddr>, to: Vaddr) -> Outcome {
        let stored = self.image.read_to_end(from.start).map_or(0, <[u8]>::len);
        let size = stored.min((from.end - from.start) as usize);
        if size > 0 {
            let old = self.original_mut(from.start, size)?;
            let bytes = old.to_vec();
            old.fill(0);
            self.memory.bytes_mut(to, size)?.copy_from_slice(&bytes);
        }
        let follow = |at: Vaddr| match from.contains(&at) {
            true => to + (at - from.start),
            false => at,
        };
        let mut has_packed = false;
        for relocation in (self.image.relocations().iter()).filter(|r| from.contains(&r.at)) {
            match relocation.record {
                RelocationRecord::Rela(record) => {
                    let at = follow(relocation.at).0.to_le_bytes();
                    put(self.original_mut(record, RELA_SIZE)?, 0, at);
                }
                RelocationRecord::Packed => has_packed = true,
            }
        }
        if has_packed {
            let Some(table) = self.table(Role::Tagged(DT_RELR)) else {
                return refuse("its packed relocations overlap other data, so they cannot grow");
            };
            table.bytes = pack(crate::dynamic::unpack(&table.bytes).map(follow).collect());
            let size = table.size();
            self.update_dynamic(DT_RELRSZ, size);
        }
        Ok(())
    }
}

fn pack(mut places: Vec<Vaddr>) -> Vec<u8> {
    places.sort_unstable();
    let mut places = places.into_iter().peekable();
    let mut table = Vec::new();
    while let Some(first) = places.next() {
        table.push(first.0);
        let mut next = first + 8;
        loop {
            let fits = |&at: &Vaddr| at - next < 8 * BITMAP_WORDS && (at - next) % 8 == 0;
            let covered = std::iter::from_fn(|| places.next_if(fits));
            let bitmap = covered.fold(0, |bits, at| bits | 1 << ((at - next) / 8));
            if bitmap == 0 {
                break;
            }
            table.push(bitmap << 1 | 1);
            next += 8 * BITMAP_WORDS;
        }
    }
    words(&table)
}
