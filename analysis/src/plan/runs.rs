//! Gates around runs of instructions, for a function that is to have a domain open only briefly.

use std::collections::{BTreeMap, BTreeSet};

use harden_cfg::{Block, Cfg, Exit, Function};
use harden_elf::{Image, Vaddr};

use crate::violations::Domain;

/// CryptoMPK's figures: an instruction in a loop counts ten times, and a function with this share of
/// accesses to secrets is better served by one gate.
const LOOP_WEIGHT: usize = 10;
pub const DENSE: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    Before(Vaddr),
    After(Vaddr),
}

/// Closing what is not open does no harm, so other paths may lead to the `closes`.
#[derive(Debug)]
pub struct Run {
    pub domain: Domain,
    pub opens: Moment,
    pub closes: Vec<Moment>,
    /// It encloses a whole loop.
    pub hoisted: bool,
}

impl Moment {
    pub fn instruction(self) -> Vaddr {
        let (Self::Before(at) | Self::After(at)) = self;
        at
    }
}

/// The instructions of one function that need a domain.
pub type Accesses = BTreeMap<Vaddr, Domain>;

pub fn is_dense(image: &Image, cfg: &Cfg, function: &Function, accesses: &Accesses) -> bool {
    let in_loops: BTreeSet<Vaddr> = cfg.loops(function).into_iter().flatten().collect();
    let (mut secret, mut all) = (0, 0);
    for block in &function.blocks {
        let weight = if in_loops.contains(&block.start) {
            LOOP_WEIGHT
        } else {
            1
        };
        secret += weight * accesses.range(block.start..block.end).count();
        all += weight * block.memory_instructions(image).count();
    }
    secret as f64 >= DENSE * all as f64
}

/// Whether execution goes on to the next instruction after the one at `at`.
pub fn can_enclose(cfg: &Cfg, at: Vaddr) -> bool {
    let falls_through = |block: &Block| at != block.last() || block.exit == Exit::FallThrough;
    cfg.is_instruction(at) && cfg.block_containing(at).is_some_and(falls_through)
}

/// The moments around a loop that calls nothing and has one way in.
fn around_loop(
    cfg: &Cfg,
    function: &Function,
    body: &BTreeSet<Vaddr>,
    in_loops: &BTreeSet<Vaddr>,
) -> Option<(Moment, Vec<Moment>)> {
    let (inside, outside): (Vec<&Block>, Vec<&Block>) =
        (function.blocks.iter()).partition(|block| body.contains(&block.start));
    let is_plain = |block: &&Block| {
        matches!(
            block.exit,
            Exit::FallThrough | Exit::Jump(_) | Exit::Conditional(_)
        )
    };
    let is_hidden = |block: &&Block| block.entered_indirectly || block.start == function.entry;
    let leads_in = |block: &&Block| cfg.successors(block).any(|to| body.contains(&to));
    let ways_in: Vec<&Block> = outside.into_iter().filter(leads_in).collect();
    let [way_in] = ways_in[..] else { return None };
    let blocks = || inside.iter().copied().chain([way_in]);
    if !blocks().all(|block| is_plain(&block)) || inside.iter().any(is_hidden) {
        return None;
    }
    let exits = blocks().flat_map(|block| cfg.successors(block));
    let exits: BTreeSet<Vaddr> = exits.filter(|to| !body.contains(to)).collect();
    // A call cannot be moved, and another loop's gate must not be undone.
    let can_close = |&at: &Vaddr| {
        let starts_with_call = |b: &Block| b.last() == at && matches!(b.exit, Exit::Call { .. });
        !in_loops.contains(&at)
            && function
                .block_containing(at)
                .is_some_and(|b| !starts_with_call(b))
    };
    let opens = match way_in.exit {
        Exit::FallThrough => Moment::After(way_in.last()),
        _ => Moment::Before(way_in.last()),
    };
    (exits.iter().all(can_close) && !in_loops.contains(&way_in.start))
        .then(|| (opens, exits.into_iter().map(Moment::Before).collect()))
}

/// One run for each loop that allows it, and otherwise one for each block.
pub fn plan(cfg: &Cfg, function: &Function, accesses: &Accesses) -> Vec<Run> {
    let mut by_block: BTreeMap<Vaddr, Accesses> = BTreeMap::new();
    for block in &function.blocks {
        for (&at, &domain) in accesses.range(block.start..block.end) {
            by_block.entry(block.start).or_default().insert(at, domain);
        }
    }
    let loops = cfg.loops(function);
    let in_loops = loops.iter().flatten().copied().collect();
    let mut runs = Vec::new();
    for body in &loops {
        let needed = body.iter().filter_map(|start| by_block.get(start));
        let domain = needed.flat_map(Accesses::values).max().copied();
        if let Some((domain, (opens, closes))) =
            domain.zip(around_loop(cfg, function, body, &in_loops))
        {
            by_block.retain(|start, _| !body.contains(start));
            runs.push(Run {
                domain,
                opens,
                closes,
                hoisted: true,
            });
        }
    }
    runs.extend(by_block.values().filter_map(|accesses| {
        Some(Run {
            domain: *accesses.values().max()?,
            opens: Moment::Before(*accesses.keys().next()?),
            closes: vec![Moment::After(*accesses.keys().next_back()?)],
            hoisted: false,
        })
    }));
    runs
}
