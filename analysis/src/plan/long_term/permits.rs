//! Lists what the runtime must know to judge an access to long-term secrets outside any gate.
//! `runtime/admission.c` has the rules.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;

use harden_cfg::Exit;
use harden_elf::Vaddr;

use crate::profile::Place;
use crate::{Profile, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fact {
    /// The block never ran.
    Unseen,
    /// A call to the function may be an operation on a key: it was one in the trace, or it never ran.
    KeyOperation,
    /// The function touched objects from this site, or from another in the same function.
    Handles(Place),
}

/// Neighbouring blocks or functions of which one fact holds.
pub struct Permit {
    pub member: usize,
    pub code: Range<Vaddr>,
    pub pieces: usize,
    pub fact: Fact,
}

/// The program's own calls to a function say most about it; failing those, the library's.
fn key_operations(profile: &Profile) -> HashSet<Place> {
    let mut verdicts: HashMap<Place, [Option<bool>; 2]> = HashMap::new();
    for (call, usage) in &profile.needs.calls {
        let verdict = &mut verdicts.entry(call.1).or_default()[usize::from(call.0.is_some())];
        *verdict.get_or_insert(false) |= usage.needy().calls > 0;
    }
    verdicts.retain(|_, [outer, inner]| outer.or(*inner) == Some(true));
    verdicts.into_keys().collect()
}

/// Each function with the sites whose objects it may be given.
fn handlers(target: &Target, profile: &Profile) -> BTreeSet<(Fact, Place)> {
    let mut alike: BTreeMap<Option<Place>, Vec<Place>> = BTreeMap::new();
    for &site in profile.needs.sites.keys() {
        alike
            .entry(target.function_of(site.call()))
            .or_default()
            .push(site);
    }
    // These include the parts that a compiler has split off from a function.
    let by_instruction = profile.accesses.iter().flat_map(|(&at, access)| {
        let sites = access.sites.iter();
        sites.filter_map(move |&site| Some((target.function_of(at)?, site)))
    });
    let mut facts = BTreeSet::new();
    for (function, site) in profile.needs.handlers.iter().copied().chain(by_instruction) {
        let sites = alike
            .get(&target.function_of(site.call()))
            .into_iter()
            .flatten();
        facts.extend(sites.map(|&site| (Fact::Handles(site), function)));
    }
    facts
}

/// Sorted by fact, and then by place.
pub fn plan(target: &Target, profile: &Profile) -> Vec<Permit> {
    let seen = target.functions_seen(profile);
    let wrappers: HashSet<Place> = target.wrappers().collect();
    let operations = &key_operations(profile) - &wrappers;
    let mut permits = Vec::new();
    let mut facts = handlers(target, profile);
    for (index, member) in target.members.iter().enumerate() {
        if !target.is_protocol(index) {
            add_unseen_blocks(&mut permits, target, profile, index);
        }
        let entries = member
            .cfg
            .functions()
            .iter()
            .map(|f| Place::new(index, f.entry));
        let entries = entries.filter(|entry| !seen.contains(entry) || operations.contains(entry));
        facts.extend(entries.map(|entry| (Fact::KeyOperation, entry)));
    }
    for (fact, entry) in facts
        .into_iter()
        .filter(|fact| !target.is_protocol(fact.1.member()))
    {
        let functions = target.members[entry.member()].cfg.functions();
        if let Ok(index) = functions.binary_search_by_key(&entry.address(), |f| f.entry) {
            let previous_end = functions[..index].last().map(|function| function.end);
            add(
                &mut permits,
                fact,
                entry,
                functions[index].end,
                previous_end,
            );
        }
    }
    permits
}

/// Extends the last permit, if that says the same of the piece that ends at `previous_end`.
fn add(
    permits: &mut Vec<Permit>,
    fact: Fact,
    start: Place,
    end: Vaddr,
    previous_end: Option<Vaddr>,
) {
    let member = start.member();
    match permits.last_mut() {
        Some(last)
            if (last.fact, last.member, Some(last.code.end)) == (fact, member, previous_end) =>
        {
            last.code.end = end;
            last.pieces += 1;
        }
        _ => permits.push(Permit {
            member,
            code: start.address()..end,
            pieces: 1,
            fact,
        }),
    }
}

fn add_unseen_blocks(permits: &mut Vec<Permit>, target: &Target, profile: &Profile, index: usize) {
    let functions = target.members[index].cfg.functions();
    let (mut previous_end, mut ran_into) = (None, None);
    for block in functions.iter().flat_map(|function| &function.blocks) {
        let start = Place::new(index, block.start);
        // The tracer starts a block only after a branch.
        let ran = profile.blocks.contains_key(&start) || ran_into == Some(block.start);
        if !ran {
            add(permits, Fact::Unseen, start, block.end, previous_end);
        }
        previous_end = Some(block.end);
        ran_into = previous_end.filter(|_| ran && block.exit == Exit::FallThrough);
    }
}
