//! The part of a report that is about the libraries of the domain, and their allocations.

use std::collections::{BTreeMap, BTreeSet};

use harden_analysis::Member;
use harden_analysis::plan::{Reason, Site};
use harden_analysis::profile::{Access, Place, Tags};
use harden_analysis::violations::Domain;
use serde::{Deserialize, Serialize};

use super::Source;
use super::domains::Files;
use crate::analyse::Analysis;

#[derive(Serialize, Deserialize)]
pub struct Library {
    pub soname: String,
    pub(super) source: Source,
    pub functions: usize,
    pub functions_seen: usize,
    pub functions_with_secret_frames: usize,
    pub secret_loads: usize,
    pub secret_stores: usize,
    pub gates: usize,
    pub gates_seen: usize,
    /// The functions that have those gates, by why code outside can reach them.
    pub entries: BTreeMap<String, BTreeSet<u64>>,
    pub calls_bound_directly: usize,
    pub protected_global_pages: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Allocation {
    pub library: String,
    pub vaddr: u64,
    /// The function that holds the call if it is exported, or else the export before it.
    pub near: Option<String>,
    pub reason: Reason,
    /// The inner of the heaps that its objects may go to.
    pub heap: Domain,
    /// Chains that held long-term secrets, and that a protocol library touches.
    pub chains_left_in_connection: usize,
    pub long_term: bool,
    pub connection: bool,
    pub always: bool,
    pub protected_chains: usize,
    pub unprotected_chains: usize,
}

impl Library {
    pub fn new(analysis: &Analysis, index: usize, member: &Member) -> Self {
        let Analysis {
            target,
            profile,
            plan,
            ..
        } = analysis;
        let is_own = |place: &&Place| place.member() == index;
        let functions = |places: &mut dyn Iterator<Item = &Place>| {
            let entries = places
                .filter(is_own)
                .filter_map(|&at| target.function_of(at));
            entries.collect::<BTreeSet<_>>().len()
        };
        let with = |tags: fn(&Access) -> Tags| {
            let accesses = profile.accesses.iter();
            accesses.filter_map(move |(at, access)| tags(access).any().then_some(at))
        };
        let own = &plan.members[index];
        let exported: BTreeSet<u64> = own.gates.symbols.iter().map(|symbol| symbol.1.0).collect();
        let mut entries: BTreeMap<String, BTreeSet<u64>> = BTreeMap::new();
        for gate in &own.gates.gates {
            let reason = if exported.contains(&gate.entry.0) {
                "exported"
            } else {
                "address_taken"
            };
            entries
                .entry(reason.to_owned())
                .or_default()
                .insert(gate.entry.0);
        }
        Self {
            soname: member.soname.clone(),
            source: Source::new(member.image.path(), member.sha256.clone()),
            functions: member.cfg.functions().len(),
            functions_seen: functions(&mut profile.blocks.keys()),
            functions_with_secret_frames: functions(&mut with(|access| access.frame)),
            secret_loads: with(|access| access.loaded).filter(is_own).count(),
            secret_stores: with(|access| access.stored).filter(is_own).count(),
            gates: own.gates.gates.len(),
            gates_seen: own.gates.gates.iter().filter(|gate| gate.seen).count(),
            entries,
            calls_bound_directly: own.bindings.len(),
            protected_global_pages: plan.globals.pages.iter().filter(is_own).count(),
        }
    }
}

impl Allocation {
    pub fn new(analysis: &Analysis, files: &Files, site: &Site) -> Self {
        let spot = files.spot(site.place);
        let needs = analysis.profile.needs.sites.get(&site.place);
        Self {
            library: spot.file,
            vaddr: spot.vaddr,
            near: spot.near,
            heap: match analysis.plan.long_term.sites.contains(&site.place) {
                true => Domain::LongTerm,
                false => Domain::Connection,
            },
            chains_left_in_connection: needs.map_or(0, |needs| needs.shared_chains),
            reason: site.reason,
            long_term: site.tags.long_term(),
            connection: site.tags.connection(),
            always: site.always,
            protected_chains: site.protected_chains,
            unprotected_chains: site.unprotected_chains,
        }
    }
}
