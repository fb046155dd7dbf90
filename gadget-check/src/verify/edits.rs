//! Checks each recorded edit against the file as that edit left it, and then undoes it.

use std::collections::BTreeSet;
use std::ops::Range;

use super::loaded::{INT3, Loaded};
use super::record::{self, Edit, MovedData, Original};
use super::{Check, Error, Verdict, equivalence, shapes, template};

const STUB_SECTION: &[u8] = b".harden.stubs";

/// The edits that `stock` already has are part of what the file is compared with, and stay.
pub fn check_and_undo(
    file: &mut Loaded,
    stock: Option<&Loaded>,
    verdict: &mut Verdict,
) -> Result<(), Error> {
    let Some(edits) = record::read(file)? else {
        verdict.fail(Check::Record, "its record of changes is damaged");
        return Ok(());
    };
    for section in file.sections.iter().filter(|s| s.name == STUB_SECTION) {
        let mut recorded = edits.iter().flat_map(|edit| &edit.stubs);
        if !recorded.any(|stubs| section.range.contains(&stubs.start)) {
            let text = "moved code has no record of its originals";
            verdict.fail_at(Check::Record, section.range.start, text);
        }
    }
    let inherited = stock.map(record::read).transpose()?.flatten();
    let inherited = inherited.map_or(0, |edits| edits.len());
    for edit in edits.iter().skip(inherited).rev() {
        check_code(file, edit, verdict);
        check_entrances(file, edit, verdict);
        check_allocations(file, edit, shapes::NO_KEYS, verdict);
        if undo(file, edit).is_none() {
            let text = "its record of changes names bytes that it does not have";
            verdict.fail(Check::Record, text);
        }
        check_allocations(file, edit, shapes::KEY_ALLOCATION, verdict);
        for moved in edit.data.iter().filter(|m| !is_copied(file, edit, m)) {
            let start = moved.region.start;
            let text = format!("this is not an inert copy of the data at {start:#x}");
            verdict.fail_at(Check::Data, moved.copy, text);
        }
    }
    Ok(())
}

fn check_code(file: &Loaded, edit: &Edit, verdict: &mut Verdict) {
    let earlier = verdict.problems.len();
    let mut reached = BTreeSet::new();
    for (original, red_zone) in &edit.code {
        match equivalence::prove(file, edit, original, *red_zone) {
            Ok(proof) => {
                verdict.rewritten_instructions += proof.instructions;
                reached.extend(proof.replacement.into_iter().flatten());
            }
            Err(cause) => verdict.fail_at(Check::Instruction, original.at, cause),
        }
    }
    // A failed proof has not reached the rest of its stub.
    if verdict.problems.len() > earlier {
        return;
    }
    let sites = edit.code.iter().map(|(original, _)| original);
    let replaced = sites.chain(&edit.fillers).map(|old| old.at..old.end());
    for range in replaced.chain(edit.stubs.iter().cloned()) {
        if let Some(at) = first_stray_byte(file, range, &reached) {
            let text = "these bytes are neither a trap nor part of a rewritten instruction";
            verdict.fail_at(Check::Instruction, at, text);
        }
    }
}

fn check_entrances(file: &Loaded, edit: &Edit, verdict: &mut Verdict) {
    for site in &edit.entrances {
        let jump =
            template::matches(file, site.at, &["jmp {copy}"]).filter(|j| j.end == site.end());
        let copy = jump.and_then(|jump| jump.get("copy"));
        if !copy.is_some_and(|at| edit.copies.iter().any(|copies| copies.contains(&at))) {
            verdict.fail_at(
                Check::Instruction,
                site.at,
                "this is not a jump to checked code",
            );
        }
    }
}

fn check_allocations(file: &Loaded, edit: &Edit, shape: &[&'static str], verdict: &mut Verdict) {
    for site in &edit.refused_allocations {
        if template::matches(file, site.at, shape).is_none_or(|found| found.end != site.end()) {
            let text = "this is not a `pkey_alloc` that was made to fail";
            verdict.fail_at(Check::Instruction, site.at, text);
        }
    }
}

fn first_stray_byte(file: &Loaded, range: Range<u64>, reached: &BTreeSet<u64>) -> Option<u64> {
    let mut bytes = range.clone().zip(file.rest(range.start));
    let stray = bytes.find(|&(at, &byte)| byte != INT3 && !reached.contains(&at));
    stray.map(|(at, _)| at)
}

fn undo(file: &mut Loaded, edit: &Edit) -> Option<()> {
    let sites = edit.code.iter().map(|(original, _)| original);
    for Original { at, bytes } in sites
        .chain(&edit.fillers)
        .chain(&edit.refused_allocations)
        .chain(&edit.entrances)
    {
        file.bytes_mut(*at, bytes.len())?.copy_from_slice(bytes);
    }
    for stubs in edit.stubs.iter().chain(&edit.copies) {
        let size = (stubs.end - stubs.start) as usize;
        file.bytes_mut(stubs.start, size)?.fill(INT3);
    }
    Some(())
}

/// The copy holds the original's bytes, except that its distances to code are from its own place.
fn is_copied(file: &Loaded, edit: &Edit, moved: &MovedData) -> bool {
    let MovedData { region, copy } = moved;
    let compare = || {
        let mut expected = file.read(region.clone())?.into_owned();
        for at in edit.distances.iter().filter(|at| region.contains(at)) {
            let word = expected[(at - region.start) as usize..].first_chunk_mut()?;
            let distance = u32::from_le_bytes(*word).wrapping_sub(moved.shift() as u32);
            *word = distance.to_le_bytes();
        }
        Some(file.is_data(*copy) && file.rest(*copy).starts_with(&expected))
    };
    compare() == Some(true)
}
