//! The tables for `--sandbox`. `sandbox/tables.h` describes them.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::tables::name;

/// Where a library's `struct links` has the gate for its indirect branches.
pub const LINK_BRANCH: u64 = 72;
/// How many of a function's arguments are followed.
pub const ARGUMENTS: usize = 12;
/// The C library's functions that run the program's handlers. `sandbox/start.c` has them too.
pub const LEAVING_FUNCTIONS: &[&str] =
    &["exit", "quick_exit", "fork", "err", "errx", "verr", "verrx"];

const SONAME_SIZE: usize = 60;
const ABOUT_CHAIN: u64 = 1;
const ABOUT_CALL: u64 = 2;
const ABOUT_ARGUMENTS: u64 = 3;

pub fn note(tables: u64) -> String {
    format!("harden-sandbox 1 at {tables:x}")
}

pub fn mix(hash: u64, number: u64) -> u64 {
    let hash = (hash ^ number).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    hash ^ hash >> 29
}

/// The program's own `name` is empty.
pub fn file_identity(build_id: Option<&[u8]>, name: &str) -> u64 {
    match build_id.and_then(<[u8]>::first_chunk) {
        Some(start) => u64::from_le_bytes(*start),
        None => name.bytes().map(u64::from).fold(0, mix),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Undecided = 1,
    Lent,
    Withheld,
    Doubtful,
}

#[derive(Clone, Default)]
pub struct Facts(BTreeMap<u64, u64>);

impl Facts {
    pub fn chain(&mut self, places: impl Iterator<Item = u64>, fate: Fate) {
        self.0.insert(places.fold(ABOUT_CHAIN, mix), fate as u64);
    }

    pub fn call(&mut self, place: u64) {
        self.0.insert(mix(ABOUT_CALL, place), 1);
    }

    pub fn knows_arguments(&mut self, file: u64) {
        self.0.insert(mix(ABOUT_ARGUMENTS, file), 1);
    }

    pub fn arguments(&mut self, place: u64, bytes: u32) {
        let fact = (mix(ABOUT_ARGUMENTS, place), bytes.into());
        self.0.extend((bytes > 0).then_some(fact));
    }
}

#[derive(Clone)]
pub struct Variable {
    pub file: u64,
    pub code: Range<u64>,
    pub bytes: Range<i32>,
}

#[derive(Clone, Default)]
pub struct Entry {
    pub followed: u16,
    pub unknown: u16,
    pub next_is_taken: u16,
    pub leaves_it_to_caller: bool,
    pub fields: [u32; ARGUMENTS],
}

pub struct Tables<'a> {
    pub facts: &'a Facts,
    pub variables: Vec<Variable>,
    pub entries: Vec<&'a Entry>,
    /// Each one's image, or 0, and its SONAME.
    pub libraries: Vec<(usize, &'a str)>,
    pub first_gate: usize,
    pub closes_stacks: bool,
    pub closes_mappings: bool,
}

impl Tables<'_> {
    /// `None` if a name or an address is too large for its field.
    pub fn encode(mut self) -> Option<Vec<u8>> {
        let counts = [
            self.facts.0.len(),
            self.variables.len(),
            self.entries.len(),
            self.libraries.len(),
            self.first_gate,
        ];
        let mut out = Vec::new();
        for count in counts {
            out.extend(u32::try_from(count).ok()?.to_le_bytes());
        }
        out.extend([self.closes_stacks.into(), self.closes_mappings.into(), 0, 0]);
        for (key, value) in &self.facts.0 {
            out.extend([key.to_le_bytes(), value.to_le_bytes()].concat());
        }
        (self.variables).sort_by_key(|variable| (variable.file, variable.code.start));
        for Variable { file, code, bytes } in &self.variables {
            out.extend(file.to_le_bytes());
            for address in [code.start, code.end] {
                out.extend(u32::try_from(address).ok()?.to_le_bytes());
            }
            out.extend([bytes.start, bytes.end].map(i32::to_le_bytes).concat());
        }
        for entry in &self.entries {
            let leaves = entry.leaves_it_to_caller.into();
            let masks = [entry.followed, entry.unknown, entry.next_is_taken, leaves];
            out.extend(masks.map(u16::to_le_bytes).concat());
            out.extend(entry.fields.map(u32::to_le_bytes).concat());
        }
        for &(image, soname) in &self.libraries {
            out.extend(u32::try_from(image).ok()?.to_le_bytes());
            out.extend(name(soname, SONAME_SIZE)?);
        }
        Some(out)
    }
}
