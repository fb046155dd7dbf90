//! Changes the dynamic table, and moves it if its spare slots run out.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::sections::{allocated, intern};
use super::tables::{Role, is_table_tag};
use super::{Editor, Outcome, check_name, refuse};
use crate::dynamic::linked_records;
use crate::records::{DYNAMIC_SIZE, is_string_at, put, string_at, u32_at, words};
use crate::tokens;
use crate::{Cause, Error, FileOffset, PAGE_SIZE, Section, Vaddr, abi, printable};

const NEEDED: u64 = abi::DT_NEEDED as u64;
const VERNEED_SIZE: u64 = 16;
const VN_FILE: usize = 4;

impl Editor<'_> {
    /// Sets a `DT_*` tag, adding it if it is absent.
    pub fn set_dynamic(&mut self, tag: u32, value: u64) -> Result<(), Error> {
        self.attempt(|editor| {
            editor.require_dynamic()?;
            if matches!(tag, abi::DT_NULL | abi::DT_NEEDED) || is_table_tag(tag) {
                return refuse(format!("the dynamic tag {tag:#x} cannot be set directly"));
            }
            if !editor.update_dynamic(tag, value) {
                editor.dynamic.push((tag.into(), value));
            }
            Ok(())
        })
    }

    /// Adds a needed library just ahead of `before`, or after the last one.
    pub fn insert_needed(&mut self, name: &str, before: Option<&str>) -> Result<(), Error> {
        self.attempt(|editor| {
            let name = editor.add_string(name)?;
            let position = match before {
                None => editor
                    .dynamic
                    .iter()
                    .rposition(|entry| entry.0 == NEEDED)
                    .map_or(0, |last| last + 1),
                Some(before) => editor.position_of_needed(before)?,
            };
            editor.dynamic.insert(position, (NEEDED, name.into()));
            Ok(())
        })
    }

    fn position_of_needed(&mut self, name: &str) -> Outcome<usize> {
        for (position, (tag, value)) in self.dynamic.clone().into_iter().enumerate() {
            if tag == NEEDED && is_string_at(self.strings()?, value, name) {
                return Ok(position);
            }
        }
        refuse(format!("it does not need {}", printable(name)))
    }

    /// Keeps the input's `$ORIGIN` libraries reachable from any folder.
    ///
    /// A search path gains the absolute form of its entries. A library named by `$ORIGIN` has no
    /// fallback, so its name is replaced. Entries from `insert_needed` are left as they are.
    pub fn keep_origin_paths(&mut self, original_dir: &Path) -> Result<(), Error> {
        self.attempt(|editor| {
            for &(tag, old) in editor.image.dynamic_entries() {
                let is_path = match u32::try_from(tag) {
                    Ok(abi::DT_RPATH | abi::DT_RUNPATH) => true,
                    Ok(abi::DT_NEEDED | abi::DT_FILTER | abi::DT_AUXILIARY) => false,
                    _ => continue,
                };
                let text =
                    string_at(crate::dynamic::string_table(editor.image)?, old).unwrap_or_default();
                if !tokens::uses_origin(&text) {
                    continue;
                }
                let origin = absolute(original_dir)?;
                let anchor = |entry| tokens::substitute(entry, "ORIGIN", &origin);
                let new = if is_path {
                    let anchored = text
                        .split(':')
                        .filter(|entry| tokens::uses_origin(entry))
                        .map(anchor);
                    [text.clone()]
                        .into_iter()
                        .chain(anchored)
                        .collect::<Vec<_>>()
                        .join(":")
                } else {
                    anchor(&text)
                };
                let new = editor.add_string(&new)?;
                editor
                    .dynamic
                    .iter_mut()
                    .filter(|entry| **entry == (tag, old))
                    .for_each(|entry| entry.1 = new.into());
                if !is_path {
                    editor.rename_version_source(&text, new)?;
                }
            }
            Ok(())
        })
    }

    /// Version requirements name their library by the same string as `DT_NEEDED`.
    fn rename_version_source(&mut self, old: &str, new: u32) -> Outcome {
        let image = self.image;
        let strings = crate::dynamic::string_table(image)?;
        let first = image.dynamic(abi::DT_VERNEED).map(Vaddr);
        for at in first
            .into_iter()
            .flat_map(|first| linked_records(image, first, VERNEED_SIZE))
        {
            let record = self.original_mut(at, VERNEED_SIZE as usize)?;
            if is_string_at(strings, u32_at(record, VN_FILE).into(), old) {
                put(record, VN_FILE, new.to_le_bytes());
            }
        }
        Ok(())
    }

    fn require_dynamic(&self) -> Outcome {
        match self.image.segment(abi::PT_DYNAMIC) {
            Some(_) => Ok(()),
            None => refuse("it is statically linked; use a dynamically linked build"),
        }
    }

    /// A static PIE has a dynamic table, but nothing that would load a library for it.
    fn relocates_itself(&self) -> bool {
        let is_pie = self
            .image
            .dynamic(abi::DT_FLAGS_1)
            .is_some_and(|flags| flags & u64::from(abi::DF_1_PIE) != 0);
        is_pie && self.image.interpreter().is_none()
    }

    pub(super) fn strings(&mut self) -> Outcome<&mut Vec<u8>> {
        self.require_dynamic()?;
        if self.relocates_itself() {
            return refuse("it is statically linked; use a dynamically linked build");
        }
        match self.table(Role::Tagged(abi::DT_STRTAB)) {
            Some(table) => Ok(&mut table.bytes),
            None => refuse("its dynamic string table overlaps other data, so it cannot grow"),
        }
    }

    pub(super) fn add_string(&mut self, text: &str) -> Outcome<u32> {
        check_name(text)?;
        intern(self.strings()?, text.as_bytes())
    }

    /// Returns whether the tag is present.
    pub(super) fn update_dynamic(&mut self, tag: u32, value: u64) -> bool {
        let entries = self
            .dynamic
            .iter_mut()
            .filter(|entry| entry.0 == u64::from(tag));
        entries.map(|entry| entry.1 = value).count() > 0
    }

    /// Finds room for the table. Returns the range that it left, if it had to move.
    pub(super) fn place_dynamic(&mut self) -> Outcome<Option<Range<Vaddr>>> {
        let Some(index) = self.segments.iter().position(|s| s.kind == abi::PT_DYNAMIC) else {
            return Ok(None);
        };
        let old = self.segments[index];
        let size = ((self.dynamic.len() + 1) * DYNAMIC_SIZE) as u64;
        if size <= old.file_size {
            return Ok(None);
        }
        if self.relocates_itself() {
            return refuse(
                "its dynamic table is full, and a static program cannot follow it elsewhere",
            );
        }
        let at = match self.grow_relro(size) {
            Some(at) => at,
            // The loader writes to the table, so it cannot simply be read-only.
            None => self.memory.allocate(abi::PF_R | abi::PF_W, size, 8)?,
        };
        let segment = &mut self.segments[index];
        (segment.vaddr, segment.file_size, segment.mem_size) = (at, size, size);
        segment.flags |= abi::PF_W;
        if let Some(section) = self
            .sections
            .entries
            .iter()
            .position(|entry| entry.header.kind == abi::SHT_DYNAMIC)
        {
            self.sections.shift(section, at - old.vaddr);
            let header = &mut self.sections.entries[section].header;
            header.size = size;
            let left = allocated(
                ".harden.old_dynamic",
                abi::SHT_PROGBITS,
                header.flags as u32,
                8,
            );
            header.flags |= u64::from(abi::SHF_WRITE);
            self.sections.add(Section {
                vaddr: old.vaddr,
                size: old.file_size,
                ..left
            });
        }
        Ok(Some(old.vaddr..old.vaddr + old.file_size))
    }

    /// Extends the part that is read-only after relocation downward, within its first page.
    fn grow_relro(&mut self, size: u64) -> Option<Vaddr> {
        let relro = self
            .segments
            .iter_mut()
            .find(|s| s.kind == abi::PT_GNU_RELRO)?;
        let index = self
            .memory
            .loads
            .iter()
            .position(|load| load.vaddr == relro.vaddr && load.flags & abi::PF_W != 0)?;
        let before = index.checked_sub(1)?;
        let page = relro.vaddr.page_start();
        let at = Vaddr(relro.vaddr.0.checked_sub(size)? & !15);
        let growth = relro.vaddr - at;
        let is_protected = relro.end() >= page + PAGE_SIZE;
        if !is_protected
            || at < page
            || self.memory.loads[before].end() > page
            || !self.memory.affords(before, growth)
        {
            return None;
        }
        let load = &mut self.memory.loads[index];
        load.bytes.splice(..0, vec![0; growth as usize]);
        load.vaddr = at;
        load.offset = load.offset.map(|offset| FileOffset(offset.0 - growth));
        (relro.vaddr, relro.file_size, relro.mem_size) =
            (at, relro.file_size + growth, relro.mem_size + growth);
        Some(at)
    }

    pub(super) fn write_dynamic(&mut self, left: Option<Range<Vaddr>>) -> Outcome {
        let Some(segment) = self.segments.iter().find(|s| s.kind == abi::PT_DYNAMIC) else {
            return Ok(());
        };
        let mut write = |range: Range<Vaddr>, entries: Vec<&(u64, u64)>| {
            let mut bytes: Vec<u8> = entries
                .iter()
                .flat_map(|entry| words(&[entry.0, entry.1]))
                .collect();
            let size = (range.end - range.start) as usize;
            bytes.truncate(size.saturating_sub(DYNAMIC_SIZE));
            bytes.resize(size, 0);
            self.memory
                .bytes_mut(range.start, size)
                .map(|table| table.copy_from_slice(&bytes))
        };
        write(
            segment.vaddr..segment.vaddr + segment.file_size,
            self.dynamic.iter().collect(),
        )?;
        // Code that reads `_DYNAMIC` still sees the old place, which must not point at stale tables.
        let (needed, rest): (Vec<_>, Vec<_>) =
            self.dynamic.iter().partition(|entry| entry.0 == NEEDED);
        left.map_or(Ok(()), |left| write(left, [rest, needed].concat()))
    }
}

/// A folder as it can be written in a search path, which has no way to escape `:` or `$`.
fn absolute(folder: &Path) -> Outcome<String> {
    let folder = if folder.as_os_str().is_empty() {
        Path::new(".")
    } else {
        folder
    };
    let folder = folder.canonicalize().map_err(Cause::Unreadable)?;
    match str::from_utf8(folder.as_os_str().as_bytes()) {
        Ok(text) if !text.contains([':', '$']) => Ok(text.to_owned()),
        _ => refuse(format!(
            "it finds libraries by $ORIGIN, and its folder {} cannot be written in a search path; move it to a folder with a plainer name",
            printable(&folder.to_string_lossy())
        )),
    }
}
