//! An ELF file's headers, and whether it is one that this machine would run.

use harden_limits as limits;
use object::elf::{self, FileHeader32, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as Le, ReadRef};

use crate::Error;
use crate::source::Tables;

#[derive(Clone, Copy)]
pub(crate) struct Headers<'a> {
    pub data: &'a Tables<'a>,
    pub file: &'a FileHeader64<Le>,
    pub segments: &'a [ProgramHeader64<Le>],
}

impl<'a> Headers<'a> {
    pub fn parse(data: &'a Tables<'a>) -> Result<Self, Error> {
        let sizes = [size_of::<FileHeader64<Le>>(), size_of::<FileHeader32<Le>>()];
        let start = (sizes.iter()).find_map(|&size| data.read_bytes_at(0, size as u64).ok());
        if start.is_some_and(is_foreign) {
            return Err(Error::Foreign);
        }
        let file = FileHeader64::<Le>::parse(data)?;
        file.endian()?;
        if matches!(file.e_type(Le), elf::ET_REL | elf::ET_CORE) {
            return Err(Error::NotAProgram);
        }
        let segments = file.program_headers(Le, data)?;
        check_size(segments, data.len().unwrap_or_default())?;
        Ok(Self {
            data,
            file,
            segments,
        })
    }

    pub fn segments_of(
        &self,
        kind: u32,
    ) -> impl Iterator<Item = &'a ProgramHeader64<Le>> + use<'a> {
        let segments = self.segments.iter();
        segments.filter(move |segment| segment.p_type(Le) == kind)
    }

    /// The loadable segment whose file bytes include this address.
    pub fn load_at(&self, vaddr: u64) -> Option<&'a ProgramHeader64<Le>> {
        self.segments_of(elf::PT_LOAD)
            .filter(|load| vaddr.wrapping_sub(load.p_vaddr(Le)) < load.p_filesz(Le))
            .last()
    }

    pub fn offset_of(&self, vaddr: u64) -> Option<u64> {
        let load = self.load_at(vaddr)?;
        load.p_offset(Le)
            .checked_add(vaddr.wrapping_sub(load.p_vaddr(Le)))
    }

    /// The loader ignores sections, so damaged ones count as none.
    pub fn sections(&self) -> &'a [SectionHeader64<Le>] {
        self.file.section_headers(Le, self.data).unwrap_or_default()
    }

    /// Whether this is the debug information that was split from a program.
    ///
    /// Section types alone could hide real code. `objcopy` also empties the segments; `eu-strip`
    /// keeps them, and they then point at debug information or past the end of the file.
    pub fn is_debug_only(&self) -> bool {
        let sections = self.sections().iter();
        let is_loaded = |section: &&SectionHeader64<Le>| has_flag(section, elf::SHF_ALLOC);
        let loaded = (sections.clone().filter(is_loaded))
            .filter(|section| section.sh_type(Le) != elf::SHT_NOTE && section.sh_size(Le) > 0);
        if loaded.clone().any(|s| s.sh_type(Le) != elf::SHT_NOBITS) {
            return false;
        }
        let code = loaded.clone().find(|s| has_flag(s, elf::SHF_EXECINSTR));
        let Some(emptied) = code.or(loaded.clone().next()) else {
            return false;
        };
        let debug_start = sections
            .filter(|section| !is_loaded(section) && section.sh_type(Le) != elf::SHT_NULL)
            .map(|section| section.sh_offset(Le))
            .min();
        self.offset_of(emptied.sh_addr(Le))
            .is_none_or(|offset| debug_start.is_some_and(|start| offset >= start))
    }
}

/// Any number of segments may name the same bytes, which are then read once for each.
pub(crate) fn check_size(segments: &[ProgramHeader64<Le>], file_size: u64) -> Result<(), Error> {
    limits::SEGMENTS.check(segments.len())?;
    let read = (segments.iter()).filter(|s| matches!(s.p_type(Le), elf::PT_LOAD | elf::PT_NOTE));
    // A segment that runs past the end has an error of its own, unless this is debug information.
    let sizes = read
        .map(|s| s.p_filesz(Le))
        .filter(|&size| size <= file_size);
    Ok(limits::MAPPED_COPIES.check_multiple(sizes.fold(0, u64::saturating_add), file_size)?)
}

pub(crate) fn has_flag(section: &SectionHeader64<Le>, flag: u32) -> bool {
    section.sh_flags(Le) & u64::from(flag) != 0
}

/// Whether the first bytes are a sound header for another machine, 32-bit x86 and x32 included.
fn is_foreign(start: &[u8]) -> bool {
    let (class, order, version) = (start[4], start[5], start[6]);
    let is_sound = start.starts_with(&elf::ELFMAG)
        && matches!(class, elf::ELFCLASS32 | elf::ELFCLASS64)
        && matches!(order, elf::ELFDATA2LSB | elf::ELFDATA2MSB)
        && version == elf::EV_CURRENT;
    let machine = u16::from_le_bytes([start[18], start[19]]);
    // The kernel does not read the class, so a 64-bit program that lies about it still runs. What
    // it does read is the size of a program header.
    let has_wide_segments = start.get(54..56) == Some(&[size_of::<ProgramHeader64<Le>>() as u8, 0]);
    let is_x32 = class == elf::ELFCLASS32 && !has_wide_segments;
    is_sound && (machine != elf::EM_X86_64 || is_x32)
}
