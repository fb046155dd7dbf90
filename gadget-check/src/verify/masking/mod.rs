//! Checks a file's masked copies, and the tables that lead the runtime to them.
//!
//! `runtime/mask/layout.h` defines both. That a copy computes what its original does is not checked.

mod code;
mod stores;
mod tables;

use std::ops::Range;

use super::loaded::{INT3, Loaded};
use super::record::number;
use super::{Check, Error, Verdict};

const PREFIX: &str = "harden-mask ";
const PAGE: u64 = 4096;
const SECTION: &[u8] = b".harden.mask";

/// `struct mask_image`. Each table is an address and a count.
struct Description {
    generator: u64,
    links: u64,
    code: Range<u64>,
    entries: (u64, u64),
    origins: (u64, u64),
    variables: (u64, u64),
    pointers: (u64, u64),
}

impl Description {
    fn read(file: &Loaded, at: u64) -> Option<Self> {
        let [fields] = tables::read::<12>(file, (at, 1))?[..] else {
            return None;
        };
        let pair = |index: usize| (fields[index], fields[index + 1]);
        Some(Self {
            generator: fields[0],
            links: fields[1],
            code: fields[2]..fields[2] + fields[3],
            entries: pair(4),
            origins: pair(6),
            variables: pair(8),
            pointers: pair(10),
        })
    }
}

pub fn note<'a>(file: &Loaded<'a>) -> Option<&'a str> {
    file.notes.iter().find_map(|note| note.strip_prefix(PREFIX))
}

/// Leaves traps in place of the copies, so that no later check takes them for stubs.
pub fn check_and_remove(file: &mut Loaded, verdict: &mut Verdict) -> Result<(), Error> {
    let Some(note) = note(file) else {
        if let Some(section) = file.sections.iter().find(|own| own.name == SECTION) {
            let text = "the runtime is not told of this masked code";
            verdict.fail_at(Check::Mask, section.range.start, text);
        }
        return Ok(());
    };
    let at = note.strip_prefix("1 at ").and_then(number);
    let description = Description::read(file, at.ok_or(Error::Version)?);
    let is_code = |Description { code, .. }: &Description| {
        let segment = file.segment(code.start);
        segment.is_some_and(|own| own.is_executable() && code.end <= own.stored().end)
    };
    let Some(description) = description.filter(is_code) else {
        verdict.fail(Check::Mask, "the description of its masked code is damaged");
        return Ok(());
    };
    if let Some(starts) = code::check(file, &description, verdict) {
        tables::check(file, &description, &starts, verdict);
    }
    let Range { start, end } = description.code;
    if let Some(bytes) = file.bytes_mut(start, (end - start) as usize) {
        bytes.fill(INT3);
    }
    Ok(())
}
