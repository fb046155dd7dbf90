//! Decides whether bytes are a loadable x86-64 ELF file, and reads its two header tables.

use harden_limits as limits;

use crate::records::{
    HEADER_SIZE, Names, SECTION_SIZE, SEGMENT_SIZE, slice, u16_at, u32_at, u64_at,
};
use crate::{Cause, FileOffset, PAGE_SIZE, Section, Segment, abi};

/// User space ends here, so sums of checked addresses and sizes cannot overflow.
pub(crate) const ADDRESS_LIMIT: u64 = 1 << 47;

// Offsets of the ELF header's fields.
pub(crate) const E_TYPE: usize = 16;
const E_MACHINE: usize = 18;
pub(crate) const E_ENTRY: usize = 24;
pub(crate) const E_PHOFF: usize = 32;
pub(crate) const E_SHOFF: usize = 40;
const E_PHENTSIZE: usize = 54;
pub(crate) const E_PHNUM: usize = 56;
const E_SHENTSIZE: usize = 58;
pub(crate) const E_SHNUM: usize = 60;
pub(crate) const E_SHSTRNDX: usize = 62;

fn part<'a>(
    bytes: &'a [u8],
    at: FileOffset,
    size: u64,
    part: &'static str,
) -> Result<&'a [u8], Cause> {
    slice(bytes, at, size).ok_or(Cause::Truncated {
        part,
        size: bytes.len(),
    })
}

/// Checks the ELF header, which needs only the first bytes of a file.
pub(crate) fn identify(bytes: &[u8]) -> Result<(), Cause> {
    if bytes.is_empty() {
        return Err(Cause::Empty);
    }
    if let Some(script) = bytes.strip_prefix(b"#!") {
        let line: Vec<u8> = script
            .iter()
            .copied()
            .take_while(|&b| b != b'\n')
            .take(60)
            .collect();
        return Err(Cause::Script(
            String::from_utf8_lossy(&line).trim().to_owned(),
        ));
    }
    if !abi::ELFMAG.starts_with(&bytes[..bytes.len().min(4)]) {
        return Err(Cause::NotElf);
    }
    check_architecture(part(
        bytes,
        FileOffset(0),
        E_MACHINE as u64 + 2,
        "the ELF header",
    )?)?;
    part(bytes, FileOffset(0), HEADER_SIZE as u64, "the ELF header")?;
    match u16_at(bytes, E_TYPE) {
        abi::ET_EXEC | abi::ET_DYN => Ok(()),
        abi::ET_REL => Err(Cause::Relocatable),
        abi::ET_CORE => Err(Cause::Core),
        other => Err(Cause::corrupt(format!("unknown file type {other}"))),
    }
}

fn check_architecture(header: &[u8]) -> Result<(), Cause> {
    let bits = match header[4] {
        abi::ELFCLASS32 => 32,
        abi::ELFCLASS64 => 64,
        other => return Err(Cause::corrupt(format!("unknown class {other}"))),
    };
    let (order, machine) = match header[5] {
        abi::ELFDATA2LSB => ("", u16_at(header, E_MACHINE)),
        abi::ELFDATA2MSB => ("big-endian ", u16_at(header, E_MACHINE).swap_bytes()),
        other => return Err(Cause::corrupt(format!("unknown byte order {other}"))),
    };
    let name = match machine {
        abi::EM_X86_64 if bits == 64 && order.is_empty() => return Ok(()),
        abi::EM_X86_64 => "x86-64",
        abi::EM_386 => "x86 (i386)",
        abi::EM_ARM => "ARM",
        abi::EM_AARCH64 => "AArch64",
        abi::EM_RISCV => "RISC-V",
        abi::EM_PPC | abi::EM_PPC64 => "PowerPC",
        abi::EM_S390 => "s390",
        abi::EM_MIPS => "MIPS",
        abi::EM_SPARC | abi::EM_SPARCV9 => "SPARC",
        abi::EM_LOONGARCH => "LoongArch",
        other => &format!("machine type {other}"),
    };
    Err(Cause::Foreign(format!("{bits}-bit {order}{name}")))
}

pub(crate) fn segments(bytes: &[u8]) -> Result<Vec<Segment>, Cause> {
    let count = usize::from(u16_at(bytes, E_PHNUM));
    if count == 0 || usize::from(u16_at(bytes, E_PHENTSIZE)) != SEGMENT_SIZE {
        return Err(Cause::corrupt("no usable program headers"));
    }
    let at = FileOffset(u64_at(bytes, E_PHOFF));
    let table = part(
        bytes,
        at,
        (count * SEGMENT_SIZE) as u64,
        "the program headers",
    )?;
    limits::SEGMENTS.check(count)?;
    Ok(table
        .chunks_exact(SEGMENT_SIZE)
        .map(Segment::parse)
        .collect())
}

pub(crate) fn check_segments(bytes: &[u8], segments: &[Segment]) -> Result<(), Cause> {
    let mut previous_end = None;
    for segment in segments.iter().filter(|s| s.kind != abi::PT_NULL) {
        let fault = |what| {
            Err(Cause::corrupt(format!(
                "the segment at {} {what}",
                segment.vaddr
            )))
        };
        if segment.file_size > 0 {
            part(bytes, segment.offset, segment.file_size, "a segment")?;
        }
        if segment.vaddr.0.saturating_add(segment.mem_size) > ADDRESS_LIMIT
            || segment.offset.0 > ADDRESS_LIMIT
        {
            return fault("lies outside user space");
        }
        if !segment.is_load() {
            continue;
        }
        if segment.file_size > segment.mem_size {
            return fault("is larger in the file than in memory");
        }
        if segment.vaddr.0 % PAGE_SIZE != segment.offset.0 % PAGE_SIZE {
            return fault("is not aligned with its file offset");
        }
        if previous_end.replace(segment.end()) > Some(segment.vaddr) {
            return fault("overlaps or precedes the one before it");
        }
    }
    let copied = segments
        .iter()
        .filter(|s| s.is_load() || s.kind == abi::PT_NOTE);
    limits::MAPPED_COPIES.check_multiple(copied.map(|s| s.file_size).sum(), bytes.len() as u64)?;
    previous_end
        .map(drop)
        .ok_or_else(|| Cause::corrupt("no loadable segment"))
}

pub(crate) fn sections(bytes: &[u8]) -> Result<Vec<Section>, Cause> {
    let at = FileOffset(u64_at(bytes, E_SHOFF));
    if at.0 == 0 {
        return Ok(Vec::new());
    }
    if usize::from(u16_at(bytes, E_SHENTSIZE)) != SECTION_SIZE {
        return Err(Cause::corrupt("section headers of the wrong size"));
    }
    // Values too large for the ELF header are kept in the null section.
    let null = part(bytes, at, SECTION_SIZE as u64, "the section headers")?;
    let count = match u16_at(bytes, E_SHNUM) {
        0 => u64_at(null, 32),
        count => count.into(),
    };
    let names_index = match u16_at(bytes, E_SHSTRNDX) {
        abi::SHN_XINDEX => u32_at(null, 40) as usize,
        index => index.into(),
    };
    let table = part(
        bytes,
        at,
        count.saturating_mul(SECTION_SIZE as u64),
        "the section headers",
    )?;
    limits::SECTIONS.check(count)?;
    let records = table.chunks_exact(SECTION_SIZE);
    let names = match records
        .clone()
        .nth(names_index)
        .map(|r| Section::parse(r, String::new()))
    {
        Some(names) => contents(bytes, &names)?,
        None if count == 0 => &[],
        None => return Err(Cause::corrupt("the section names are in no section")),
    };
    let mut names = Names::new(names, table);
    let sections = records
        .map(|record| {
            Ok(Section::parse(
                record,
                names.of(record)?.unwrap_or_default(),
            ))
        })
        .collect::<Result<Vec<_>, Cause>>()?;
    for section in &sections {
        contents(bytes, section)?;
    }
    Ok(sections)
}

pub(crate) fn contents<'a>(bytes: &'a [u8], section: &Section) -> Result<&'a [u8], Cause> {
    match section.file_size() {
        0 => Ok(&[]),
        size => part(bytes, section.offset, size, "a section"),
    }
}

/// `objcopy --only-keep-debug` keeps the headers of the code and drops its bytes.
pub(crate) fn is_debug_only(sections: &[Section]) -> bool {
    let mut code = sections
        .iter()
        .filter(|s| s.is_executable() && s.size > 0)
        .peekable();
    code.peek().is_some() && code.all(|s| s.kind == abi::SHT_NOBITS)
}
