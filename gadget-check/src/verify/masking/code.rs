//! Reads masked code from end to end: where its branches lead, and whether its stores are masked.

use super::stores::Stores;
use super::{Description, PAGE};
use crate::verify::loaded::{INT3, Loaded};
use crate::verify::{Check, Verdict};
use crate::xed::{self, Instruction};

/// `call [rax]`, which asks the loader for the place of a thread-local variable.
const DESCRIPTOR_CALL: [u8; 2] = [0xff, 0x10];
const MOST_PROBLEMS: usize = 20;

/// Where its instructions start.
pub struct Starts {
    first: u64,
    bits: Vec<u64>,
}

impl Starts {
    pub fn contains(&self, at: u64) -> bool {
        let offset = at.wrapping_sub(self.first);
        let word = self.bits.get((offset / 64) as usize);
        word.is_some_and(|word| word >> (offset % 64) & 1 != 0)
    }

    fn insert(&mut self, at: u64) {
        let offset = at - self.first;
        self.bits[(offset / 64) as usize] |= 1 << (offset % 64);
    }
}

/// `None` if it cannot be decoded.
pub fn check(file: &Loaded, own: &Description, verdict: &mut Verdict) -> Option<Starts> {
    let bytes = file.read(own.code.clone())?;
    let mut starts = Starts {
        first: own.code.start,
        bits: vec![0; bytes.len().div_ceil(64)],
    };
    let (mut end, mut branches, mut problems) = (own.code.start, Vec::new(), Vec::new());
    let mut stores = Stores::default();
    for instruction in xed::sweep(&bytes, own.code.start) {
        let at = instruction.address();
        starts.insert(at);
        end = instruction.end();
        verdict.masked_instructions += usize::from(instruction.bytes() != [INT3]);
        if instruction.is_branch() {
            stores.forget();
            branches.extend(instruction.branch_target().map(|target| (at, target)));
            if !keeps_to_links(&instruction, own.links) {
                problems.push((at, "this leaves masked code, and not through a link"));
            }
        } else if !stores.admit(&instruction, file) {
            problems.push((at, "this store to masked memory has no mask"));
        }
    }
    let is_whole = end == own.code.end;
    if is_whole {
        let strays = branches.iter().filter(|branch| !starts.contains(branch.1));
        problems.extend(strays.map(|branch| (branch.0, "this leads to no masked instruction")));
    } else {
        problems.push((end, "this masked code cannot be decoded"));
    }
    for (at, text) in problems.into_iter().take(MOST_PROBLEMS) {
        verdict.fail_at(Check::Mask, at, text);
    }
    is_whole.then_some(starts)
}

fn keeps_to_links(branch: &Instruction, links: u64) -> bool {
    match branch.rip_target().map(|slot| slot.wrapping_sub(links)) {
        Some(link) => link.is_multiple_of(8) && (8..PAGE).contains(&link),
        None => {
            branch.branch_target().is_some()
                || branch.mnemonic() == "RET_NEAR"
                || branch.bytes() == DESCRIPTOR_CALL
        }
    }
}
