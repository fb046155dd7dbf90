//! Finds the loops that checks can be hoisted from: small ones with one way in and no call.

use std::collections::{BTreeSet, HashMap};

use harden_cfg::{Exit, Function};

use super::steps::{Set, Step};

const MOST_BLOCKS: usize = 64;

pub struct Loop {
    pub blocks: BTreeSet<usize>,
    pub written: Set,
}

/// By the index of the block that each round starts with.
pub fn find(
    function: &Function,
    successors: &[Vec<usize>],
    steps: &[Vec<Step>],
    is_entered: &dyn Fn(usize) -> bool,
) -> HashMap<usize, Loop> {
    let mut predecessors = vec![Vec::new(); successors.len()];
    for (from, all) in successors.iter().enumerate() {
        all.iter().for_each(|&to| predecessors[to].push(from));
    }
    let around = |header: usize, latches: &[usize]| {
        let (mut waiting, mut blocks) = (latches.to_vec(), BTreeSet::from([header]));
        while let Some(index) = waiting.pop() {
            if blocks.insert(index) {
                (blocks.len() <= MOST_BLOCKS && !is_entered(index)).then_some(())?;
                waiting.extend(&predecessors[index]);
            }
        }
        let calls = |&index: &usize| matches!(function.blocks[index].exit, Exit::Call { .. });
        // The block before it would run on into the hoisted checks.
        let is_rotated = header > 0 && blocks.contains(&(header - 1));
        (!is_rotated && !blocks.iter().any(calls)).then_some(())?;
        let all = blocks.iter().flat_map(|&index| &steps[index]);
        let written = all.fold(0, |set, step| set | step.written);
        Some(Loop { blocks, written })
    };
    // Nested loops may share their header. The inner one counts if it changes fewer pointers.
    let best = |header: usize| {
        let all = &predecessors[header];
        let latches = &all[all.partition_point(|&from| from < header)..];
        let accesses = steps[header].iter().flat_map(|step| &step.accesses);
        let pointers = accesses.fold(0, |set, access| set | access.pointer.registers());
        let found = [latches, latches.get(..1)?].map(|latches| around(header, latches));
        let changed = |each: &Loop| (each.written & pointers).count_ones();
        Some((header, found.into_iter().flatten().min_by_key(changed)?))
    };
    (0..successors.len()).filter_map(best).collect()
}
