//! Decides what becomes of the objects of each allocating chain of calls, by as few calls as will do.

use std::collections::{BTreeMap, BTreeSet};

use harden_runtime::sandbox::Fate;

use super::files::Files;
use crate::profile::Place;
use crate::profile::workload::{CHAIN_DEPTH, Holder};

/// The first call is often a wrapper's, whose other callers should not lend their objects too.
const SHORTEST_LENT: usize = 2;

/// `None` stands for the end of the stack, or the gate of a callback.
pub type Prefix = Vec<Option<Place>>;

struct Chain {
    calls: Prefix,
    is_lent: bool,
    /// Other pieces of its blocks may be lent another time.
    is_pool: bool,
}

fn calls_of(files: &Files, holder: &Holder) -> Option<Prefix> {
    let (Holder::Heap { calls, .. } | Holder::Mapping { calls }) = holder else {
        return None;
    };
    let outside = calls.iter().take_while(|&&at| !files.has_gates(at));
    let mut prefix: Prefix = outside.copied().map(Some).collect();
    if prefix.len() < CHAIN_DEPTH {
        prefix.push(None);
    }
    Some(prefix)
}

/// All of `chains` start with `prefix`. `has_lent_kin` if others with a shorter one were lent.
fn split(prefix: Prefix, chains: Vec<Chain>, has_lent_kin: bool, out: &mut Vec<(Prefix, Fate)>) {
    let depth = prefix.len();
    let lent = chains.iter().filter(|chain| chain.is_lent).count();
    let ends_lent = (chains.iter()).any(|chain| chain.is_lent && chain.calls.len() == depth);
    let fate = match lent {
        _ if depth == 0 => Fate::Undecided,
        0 if has_lent_kin || chains.iter().any(|chain| chain.is_pool) => Fate::Doubtful,
        0 => Fate::Withheld,
        _ if ends_lent || (lent == chains.len() && depth >= SHORTEST_LENT) => Fate::Lent,
        _ => Fate::Undecided,
    };
    out.extend((depth > 0).then(|| (prefix.clone(), fate)));
    if fate != Fate::Undecided {
        return;
    }
    let mut groups: BTreeMap<Option<Place>, Vec<Chain>> = BTreeMap::new();
    for chain in chains.into_iter().filter(|chain| chain.calls.len() > depth) {
        groups.entry(chain.calls[depth]).or_default().push(chain);
    }
    for (next, group) in groups {
        split([&prefix[..], &[next]].concat(), group, depth > 0, out);
    }
}

/// `logged` are the starts of further chains that are lent.
pub fn decide(files: &Files, logged: Vec<Vec<Place>>) -> Vec<(Prefix, Fate)> {
    let workload = files.workload;
    let pools = BTreeSet::from_iter(workload.pools.iter().map(|(_, block)| block));
    let lent = workload.loans.lent.iter().map(|holder| (holder, true));
    let unlent = workload.loans.unlent.iter().map(|holder| (holder, false));
    let traced = lent.chain(unlent).filter_map(|(holder, is_lent)| {
        Some(Chain {
            calls: calls_of(files, holder)?,
            is_lent,
            is_pool: pools.contains(holder),
        })
    });
    let logged = logged.into_iter().map(|calls| Chain {
        calls: match calls.is_empty() {
            true => vec![None],
            false => calls.into_iter().map(Some).collect(),
        },
        is_lent: true,
        is_pool: false,
    });
    let mut fates = Vec::new();
    split(
        Vec::new(),
        traced.chain(logged).collect(),
        false,
        &mut fates,
    );
    fates
}
