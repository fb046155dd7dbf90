//! Finds the imports that a model warns of in vain, because a workload saw what they do with secrets.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::code::{Callee, Code};
use super::secrets::Secrets;
use super::trace::Trace;
use crate::Target;
use crate::profile::Place;
use crate::profile::workload::Holder;

/// Each as an own file's index and a name. Every call of it ran, and either the model says where its
/// secret lies, or it was given one that own code had allocated.
pub fn followed(
    target: &Target,
    code: &Code,
    trace: &Trace,
    secrets: &Secrets,
) -> BTreeSet<(usize, String)> {
    if (secrets.listed.iter()).any(|secret| secret.exposed_because.is_some()) {
        return BTreeSet::new();
    }
    let is_own_secret = |holder: &Holder| {
        let held = trace.workload.holders.get(holder);
        held.is_some_and(|held| held.is_secret())
            && (trace.chain(holder).first()).is_some_and(|&site| code.is_own(site))
    };
    let touches = (trace.workload.touches.iter()).filter(|(holder, _)| is_own_secret(holder));
    let given: HashSet<Place> = touches
        .flat_map(|(_, touches)| touches)
        .filter_map(|touch| trace.place(*touch.first()?))
        .collect();
    let mut imports: BTreeMap<(usize, String), bool> = BTreeMap::new();
    for (at, call) in code.routines.keys().flat_map(|&entry| code.sites(entry)) {
        if let Callee::Library(name) = &call.callee {
            let mut rules = target.models.iter().flat_map(|model| &model.secret);
            let is_followed = trace.ran(at)
                && (given.contains(&at) || rules.any(|rule| rule.functions.contains(name)));
            let import = (at.member() - code.first, name.clone());
            *imports.entry(import).or_insert(true) &= is_followed;
        }
    }
    imports.retain(|_, is_followed| *is_followed);
    imports.into_keys().collect()
}
