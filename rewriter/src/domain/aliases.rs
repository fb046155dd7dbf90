//! The words from which code takes the addresses of masked variables.
//!
//! The loader fills in a real address, and the runtime then turns it into the alias. So originals
//! and copies make the same pointers.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use harden_analysis::plan::variables::{Field, Moved};
use harden_elf::{Access, Editor, Image, Vaddr};

use super::stubs::relative;

const WORD: u64 = 8;
/// For the stored variables, and for those that are zeros.
const SLOTS: u64 = 2;
const MOV: u8 = 0x8b;

/// What `struct mask_image` says of a file's variables.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Masked {
    /// Each with the word that is to hold the alias of its start.
    pub pages: Vec<(Range<Vaddr>, Vaddr)>,
    /// The words that point into those pages, sorted. Some may lie in them.
    pub pointers: Vec<Vaddr>,
}

#[derive(Default)]
pub struct Words {
    next: Vaddr,
    by_target: BTreeMap<Vaddr, Vaddr>,
}

impl Words {
    pub fn reserve(editor: &mut Editor, image: &Image, all: &[Moved]) -> Result<Self> {
        let masked = || all.iter().filter(|variable| variable.is_masked);
        if masked().next().is_none() {
            return Ok(Self::default());
        }
        let fields = masked().flat_map(|variable| &variable.fields);
        let count = fields
            .filter_map(|field| field.address_taken(image))
            .count() as u64;
        let size = (SLOTS + count) * WORD;
        Ok(Self {
            next: editor.add_section(".harden.aliases", Access::ReadWrite, size, WORD)?,
            by_target: BTreeMap::new(),
        })
    }

    pub fn take(&mut self) -> Vaddr {
        let word = self.next;
        self.next += WORD;
        word
    }

    /// Turns a `lea` into a load of a word that points to `target`, and returns the word.
    pub fn load(
        &mut self,
        editor: &mut Editor,
        image: &Image,
        lea: Field,
        target: Vaddr,
    ) -> Result<Vaddr> {
        let word = match self.by_target.get(&target) {
            Some(&word) => word,
            None => {
                let word = self.take();
                editor.add_pointer(word, target)?;
                self.by_target.insert(target, word);
                word
            }
        };
        let start = image.read(lea.instruction, lea.offset.into());
        let mut start = start.unwrap_or_default().to_vec();
        if let [.., opcode, _modrm] = &mut start[..] {
            *opcode = MOV;
        }
        editor.patch(lea.instruction, &relative(lea.instruction, &start, word)?)?;
        Ok(word)
    }
}
