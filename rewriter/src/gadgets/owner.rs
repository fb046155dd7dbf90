//! Decides whether a sequence near code is padding, instructions or data.

use std::ops::Range;

use harden_cfg::Cfg;
use harden_elf::{Image, Segment, Vaddr, abi};
use iced_x86::Instruction;

use super::references::References;
use super::sequence::Sequence;
use crate::mover::{has_computed_jump, instructions_over};

/// Filler between functions is no longer than their alignment. More than that, with no reference
/// to it, is likely reached in some way that was not understood.
const LONGEST_FILLER: u64 = 64;

pub(super) enum Owner {
    /// This byte of the sequence is never run or read.
    Padding(Vaddr),
    Code(Vec<Instruction>),
    /// The whole of the data that holds it: a section, or the stretch between two pieces of code.
    Data(Range<Vaddr>),
}

pub(super) fn segment_of(image: &Image, at: Vaddr) -> Option<&Segment> {
    image
        .segments()
        .iter()
        .find(|segment| segment.is_executable() && at - segment.vaddr < segment.file_size)
}

pub(super) fn of(
    image: &Image,
    cfg: &Cfg,
    references: &References,
    sequence: &Sequence,
) -> Result<Owner, String> {
    let has_known_jumps = |at| {
        !cfg.function_containing(at)
            .is_some_and(|f| has_computed_jump(image, cfg, f))
    };
    if let Some(at) = sequence
        .bytes()
        .find(|&at| cfg.is_padding(at) && has_known_jumps(at))
    {
        return Ok(Owner::Padding(at));
    }
    let instructions = instructions_over(image, cfg, sequence.range());
    if !instructions.is_empty() {
        return Ok(Owner::Code(instructions));
    }
    let at = sequence.at;
    if let Some(island) = cfg
        .data_in_code_after(at)
        .filter(|island| island.contains(&at))
    {
        let holds_tables = || {
            image
                .segments()
                .iter()
                .any(|s| !s.is_load() && s.file_size > 0 && island.contains(&s.vaddr))
        };
        if references.any_within(island.start..at + 3) || holds_tables() {
            return Ok(Owner::Data(island.clone()));
        }
        let neighbours = [Vaddr(island.start.0.saturating_sub(1)), island.end];
        let is_filler = island.end - island.start <= LONGEST_FILLER
            && !references.any_within(island.clone())
            && references.stray_near(island).is_none()
            && neighbours.into_iter().all(has_known_jumps);
        return is_filler.then_some(Owner::Padding(at)).ok_or_else(|| {
            format!(
                "nothing refers to the bytes from {}, so they may be code or data",
                island.start
            )
        });
    }
    let sections = || {
        image
            .sections()
            .iter()
            .filter(|s| s.is_allocated() && s.kind != abi::SHT_NOBITS)
    };
    if let Some(section) = sections()
        .find(|s| !s.is_executable() && sequence.bytes().any(|at| (s.vaddr..s.end()).contains(&at)))
    {
        return Ok(Owner::Data(section.vaddr..section.end()));
    }
    let before = sections()
        .filter(|section| section.vaddr <= at)
        .map(|section| section.end())
        .max();
    match before {
        Some(end) if end <= at && !references.any_within(end..at + 3) => Ok(Owner::Padding(at)),
        _ => Err(
            "it shares a page with code, and lies in a header or in bytes of unknown use".into(),
        ),
    }
}
