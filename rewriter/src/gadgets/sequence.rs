//! Finds the sequences in what the loader maps executable: whole pages, across adjacent mappings.

use std::ops::Range;

use harden_elf::{Image, PAGE_SIZE, Vaddr};

use super::{Class, Error, Fix, Kind, Remedy};

pub(super) const LEN: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Sequence {
    pub at: Vaddr,
    pub kind: Kind,
}

impl Sequence {
    pub fn range(&self) -> Range<Vaddr> {
        self.at..self.at + LEN as u64
    }

    pub fn bytes(&self) -> impl Iterator<Item = Vaddr> + use<> {
        (self.at.0..self.range().end.0).map(Vaddr)
    }

    /// The stretch that holds a gate's set-up and check, whose shape a verifier relies on.
    pub fn surroundings(&self) -> Range<Vaddr> {
        Vaddr(self.at.0.saturating_sub(16))..self.at + 32
    }

    pub fn fix(&self, class: Class, remedy: Remedy) -> Fix {
        Fix {
            vaddr: self.at,
            kind: self.kind,
            class,
            remedy,
        }
    }

    pub fn refuse(&self, image: &Image, cause: impl Into<String>) -> Error {
        Error::Refused {
            path: image.path().to_owned(),
            vaddr: self.at,
            kind: self.kind,
            cause: cause.into(),
        }
    }
}

/// Prefixes do not matter, since a jump can land after them.
pub(super) fn kind_of(bytes: &[u8]) -> Option<Kind> {
    match *bytes {
        [0x0f, 0x01, 0xef, ..] => Some(Kind::Wrpkru),
        [0x0f, 0xae, modrm, ..] if modrm >> 6 != 3 && (modrm >> 3) & 7 == 5 => Some(Kind::Xrstor),
        _ => None,
    }
}

/// Sorted by address.
pub(super) fn find(image: &Image) -> Vec<Sequence> {
    let mappings = mappings(image);
    let byte = |at: u64| {
        mappings
            .iter()
            .rev()
            .find_map(|(start, bytes)| bytes.get(at.checked_sub(*start)? as usize))
    };
    let mut found = Vec::new();
    for &(start, bytes) in &mappings {
        let inner = [[0x0f, 0x01], [0x0f, 0xae]]
            .iter()
            .flat_map(|opening| memchr::memmem::find_iter(bytes, opening));
        for offset in inner.chain(bytes.len().checked_sub(1)) {
            let at = start + offset as u64;
            let own = bytes[offset..].iter().take(LEN);
            let next = (start + bytes.len() as u64..).map_while(byte);
            let window: Vec<u8> = own.chain(next).take(LEN).copied().collect();
            found.extend(kind_of(&window).map(|kind| Sequence {
                at: Vaddr(at),
                kind,
            }));
        }
    }
    found.sort_by_key(|sequence| sequence.at);
    found.dedup();
    found
}

fn mappings(image: &Image) -> Vec<(u64, &[u8])> {
    let file = image.bytes();
    let executable = image
        .segments()
        .iter()
        .filter(|segment| segment.is_executable());
    let mapped = executable.filter_map(|segment| {
        let lead = segment.vaddr.0 % PAGE_SIZE;
        let from = file.get(segment.offset.0.checked_sub(lead)? as usize..)?;
        let len = (lead + segment.file_size).next_multiple_of(PAGE_SIZE) as usize;
        Some((segment.vaddr.0 - lead, &from[..len.min(from.len())]))
    });
    mapped.collect()
}
