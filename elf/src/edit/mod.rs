//! Adds to an ELF file without moving any of its code or data.
//!
//! Added sections go above the highest address. The loader's own tables have to grow as well, and
//! the program header table must stay at the front or `strip` breaks the file. Nothing but headers
//! points at those tables, so they slide within the space that they already fill, and only what no
//! longer fits moves out.

mod data;
mod dynamic;
mod header_room;
mod layout;
mod memory;
mod pack;
mod sections;
mod split;
mod symbols;
mod tables;
mod tls;
mod unwind;

use std::ops::Range;

use crate::frames::FrameIndex;
use crate::{Cause, Error, Image, Section, Segment, Vaddr, abi, note};
use memory::Memory;
use sections::Sections;
use tables::{Role, Table};
pub(crate) use unwind::PC_RELATIVE;
pub use unwind::function_entry_cie;

/// What a program may do with an added section.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    ReadWrite,
    Execute,
}

/// Collects changes to an image, and writes the result as a new file.
pub struct Editor<'a> {
    image: &'a Image,
    memory: Memory,
    /// Every program header but `PT_LOAD`.
    segments: Vec<Segment>,
    sections: Sections,
    tables: Vec<Table>,
    /// Where the input's memory ends, once tables at its very end are lifted out.
    original_end: Vaddr,
    dynamic: Vec<(u64, u64)>,
    /// `None` if the input's index cannot be understood, and so cannot be added to.
    frame_index: Option<FrameIndex>,
    new_frames: gimli::write::FrameTable,
    no_execute: Vec<Range<Vaddr>>,
    tls_front: tls::Front,
}

type Outcome<T = ()> = Result<T, Cause>;

fn refuse<T>(why: impl Into<String>) -> Outcome<T> {
    Err(Cause::CannotEdit(why.into()))
}

impl<'a> Editor<'a> {
    pub fn new(image: &'a Image) -> Result<Self, Error> {
        let named = |cause| Error::new(image.path(), cause);
        let segments = image
            .segments()
            .iter()
            .filter(|s| !s.is_load() && s.kind != abi::PT_NULL);
        let mut editor = Self {
            image,
            memory: Memory::of(image),
            segments: segments.copied().collect(),
            sections: Sections::of(image).map_err(named)?,
            tables: Vec::new(),
            original_end: Vaddr(0),
            dynamic: image.dynamic_entries().to_vec(),
            frame_index: FrameIndex::of(image),
            new_frames: Default::default(),
            no_execute: Vec::new(),
            tls_front: Default::default(),
        };
        editor.lift_tables().map_err(named)?;
        editor.original_end = editor.memory.end();
        Ok(editor)
    }

    /// Runs one step of the public interface, naming the file if it fails.
    fn attempt<T>(&mut self, step: impl FnOnce(&mut Self) -> Outcome<T>) -> Result<T, Error> {
        step(self).map_err(|cause| Error::new(self.image.path(), cause))
    }

    /// Overwrites bytes of the input, or of an added section.
    pub fn patch(&mut self, at: Vaddr, bytes: &[u8]) -> Result<(), Error> {
        self.attempt(|editor| {
            let dynamic = editor.image.segment(abi::PT_DYNAMIC);
            if dynamic.is_some_and(|table| {
                overlap(&(table.vaddr..table.end()), &(at..at + bytes.len() as u64))
            }) {
                return refuse(format!("{at} is in the dynamic table, which is rebuilt"));
            }
            let target = if at < editor.original_end {
                editor.original_mut(at, bytes.len())?
            } else {
                editor.memory.bytes_mut(at, bytes.len())?
            };
            target.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// The bytes that the input has at an address, wherever they will end up.
    fn original_mut(&mut self, at: Vaddr, len: usize) -> Outcome<&mut [u8]> {
        let wanted = at..at + len as u64;
        let Some(table) = self
            .tables
            .iter_mut()
            .find(|table| overlap(&table.old, &wanted))
        else {
            return self.memory.bytes_mut(at, len);
        };
        if at < table.old.start
            || wanted.end > table.old.end
            || matches!(table.role, Role::Headers | Role::FrameIndex)
        {
            return refuse(format!(
                "the {len} bytes at {at} overlap a table that is rebuilt"
            ));
        }
        Ok(&mut table.bytes[(at - table.old.start) as usize..][..len])
    }

    /// Adds a section of zeros, or of `int3` if it is code, and returns its final address.
    ///
    /// Sections added one after another with the same access share a segment.
    pub fn add_section(
        &mut self,
        name: &str,
        access: Access,
        size: u64,
        align: u64,
    ) -> Result<Vaddr, Error> {
        self.attempt(|editor| editor.allocate_section(name, access, size, align))
    }

    fn allocate_section(
        &mut self,
        name: &str,
        access: Access,
        size: u64,
        align: u64,
    ) -> Outcome<Vaddr> {
        check_name(name)?;
        let (segment_flag, section_flag) = match access {
            Access::Read => (0, 0),
            Access::ReadWrite => (abi::PF_W, abi::SHF_WRITE),
            Access::Execute => (abi::PF_X, abi::SHF_EXECINSTR),
        };
        // An empty section would share its address with the next one.
        let size = size.max(1);
        let (earlier_end, segments) = (self.memory.last().end(), self.memory.loads.len());
        let vaddr = self
            .memory
            .allocate(abi::PF_R | segment_flag, size, align)?;
        // `strip` would put zeros in place of traps that lie in no section.
        if segment_flag == abi::PF_X
            && segments == self.memory.loads.len()
            && let Some(earlier) = (self.sections.entries.iter_mut())
                .map(|entry| &mut entry.header)
                .rfind(|s| s.name.starts_with(".harden.") && s.end() == earlier_end)
        {
            earlier.size = vaddr - earlier.vaddr;
        }
        self.sections.add(Section {
            vaddr,
            size,
            ..sections::allocated(name, abi::SHT_PROGBITS, section_flag, align)
        });
        Ok(vaddr)
    }

    /// Adds a note that is mapped at run time and listed in a `PT_NOTE`.
    ///
    /// `eu-elflint` reports every owner and type that it does not know. It accepts
    /// [`Editor::add_version_note`].
    pub fn add_note(&mut self, owner: &str, kind: u32, description: &[u8]) -> Result<(), Error> {
        self.attempt(|editor| {
            check_name(owner)?;
            let Some(bytes) = note::encode(owner, kind, description) else {
                return refuse("a note is limited to 4 GB");
            };
            let section = sections::allocated(tables::NOTE_SECTION, abi::SHT_NOTE, 0, 4);
            editor.add_table(Role::Notes, abi::PT_NOTE, section, bytes);
            Ok(())
        })
    }

    /// Adds a note of type `NT_VERSION` (1), with `text` as its owner and no description.
    ///
    /// This is the one note with free content that `eu-elflint` accepts. [`Image::version_note`] reads it.
    pub fn add_version_note(&mut self, text: &str) -> Result<(), Error> {
        self.add_note(text, note::NT_VERSION, &[])
    }

    /// The bytes of the new file. The same calls on the same image always give the same bytes.
    pub fn finish(mut self) -> Result<Vec<u8>, Error> {
        self.attempt(|editor| {
            editor.split_segments()?;
            editor.unstore_zeros();
            editor.place_tls()?;
            let old_dynamic = editor.place_dynamic()?;
            editor.place_frames()?;
            editor.place_tables()?;
            editor.update_old_header()?;
            editor.write_dynamic(old_dynamic)?;
            editor.renumber_sections()?;
            editor.write_tables()?;
            editor.write_file()
        })
    }

    /// Turns large added sections that are still all zeros into `.bss`, which costs no file space.
    fn unstore_zeros(&mut self) {
        for section in self.sections.added_mut().rev() {
            if section.flags & u64::from(abi::SHF_WRITE) != 0
                && section.size > crate::PAGE_SIZE
                && self.memory.unstore_zeros(section.vaddr..section.end())
            {
                section.kind = abi::SHT_NOBITS;
            }
        }
    }
}

fn check_name(name: &str) -> Outcome {
    if name.is_empty() || name.contains('\0') {
        return refuse(format!("{name:?} cannot be a name in an ELF file"));
    }
    Ok(())
}

fn overlap(a: &Range<Vaddr>, b: &Range<Vaddr>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Whether these bytes, if they were executable, would hold a WRPKRU or an XRSTOR.
fn holds_gadget(bytes: &[u8]) -> bool {
    bytes.windows(3).any(|window| match *window {
        [0x0f, 0x01, 0xef] => true,
        [0x0f, 0xae, modrm] => modrm >> 6 != 3 && modrm >> 3 & 7 == 5,
        _ => false,
    })
}
