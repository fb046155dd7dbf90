//! Moves secret variables to pages of their own.
//!
//! Every constant that names a variable changes by the distance that it moves. A note lists them
//! for `harden verify`; `docs/formats.md` describes it.

use std::ops::Range;

use anyhow::{Context, Result};
use harden_analysis::plan::variables::{Field, Moved, Variables};
use harden_analysis::shown;
use harden_elf::{Access, Editor, Image, PAGE_SIZE, Relocation, Vaddr, abi};

pub use super::aliases::Masked;
use super::aliases::Words;

const NOTE: &str = "harden-variables 1";
const CACHE_LINE: u64 = 64;
/// Left free after each variable, for string functions that read ahead.
const ROOM: u64 = 128;
/// Zeros are stored in the file up to this size, which spares it a segment.
const MOST_STORED_ZEROS: u64 = PAGE_SIZE;

/// The whole pages that the variables went to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placed {
    /// Those that get a key.
    pub pages: Vec<Range<Vaddr>>,
    pub masked: Masked,
    /// Counted from the thread pointer.
    pub thread_pages: Option<Range<i64>>,
}

struct Mover<'a, 'e> {
    editor: &'a mut Editor<'e>,
    image: &'a Image,
    record: Vec<String>,
    words: Words,
    placed: Placed,
}

pub fn apply(editor: &mut Editor, image: &Image, variables: &Variables) -> Result<Placed> {
    if variables.moved.is_empty() {
        return Ok(Placed::default());
    }
    let mover = Mover {
        words: Words::reserve(editor, image, &variables.moved)?,
        placed: Placed::default(),
        editor,
        image,
        record: vec![NOTE.to_owned()],
    };
    mover
        .run(&variables.moved)
        .with_context(|| shown(image.path()))
}

fn size(variable: &Moved) -> u64 {
    variable.bytes.end - variable.bytes.start
}

impl<'a> Mover<'a, '_> {
    fn run(mut self, all: &[Moved]) -> Result<Placed> {
        let (thread_local, global): (Vec<_>, Vec<_>) = all.iter().partition(|v| v.thread_local);
        let (zeros, stored): (Vec<_>, Vec<_>) = global.into_iter().partition(|variable| {
            let start = Vaddr(variable.bytes.start);
            size(variable) > MOST_STORED_ZEROS && self.image.offset_of(start).is_none()
        });
        let mut moves = Vec::new();
        let kinds = [(&stored, true), (&zeros, false)].into_iter();
        for ((all, is_stored), is_masked) in kinds.flat_map(|kind| [(kind, false), (kind, true)]) {
            let group = all.iter().copied().filter(|v| v.is_masked == is_masked);
            let group: Vec<_> = group.collect();
            if group.is_empty() {
                continue;
            }
            let (offsets, size) = self.arrange(&group);
            let start = match is_stored {
                true => {
                    (self.editor).add_section(".harden.secrets", Access::ReadWrite, size, PAGE_SIZE)
                }
                false => self.editor.add_zero_pages(".harden.secrets.bss", size),
            }?;
            match is_masked {
                true => (self.placed.masked.pages).push((start..start + size, self.words.take())),
                false => self.placed.pages.push(start..start + size),
            }
            for (variable, offset) in group.into_iter().zip(offsets) {
                self.point_at_global(variable, start + offset)?;
                moves.push((variable, start + offset));
            }
        }
        if !thread_local.is_empty() {
            let (offsets, size) = self.arrange(&thread_local);
            let start = self.editor.grow_tls(size, PAGE_SIZE)?;
            self.placed.thread_pages = Some(start..start + size as i64);
            for (variable, offset) in thread_local.into_iter().zip(offsets) {
                self.move_thread_local(variable, start + offset as i64)?;
            }
        }
        // A variable may hold pointers to any other, so all are changed before the first is copied.
        for (variable, to) in moves {
            let from = Vaddr(variable.bytes.start)..Vaddr(variable.bytes.end);
            for word in (self.placed.masked.pointers.iter_mut()).filter(|at| from.contains(at)) {
                *word = to + (*word - from.start);
            }
            self.editor.move_data(from, to)?;
        }
        self.placed.masked.pointers.sort_unstable();
        self.placed.masked.pointers.dedup();
        self.editor.add_version_note(&self.record.join("; "))?;
        Ok(self.placed)
    }

    /// The offset of each, which keeps its alignment, and the size of their pages.
    fn arrange(&self, group: &[&Moved]) -> (Vec<u64>, u64) {
        let mut end = 0u64;
        let offsets = group.iter().map(|variable| {
            let (old, align) = match self.image.segment(abi::PT_TLS) {
                Some(tls) if variable.thread_local => (
                    variable.bytes.start.wrapping_sub(self.image.tls_depth()),
                    tls.align,
                ),
                _ => (variable.bytes.start, self.alignment(&variable.bytes)),
            };
            let align = align.clamp(CACHE_LINE, PAGE_SIZE).next_power_of_two();
            let (before, after) = self.overhang(variable);
            let offset = (end + before).next_multiple_of(align) + old % align;
            end = offset + size(variable) + after + ROOM;
            offset
        });
        (offsets.collect(), end.next_multiple_of(PAGE_SIZE))
    }

    /// How far before and after a masked variable code may point for it. The runtime knows such a
    /// pointer by the pages that it leads to.
    fn overhang(&self, variable: &Moved) -> (u64, u64) {
        if !variable.is_masked {
            return (0, 0);
        }
        let taken = variable.fields.iter();
        let taken = taken.filter_map(|field| Some(field.address_taken(self.image)?.0));
        let stored = variable
            .pointers
            .iter()
            .filter_map(|&at| match self.relocation(at) {
                Some(relocation) => Some(relocation.addend as u64),
                None => Some(self.number(at, 8).ok()? as u64),
            });
        let Range { start, end } = variable.bytes;
        taken.chain(stored).fold((0, 0), |(before, after), to| {
            (
                before.max(start.saturating_sub(to)),
                after.max(to.saturating_sub(end)),
            )
        })
    }

    fn relocation(&self, at: Vaddr) -> Option<&'a Relocation> {
        self.image.relocations().iter().find(|own| own.at == at)
    }

    fn alignment(&self, bytes: &Range<u64>) -> u64 {
        let sections = self.image.sections().iter().filter(|s| s.is_allocated());
        let around = sections.filter(|s| s.vaddr.0 < bytes.end && bytes.start < s.end().0);
        around.map(|section| section.align).max().unwrap_or(1)
    }

    fn point_at_global(&mut self, variable: &Moved, to: Vaddr) -> Result<()> {
        let (image, Range { start, end }) = (self.image, variable.bytes.clone());
        let distance = to.0.wrapping_sub(start);
        self.record
            .push(format!("global {start:x} {end:x} {:x}", to.0));
        for &field in &variable.fields {
            match field.address_taken(image).filter(|_| variable.is_masked) {
                Some(target) => self.load_alias(field, target + distance)?,
                None => self.shift_fields(&[field], distance as i64)?,
            }
        }
        if variable.is_masked {
            self.placed.masked.pointers.extend(&variable.pointers);
        }
        for &at in &variable.pointers {
            match self.relocation(at) {
                // It follows the symbol.
                Some(relocation) if relocation.symbol != 0 => continue,
                Some(relocation) => {
                    let target = Vaddr(relocation.addend as u64) + distance;
                    self.editor.set_relative_target(relocation, target)?;
                }
                None => {
                    let target = self.number(at, 8)?.wrapping_add(distance as i64);
                    self.editor.patch(at, &target.to_le_bytes())?;
                }
            }
            self.record.push(format!("pointer {:x}", at.0));
        }
        for symbol in image.dynamic_symbols() {
            let is_variable = symbol.defined && symbol.kind != abi::STT_TLS && symbol.size > 0;
            if is_variable && variable.bytes.contains(&symbol.value.0) {
                (self.editor).set_symbol_value(
                    symbol.index,
                    symbol.value + distance,
                    symbol.size,
                )?;
            }
        }
        Ok(())
    }

    fn load_alias(&mut self, lea: Field, target: Vaddr) -> Result<()> {
        let word = self.words.load(self.editor, self.image, lea, target)?;
        self.placed.masked.pointers.push(word);
        let (instruction, old) = (lea.instruction.0, self.number(lea.at(), 4)?);
        self.record.push(format!("alias {instruction:x} {old:x}"));
        Ok(())
    }

    fn move_thread_local(&mut self, variable: &Moved, to: i64) -> Result<()> {
        let tls = self
            .image
            .segment(abi::PT_TLS)
            .context("it has no thread-local data")?;
        let Range { start, end } = variable.bytes;
        let from = start.wrapping_sub(self.image.tls_depth()) as i64;
        let stored = end.min(tls.file_size).saturating_sub(start) as usize;
        let initial = self.image.read(tls.vaddr + start, stored);
        self.editor.patch_tls(to, initial.unwrap_or_default())?;
        let end = from + size(variable) as i64;
        self.record.push(format!("thread {from:x} {end:x} {to:x}"));
        self.shift_fields(&variable.fields, to - from)
    }

    fn number(&self, at: Vaddr, size: usize) -> Result<i64> {
        let bytes = self.image.read(at, size).unwrap_or_default();
        let short = bytes.try_into().map(|own| i32::from_le_bytes(own).into());
        let number = short.or(bytes.try_into().map(i64::from_le_bytes));
        number
            .ok()
            .with_context(|| format!("the address at {at} is not in the file"))
    }

    fn shift_fields(&mut self, fields: &[Field], distance: i64) -> Result<()> {
        for field in fields {
            let (at, size) = (field.at(), usize::from(field.size));
            let old = self.number(at, size)?;
            let new = old.checked_add(distance);
            let new = new.filter(|&new| size == 8 || i32::try_from(new).is_ok());
            let new = new.with_context(|| {
                format!("a secret variable would be out of reach of the code at {at}; make its data smaller than 2 GB")
            })?;
            self.editor.patch(at, &new.to_le_bytes()[..size])?;
            let (instruction, offset) = (field.instruction.0, field.offset);
            self.record
                .push(format!("field {instruction:x} {offset:x} {old:x}"));
        }
        Ok(())
    }
}
