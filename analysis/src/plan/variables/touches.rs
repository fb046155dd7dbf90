//! Turns the accesses that a trace saw into bytes that belong together.

use std::collections::{BTreeMap, HashSet};

use harden_elf::{Image, Vaddr};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Register};

use super::bounds::Bounds;
use super::layout::{Layout, Span};

/// How far string functions read past the end of a string.
const OVERHANG: i64 = 31;
const LONGEST_INSTRUCTION: usize = 15;

/// The displacement that is added to a pointer, and whether it may read past an object's end.
fn inspect(image: &Image, at: Vaddr) -> (i64, bool) {
    let bytes = image.read_to_end(at).unwrap_or_default();
    let bytes = &bytes[..bytes.len().min(LONGEST_INSTRUCTION)];
    let instruction = Decoder::with_ip(64, bytes, at.0, DecoderOptions::NONE).decode();
    if instruction.flow_control() != FlowControl::Next {
        return (0, true);
    }
    let displacement = match instruction.memory_base() {
        Register::None | Register::RIP => 0,
        _ => i64::from(instruction.memory_displacement32() as i32),
    };
    (displacement, instruction.memory_size().size() >= 16)
}

pub fn together(
    layout: &Layout,
    bounds: &Bounds,
    touches: &BTreeMap<Vaddr, Vec<Span>>,
) -> Vec<Span> {
    let starting = bounds.claims.iter().filter(|claim| claim.reach.starts);
    let sites = starting.flat_map(|own| {
        own.reach
            .sites
            .iter()
            .map(|site| (site.0, own.origin.target))
    });
    let explained: HashSet<_> = sites.collect();
    let taken = bounds
        .claims
        .iter()
        .filter(|own| own.origin.direct.is_none());
    let taken: HashSet<_> = taken.map(|claim| claim.origin.target).collect();
    let direct = bounds
        .claims
        .iter()
        .filter(|own| own.origin.direct.is_some());
    let direct: HashSet<_> = direct
        .filter_map(|own| Some(own.origin.field?.instruction))
        .collect();

    let mut spans = Vec::new();
    for (at, touched) in touches.iter().filter(|(at, _)| !direct.contains(at)) {
        let (displacement, overhangs) = inspect(layout.image, *at);
        for Span { mut start, mut end } in touched.iter().cloned() {
            let room = layout
                .room(start)
                .filter(|_| layout.symbol_at(start).is_none());
            let Some(room) = room else { continue };
            if overhangs {
                end = (end - OVERHANG).max(start + 1);
            }
            end = end.min(room.end);
            // One instruction may serve two neighbours, each by a pointer of its own.
            let cuts = bounds.starts_in(&(start + 1..end)).collect::<Vec<_>>();
            let base = start - displacement;
            if (room.start..start).contains(&base) && taken.contains(&base) {
                start = base;
            }
            for cut in cuts
                .into_iter()
                .filter(|&cut| explained.contains(&(*at, cut)))
            {
                spans.push(start..cut);
                start = cut;
            }
            spans.push(start..end);
        }
    }
    spans
}
