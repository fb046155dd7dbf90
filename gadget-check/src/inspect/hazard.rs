//! What lets a program run bytes that no scan of it has seen.

use object::LittleEndian as Le;
use object::ReadRef;
use object::elf::{self, Dyn64};
use object::read::elf::{Dyn, ProgramHeader};
use serde::{Serialize, Serializer};

use crate::Error;
use crate::headers::Headers;

/// Dynamic entries are read this many at a time, up to the one that ends them.
const ENTRIES_PER_READ: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HazardKind {
    ExecutableStack,
    WritableCode,
    TextRelocations,
}

impl HazardKind {
    pub const ALL: [Self; 3] = [
        Self::ExecutableStack,
        Self::WritableCode,
        Self::TextRelocations,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::ExecutableStack => "executable-stack",
            Self::WritableCode => "writable-code",
            Self::TextRelocations => "text-relocations",
        }
    }
}

impl Serialize for HazardKind {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(self.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Hazard {
    pub kind: HazardKind,
    /// The start of the segment or mapping concerned, if there is one.
    pub vaddr: Option<u64>,
}

pub(super) fn of(headers: &Headers) -> Result<Vec<Hazard>, Error> {
    let mut hazards = Vec::new();
    let mut add = |kind, vaddr| hazards.push(Hazard { kind, vaddr });
    if has_executable_stack(headers) {
        add(HazardKind::ExecutableStack, None);
    }
    let both = elf::PF_W | elf::PF_X;
    for load in headers.segments_of(elf::PT_LOAD) {
        if load.p_flags(Le) & both == both && load.p_memsz(Le) > 0 {
            add(HazardKind::WritableCode, Some(load.p_vaddr(Le)));
        }
    }
    if has_text_relocations(headers)? {
        add(HazardKind::TextRelocations, None);
    }
    Ok(hazards)
}

/// For a file that does not say, the kernel keeps the stack closed, but ld.so opens it.
fn has_executable_stack(headers: &Headers) -> bool {
    match headers.segments_of(elf::PT_GNU_STACK).last() {
        Some(stack) => stack.p_flags(Le) & elf::PF_X != 0,
        None => headers.segments_of(elf::PT_DYNAMIC).next().is_some(),
    }
}

/// Like ld.so, this finds the dynamic entries by their address and reads up to their end mark.
fn has_text_relocations(headers: &Headers) -> Result<bool, Error> {
    let dynamic = headers.segments_of(elf::PT_DYNAMIC);
    let Some(dynamic) = dynamic.filter(|segment| segment.p_filesz(Le) > 0).last() else {
        return Ok(false);
    };
    let vaddr = dynamic.p_vaddr(Le);
    let bad = || Error::BadSegment {
        vaddr,
        problem: "should hold the dynamic entries, but is not in the file",
    };
    let load = headers.load_at(vaddr).ok_or_else(bad)?;
    let start = headers.offset_of(vaddr).ok_or_else(bad)?;
    let entry_size = size_of::<Dyn64<Le>>() as u64;
    let count = (load.p_filesz(Le) - vaddr.wrapping_sub(load.p_vaddr(Le))) / entry_size;
    for first in (0..count).step_by(ENTRIES_PER_READ as usize) {
        harden_limits::DYNAMIC_ENTRIES.check(first)?;
        let length = (count - first).min(ENTRIES_PER_READ) as usize;
        let entries = (headers.data).read_slice_at::<Dyn64<Le>>(start + first * entry_size, length);
        for entry in entries.map_err(|()| bad())? {
            match entry.tag32(Le) {
                Some(elf::DT_NULL) => return Ok(false),
                Some(elf::DT_TEXTREL) => return Ok(true),
                Some(elf::DT_FLAGS) if entry.d_val(Le) & u64::from(elf::DF_TEXTREL) != 0 => {
                    return Ok(true);
                }
                _ => {}
            }
        }
    }
    Ok(false)
}
