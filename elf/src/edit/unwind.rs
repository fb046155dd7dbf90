//! Adds unwind entries (FDEs) without copying the input's.
//!
//! libgcc finds an FDE through the index in `.eh_frame_hdr`, wherever the record is. gdb reads the
//! `.eh_frame` and `.debug_frame` sections instead. So new records extend `.eh_frame` when its page
//! has room, and otherwise get a section of their own and a copy in `.debug_frame`.

use std::ops::Range;

use gimli::write::{
    self, Address, CallFrameInstruction, CommonInformationEntry, EndianVec, FrameDescriptionEntry,
    Writer,
};
use gimli::{LittleEndian, X86_64};

use super::tables::Role;
use super::{Access, Editor, Outcome, refuse, sections};
use crate::frames::{FrameIndex, IndexEntry};
use crate::records::u32_at;
use crate::{Cause, Error, Section, Vaddr, abi};

/// The pointer encoding that needs no relocation.
pub(crate) const PC_RELATIVE: gimli::DwEhPe =
    gimli::DwEhPe(gimli::DW_EH_PE_pcrel.0 | gimli::DW_EH_PE_sdata4.0);
const TERMINATOR: [u8; 4] = [0; 4];

/// A CIE for the state at a function's entry: the return address on top of the stack.
pub fn function_entry_cie() -> CommonInformationEntry {
    let encoding = gimli::Encoding {
        address_size: 8,
        format: gimli::Format::Dwarf32,
        version: 1,
    };
    let mut cie = CommonInformationEntry::new(encoding, 1, -8, X86_64::RA);
    cie.fde_address_encoding = PC_RELATIVE;
    cie.add_instruction(CallFrameInstruction::Cfa(X86_64::RSP, 8));
    cie.add_instruction(CallFrameInstruction::Offset(X86_64::RA, -8));
    cie
}

fn empty_fde(code: &Range<Vaddr>) -> Outcome<FrameDescriptionEntry> {
    match i32::try_from(code.end - code.start) {
        Ok(length @ 1..) => Ok(FrameDescriptionEntry::new(
            Address::Constant(code.start.0),
            length as u32,
        )),
        _ => refuse(format!(
            "{}..{} cannot have an unwind entry",
            code.start, code.end
        )),
    }
}

impl Editor<'_> {
    /// Describes code that never moves the stack pointer, such as a run of jump stubs.
    pub fn add_leaf_unwind(&mut self, code: Range<Vaddr>) -> Result<(), Error> {
        let fde = self.attempt(|_| empty_fde(&code))?;
        self.add_unwind(function_entry_cie(), fde)
    }

    /// Adds an FDE, which replaces any of the input's that it covers entirely.
    ///
    /// Addresses are `Address::Constant` link-time addresses. The encodings of a personality routine
    /// and an LSDA must be PC-relative.
    pub fn add_unwind(
        &mut self,
        mut cie: CommonInformationEntry,
        fde: FrameDescriptionEntry,
    ) -> Result<(), Error> {
        self.attempt(|editor| {
            let is_fixed = editor.image.segment(abi::PT_GNU_EH_FRAME).is_some()
                && editor.table(Role::FrameIndex).is_none();
            if editor.frame_index.is_none() || is_fixed {
                return refuse(
                    "its unwind index (.eh_frame_hdr) is damaged or has an unusual form; relink it",
                );
            }
            if cie.lsda_encoding.is_some() != fde.lsda.is_some() {
                return refuse("an unwind entry and its CIE disagree on having an LSDA");
            }
            cie.fde_address_encoding = PC_RELATIVE;
            let cie = editor.new_frames.add_cie(cie);
            editor.new_frames.add_fde(cie, fde);
            Ok(())
        })
    }

    /// Indexes the FDEs of added code, which lie in an added section at `at`.
    pub fn adopt_unwind(&mut self, records: &[u8], at: Vaddr) -> Result<(), Error> {
        self.attempt(|editor| editor.index_frames(records, at))
    }

    pub(super) fn place_frames(&mut self) -> Outcome {
        if self.new_frames.fde_count() > 0 {
            let size = self.encode_frames(self.memory.end())?.len() as u64;
            let at = match self.extend_eh_frame(size) {
                Some(at) => at,
                None => {
                    self.copy_frames_for_debuggers()?;
                    self.allocate_section(".harden.eh_frame", Access::Read, size, 8)?
                }
            };
            let records = self.encode_frames(at)?;
            self.memory
                .bytes_mut(at, records.len())?
                .copy_from_slice(&records);
            self.index_frames(&records, at)?;
        }
        if let Some(size) = self.frame_index.as_ref().map(FrameIndex::size)
            && let Some(table) = self.table(Role::FrameIndex)
        {
            table.bytes.resize(size, 0);
        }
        Ok(())
    }

    fn encode_frames(&self, at: Vaddr) -> Outcome<Vec<u8>> {
        let mut section = write::EhFrame(Placed {
            at,
            bytes: EndianVec::new(LittleEndian),
        });
        self.new_frames
            .write_eh_frame(&mut section)
            .map_err(unencodable)?;
        Ok([section.0.bytes.slice(), &TERMINATOR].concat())
    }

    /// Grows `.eh_frame` into the rest of its page, and returns where the new records go.
    fn extend_eh_frame(&mut self, size: u64) -> Option<Vaddr> {
        let section = self.sections.named(".eh_frame")?;
        let header = &mut self.sections.entries[section].header;
        let index = self.memory.storing(&(header.vaddr..header.end()))?;
        let load = &self.memory.loads[index];
        let at =
            header.vaddr + records_length(self.image.read(header.vaddr, header.size as usize)?)?;
        let growth = size - (header.end() - at);
        let has_room = load.is_plain()
            && load.end() == header.end()
            && growth <= self.memory.page_room_after(index);
        if !has_room || !self.memory.affords(index, growth) {
            return None;
        }
        header.size += growth;
        self.memory.loads[index].resize_to(header.end());
        Some(at)
    }

    fn copy_frames_for_debuggers(&mut self) -> Outcome {
        let fresh = Section {
            name: ".debug_frame".to_owned(),
            kind: abi::SHT_PROGBITS,
            align: 8,
            ..Section::default()
        };
        let index = self
            .sections
            .named(&fresh.name)
            .unwrap_or_else(|| self.sections.add(fresh));
        let entry = &mut self.sections.entries[index];
        // A compressed section cannot be appended to, and only debuggers lose by it.
        if entry.header.flags != 0 || entry.header.kind != abi::SHT_PROGBITS {
            return Ok(());
        }
        let mut section = write::DebugFrame(EndianVec::new(LittleEndian));
        section.0.write(&entry.bytes).map_err(unencodable)?;
        self.new_frames
            .write_debug_frame(&mut section)
            .map_err(unencodable)?;
        entry.bytes = section.0.into_vec();
        Ok(())
    }

    fn index_frames(&mut self, records: &[u8], at: Vaddr) -> Outcome {
        let (Some(mut index), Some(mut added)) =
            (self.frame_index.take(), FrameIndex::list(records, at))
        else {
            return refuse("a new unwind entry is malformed");
        };
        added.sort();
        if let Some(pair) = added.windows(2).find(|pair| pair[0].1 > pair[1].0.code) {
            return refuse(format!("two new unwind entries cover {}", pair[1].0.code));
        }
        let has_index = self.image.segment(abi::PT_GNU_EH_FRAME).is_some();
        for &(IndexEntry { code: start, .. }, end) in &added {
            for edge in [start, Vaddr(end.0.wrapping_sub(1))] {
                let Some(old) = index.frame_at(self.image, edge).map(|frame| frame.entry) else {
                    continue;
                };
                // A program with no index registers `.eh_frame` itself, and libgcc looks there first.
                if old.initial_address() < start.0 || old.end_address() > end.0 || !has_index {
                    return refuse(format!(
                        "a new unwind entry cannot replace the one that covers {edge}"
                    ));
                }
            }
        }
        let is_replaced = |code: Vaddr| {
            added[..added.partition_point(|new| new.0.code <= code)]
                .last()
                .is_some_and(|new| code < new.1)
        };
        index.entries.retain(|old| !is_replaced(old.code));
        if index.entries.is_empty() && !has_index {
            index.frames = at;
        }
        index.entries.extend(added.iter().map(|(entry, _)| entry));
        index.entries.sort();
        self.frame_index = Some(index);
        if !has_index && self.table(Role::FrameIndex).is_none() {
            let section = sections::allocated(".eh_frame_hdr", abi::SHT_PROGBITS, 0, 4);
            self.add_table(Role::FrameIndex, abi::PT_GNU_EH_FRAME, section, Vec::new());
        }
        Ok(())
    }
}

/// The length of a section's records, if nothing but a terminator follows them.
fn records_length(section: &[u8]) -> Option<u64> {
    let mut rest = section;
    while !rest.is_empty() && rest != TERMINATOR {
        let length = Some(u32_at(rest.get(..4)?, 0)).filter(|&length| length != 0)?;
        rest = rest.get(4 + length as usize..)?;
    }
    Some((section.len() - rest.len()) as u64)
}

fn unencodable(error: write::Error) -> Cause {
    Cause::CannotEdit(format!("an unwind entry cannot be encoded: {error}"))
}

/// Writes records that will be loaded at `at`. gimli's own writer assumes address 0.
struct Placed {
    at: Vaddr,
    bytes: EndianVec<LittleEndian>,
}

impl Writer for Placed {
    type Endian = LittleEndian;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        self.bytes.len()
    }

    fn write(&mut self, bytes: &[u8]) -> write::Result<()> {
        self.bytes.write(bytes)
    }

    fn write_at(&mut self, offset: usize, bytes: &[u8]) -> write::Result<()> {
        self.bytes.write_at(offset, bytes)
    }

    fn write_eh_pointer(
        &mut self,
        address: Address,
        encoding: gimli::DwEhPe,
        size: u8,
    ) -> write::Result<()> {
        match address {
            Address::Constant(target) if encoding.application() == gimli::DW_EH_PE_pcrel => self
                .write_eh_pointer_data(
                    Vaddr(target) - (self.at + self.len() as u64),
                    encoding.format(),
                    size,
                ),
            _ => Err(write::Error::UnsupportedPointerEncoding(encoding)),
        }
    }
}
