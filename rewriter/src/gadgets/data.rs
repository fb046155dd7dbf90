//! Remedies for data in executable segments.
//!
//! Data on a page without code just loses execute permission. Otherwise the whole region around it
//! is copied, so that offsets within it still hold, and every reference is pointed at the copy.

use std::ops::Range;

use harden_cfg::Evidence;
use harden_elf::{Access, Editor, Image, PAGE_SIZE, Section, Vaddr, abi};
use iced_x86::{Decoder, DecoderOptions, Instruction};

use super::changes::Changes;
use super::owner::segment_of;
use super::references::{Reference, References, Source};
use super::sequence::Sequence;
use super::{Class, Error, Remedy};
use crate::mover::{INT3, displacement, has_computed_jump};
use crate::record::Record;

pub(super) struct Move {
    region: Range<Vaddr>,
    references: Vec<Reference>,
    /// The words in the region that hold a distance from the region to code.
    offsets_to_code: Vec<Vaddr>,
    sequences: Vec<Sequence>,
}

/// The longest run of pages, around a byte of the sequence, that no executable section touches.
pub(super) fn pages_without_code_sections(
    image: &Image,
    sequence: &Sequence,
) -> Option<Range<Vaddr>> {
    let code: Vec<_> = image
        .sections()
        .iter()
        .filter(|s| s.is_executable() && s.size > 0)
        .collect();
    sequence
        .bytes()
        .filter(|_| !code.is_empty())
        .find_map(|at| {
            let segment = segment_of(image, at)?;
            let below = code
                .iter()
                .filter(|section| section.vaddr <= at)
                .map(|section| section.end());
            let above = code
                .iter()
                .map(|section| section.vaddr)
                .filter(|&start| start > at);
            let free = below.fold(page_start(segment.vaddr), Vaddr::max)
                ..above.fold(page_end(segment.end()), Vaddr::min);
            whole_pages(free, at)
        })
}

fn whole_pages(range: Range<Vaddr>, holding: Vaddr) -> Option<Range<Vaddr>> {
    Some(page_end(range.start)..page_start(range.end)).filter(|pages| pages.contains(&holding))
}

fn page_start(at: Vaddr) -> Vaddr {
    Vaddr(at.0 - at.0 % PAGE_SIZE)
}

fn page_end(at: Vaddr) -> Vaddr {
    page_start(at + (PAGE_SIZE - 1))
}

pub(super) fn plan(
    references: &References,
    sequence: &Sequence,
    region: Range<Vaddr>,
    changes: &mut Changes,
) -> Result<(), String> {
    let image = references.image;
    // Without section headers, a region that ends its segment has the rest of the page to itself.
    let ends_segment = image.sections().is_empty() && segment_of(image, region.end).is_none();
    let free = region.start..if ends_segment {
        page_end(region.end)
    } else {
        region.end
    };
    if let Some(pages) = sequence
        .bytes()
        .find_map(|at| whole_pages(free.clone(), at))
    {
        changes.remove_execute(sequence, pages);
        return Ok(());
    }
    let region = without_loader_tables(references, region, sequence)?;
    match changes
        .moves
        .iter_mut()
        .find(|planned| planned.region == region)
    {
        Some(planned) => planned.sequences.push(*sequence),
        None => {
            let planned = Move::prove(references, region, *sequence);
            changes.moves.push(planned.map_err(|cause| {
                format!("it is data that shares a page with code, and {cause}")
            })?);
        }
    }
    changes
        .fixes
        .push(sequence.fix(Class::Data, Remedy::DataMoved));
    Ok(())
}

/// The loader and the unwinder find their tables by routes that are not references.
fn without_loader_tables(
    references: &References,
    region: Range<Vaddr>,
    sequence: &Sequence,
) -> Result<Range<Vaddr>, String> {
    let image = references.image;
    let is_table = |section: &&Section| {
        section.is_allocated()
            && (section.kind != abi::SHT_PROGBITS || section.name == ".gcc_except_table")
    };
    let sections = image
        .sections()
        .iter()
        .filter(is_table)
        .filter(|s| s.kind != abi::SHT_NOBITS)
        .map(|s| s.vaddr);
    let segments = image
        .segments()
        .iter()
        .filter(|s| s.file_size > 0 && (!s.is_load() || s.offset.0 == 0))
        .map(|s| s.vaddr);
    let tables = sections
        .chain(segments)
        .chain(references.cfg.unwind().address());
    let end = tables
        .filter(|table| region.contains(table))
        .fold(region.end, Vaddr::min);
    match sequence.bytes().any(|at| (region.start..end).contains(&at)) {
        true => Ok(region.start..end),
        false => Err("it is in a table for the loader or the unwinder that shares a page with code; relink with `-z separate-code`".into()),
    }
}

impl Move {
    /// Fails unless every way of reaching the region is known.
    fn prove(all: &References, region: Range<Vaddr>, sequence: Sequence) -> Result<Move, String> {
        let (image, cfg) = (all.image, all.cfg);
        if image
            .relocations()
            .iter()
            .any(|relocation| region.contains(&relocation.at))
        {
            return Err("the loader writes to it".into());
        }
        let neighbours = [Vaddr(region.start.0.saturating_sub(1)), region.end];
        let is_doubtful = |at| {
            cfg.function_containing(at)
                .is_some_and(|f| f.evidence == Evidence::Pointer)
        };
        if neighbours.into_iter().any(is_doubtful) {
            return Err("it is not known where that data ends".into());
        }
        if let Some(stray) = all.stray_near(&region) {
            return Err(format!(
                "the address {} may be meant to reach it from outside",
                stray.target
            ));
        }
        let mut references = all.within(region.clone()).to_vec();
        references.extend(end_pointers(all, &region)?);
        for reference in &references {
            let Some(at) = reference.source.address() else {
                continue;
            };
            if matches!(reference.source, Source::Number(_)) {
                return Err(format!(
                    "the value at {at} may be its address or a number; relink with `-pie`"
                ));
            }
            if cfg
                .function_containing(at)
                .is_some_and(|function| has_computed_jump(image, cfg, function))
            {
                return Err(format!("the code at {at} may compute a jump from it"));
            }
        }
        let tables = cfg
            .jump_tables()
            .iter()
            .filter(|t| t.entry_size == 4 && region.contains(&t.table));
        let entries =
            tables.flat_map(|t| (0..t.targets.len() as u64).map(|index| t.table + 4 * index));
        let mut offsets_to_code: Vec<_> = entries.collect();
        offsets_to_code.sort();
        offsets_to_code.dedup();
        let words = (region.start.0.next_multiple_of(4)..region.end.0.saturating_sub(3))
            .step_by(4)
            .map(Vaddr);
        let leads_to_function =
            |at: &Vaddr| word(image, *at).is_some_and(|word| cfg.is_callable(*at + word as u64));
        if let Some(at) = words
            .filter(leads_to_function)
            .find(|at| offsets_to_code.binary_search(at).is_err())
        {
            return Err(format!("the word at {at} may be a distance to a function"));
        }
        Ok(Move {
            region,
            references,
            offsets_to_code,
            sequences: vec![sequence],
        })
    }

    pub fn apply(
        &self,
        image: &Image,
        editor: &mut Editor,
        record: &mut Record,
    ) -> Result<(), Error> {
        let Range { start, end } = self.region;
        let refuse = |cause| self.sequences[0].refuse(image, cause);
        let too_far = || refuse("there is no room for its data within 2 GB of the code");
        let bytes = image
            .read(start, (end - start) as usize)
            .ok_or_else(|| refuse("its data is not stored in one piece"))?;
        let section = image
            .sections()
            .iter()
            .find(|s| s.is_allocated() && (s.vaddr..s.end()).contains(&start));
        let align = section.map_or(PAGE_SIZE, |section| {
            section.align.clamp(64, PAGE_SIZE).next_power_of_two()
        });
        let writable =
            segment_of(image, start).is_some_and(|segment| segment.flags & abi::PF_W != 0);
        let access = if writable {
            Access::ReadWrite
        } else {
            Access::Read
        };
        // One more byte keeps a pointer to the end inside the section.
        let size = start.0 % align + (end - start) + 1;
        // On a page of its own, the copy stays out of the code's pages even if `strip` repacks the file.
        let copy = editor.add_section(".harden.moved", access, size, PAGE_SIZE)? + start.0 % align;
        let shift = copy - start;

        editor.patch(copy, bytes)?;
        record.data(&self.region, copy);
        for &at in &self.offsets_to_code {
            record.distance(at);
            let target = word(image, at)
                .map(|word| at + word as u64)
                .ok_or_else(too_far)?;
            editor.patch(
                at + shift,
                &displacement(at + shift, target).ok_or_else(too_far)?,
            )?;
        }
        for &Reference { target, source } in &self.references {
            match source {
                Source::Operand(instruction) => {
                    let (at, bytes) =
                        repoint(image, &instruction, target + shift).ok_or_else(too_far)?;
                    editor.patch(at, &bytes)?;
                    let site = Vaddr(instruction.ip());
                    let original = image.read(site, instruction.len()).unwrap_or_default();
                    record.code(site, original, true);
                }
                Source::Relocation(relocation) => {
                    editor.set_relative_target(&relocation, target + shift)?
                }
                Source::Export(index) => editor.set_symbol_value(
                    index,
                    target + shift,
                    image.dynamic_symbols()[index].size,
                )?,
                Source::Number(_) => return Err(refuse("a number may be its address")),
            }
        }
        for at in self
            .sequences
            .iter()
            .filter_map(|s| s.bytes().find(|at| self.region.contains(at)))
        {
            editor.patch(at, &[INT3])?;
            record.filler(at, image.read(at, 1).unwrap_or_default());
        }
        Ok(())
    }
}

/// The references to the region's end that belong to it, not to whatever starts there.
fn end_pointers<'a>(all: &'a References, region: &Range<Vaddr>) -> Result<&'a [Reference], String> {
    let (image, cfg, end) = (all.image, all.cfg, region.end);
    let at_end = all.within(end..end + 1);
    let starts_here =
        |s: &Section| s.is_allocated() && s.vaddr == end && s.size > 0 && s.name != ".eh_frame_hdr";
    let is_shared = cfg.is_instruction(end)
        || cfg.unwind().address() == Some(end)
        || image.sections().iter().any(starts_here);
    if !is_shared {
        return Ok(at_end);
    }
    // An end is only of use together with a start: in the same function, or the next pointer.
    let together = |a: Vaddr, b: Vaddr| {
        cfg.function_containing(a)
            .map_or(a.0.abs_diff(b.0) <= 8, |f| f.contains(b))
    };
    let starts = || {
        all.within(region.clone())
            .iter()
            .filter_map(|reference| reference.source.address())
    };
    let mut ends = at_end
        .iter()
        .filter_map(|reference| reference.source.address());
    match ends.find(|&at| starts().any(|start| together(at, start))) {
        Some(at) => Err(format!(
            "the pointer at {at} may mean its end or what follows it"
        )),
        None => Ok(&[]),
    }
}

/// The place and new value of the instruction's displacement.
fn repoint(image: &Image, instruction: &Instruction, target: Vaddr) -> Option<(Vaddr, [u8; 4])> {
    let at = Vaddr(instruction.ip());
    let mut decoder = Decoder::new(64, image.read(at, instruction.len())?, DecoderOptions::NONE);
    let decoded = decoder.decode();
    let fields = decoder.get_constant_offsets(&decoded);
    let origin = if instruction.is_ip_rel_memory_operand() {
        instruction.next_ip()
    } else {
        0
    };
    (fields.displacement_size() >= 4).then_some((
        at + fields.displacement_offset() as u64,
        displacement(Vaddr(origin), target)?,
    ))
}

fn word(image: &Image, at: Vaddr) -> Option<i32> {
    Some(i32::from_le_bytes(image.read(at, 4)?.try_into().ok()?))
}
