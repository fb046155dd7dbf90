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
    let around = |header: usize| {
        let mut waiting = Vec::from_iter(
            predecessors[header]
                .iter()
                .copied()
                .filter(|&from| from >= header),
        );
        let mut blocks = BTreeSet::from_iter((!waiting.is_empty()).then_some(header));
        while let Some(index) = waiting.pop() {
            if blocks.insert(index) {
                (blocks.len() <= MOST_BLOCKS && !is_entered(index)).then_some(())?;
                waiting.extend(&predecessors[index]);
            }
        }
        let calls = |&index: &usize| matches!(function.blocks[index].exit, Exit::Call { .. });
        // The block before it would run on into the hoisted checks.
        let is_rotated = header > 0 && blocks.contains(&(header - 1));
        (!blocks.is_empty() && !is_rotated && !blocks.iter().any(calls)).then_some(())?;
        let all = blocks.iter().flat_map(|&index| &steps[index]);
        let written = all.fold(0, |set, step| set | step.written);
        Some((header, Loop { blocks, written }))
    };
    (0..successors.len()).filter_map(around).collect()
}
