//! Reads the notes in which each edit keeps what it replaced.

use std::ops::Range;

use super::Error;
use super::loaded::Loaded;

const PREFIX: &str = "harden-changes ";
const VERSION: &str = "1 ";
const RED_ZONE: u64 = 128;

pub struct Original {
    pub at: u64,
    pub bytes: Vec<u8>,
}

impl Original {
    pub fn end(&self) -> u64 {
        self.at.saturating_add(self.bytes.len() as u64)
    }
}

pub struct MovedData {
    pub region: Range<u64>,
    pub copy: u64,
}

impl MovedData {
    pub fn shift(&self) -> u64 {
        self.copy.wrapping_sub(self.region.start)
    }
}

#[derive(Default)]
pub struct Edit {
    pub number: usize,
    /// Instructions, and how many bytes below rsp they may keep values in.
    pub code: Vec<(Original, u64)>,
    pub refused_allocations: Vec<Original>,
    pub fillers: Vec<Original>,
    pub data: Vec<MovedData>,
    pub distances: Vec<u64>,
    pub stubs: Vec<Range<u64>>,
    /// Checked copies of the functions, and what the jumps to them replace.
    pub copies: Vec<Range<u64>>,
    pub entrances: Vec<Original>,
    /// A function, and another that its calls may now go to.
    pub unpooled: Vec<(u64, u64)>,
}

/// The edits in the order in which they were made, or `None` if one is damaged or missing.
pub fn read(file: &Loaded) -> Result<Option<Vec<Edit>>, Error> {
    let notes = file.notes.iter().filter_map(|n| n.strip_prefix(PREFIX));
    let texts = notes.map(|note| note.strip_prefix(VERSION).ok_or(Error::Version));
    let texts: Vec<_> = texts.collect::<Result<_, _>>()?;
    let Some(mut edits) = texts.into_iter().map(parse).collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    edits.sort_by_key(|edit| edit.number);
    let is_complete = edits.iter().zip(1..).all(|(edit, n)| edit.number == n);
    let ranges = edits.iter().flat_map(|edit| {
        let data = edit.data.iter().map(|moved| &moved.region);
        data.chain(&edit.stubs).chain(&edit.copies)
    });
    Ok((is_complete && file.has_room_for(ranges)).then_some(edits))
}

fn parse(text: &str) -> Option<Edit> {
    let mut entries = text.split("; ");
    let mut edit = Edit {
        number: entries.next()?.strip_prefix("edit ")?.parse().ok()?,
        ..Edit::default()
    };
    for entry in entries {
        match entry.split(' ').collect::<Vec<_>>()[..] {
            ["code", at, bytes] => edit.code.push((original(at, bytes)?, RED_ZONE)),
            ["go", at, bytes] => edit.code.push((original(at, bytes)?, 0)),
            ["nokeys", at, bytes] => edit.refused_allocations.push(original(at, bytes)?),
            ["filler", at, bytes] => edit.fillers.push(original(at, bytes)?),
            ["data", start, end, copy] => edit.data.push(MovedData {
                region: range(start, end)?,
                copy: number(copy)?,
            }),
            ["distance", at] => edit.distances.push(number(at)?),
            ["unpooled", from, to] => edit.unpooled.push((number(from)?, number(to)?)),
            ["stubs", start, end] => edit.stubs.push(range(start, end)?),
            ["copies", start, end] => edit.copies.push(range(start, end)?),
            ["entrance", at, bytes] => edit.entrances.push(original(at, bytes)?),
            _ => return None,
        }
    }
    Some(edit)
}

pub fn number(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok()
}

fn range(start: &str, end: &str) -> Option<Range<u64>> {
    Some(number(start)?..number(end)?).filter(|range| !range.is_empty())
}

fn original(at: &str, digits: &str) -> Option<Original> {
    let byte = |index| u8::from_str_radix(digits.get(index..index + 2)?, 16).ok();
    let bytes = (0..digits.len().max(1)).step_by(2).map(byte);
    Some(Original {
        at: number(at)?,
        bytes: bytes.collect::<Option<_>>()?,
    })
}
