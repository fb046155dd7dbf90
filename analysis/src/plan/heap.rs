//! Chooses which allocations go to the protected heap.
//!
//! Protecting too little leaves a secret readable; protecting an object that the program reads
//! stops the program. No trace sees every caller, so a rule is the shortest chain of calls that is
//! safe under callers that were not seen:
//!
//! - A site that makes objects which the program holds but never reads, such as a key or a cipher's
//!   state, is protected whoever calls it.
//! - Elsewhere an object is protected under the function that both allocates and frees it, since
//!   no caller of that function can get at it. The same goes for a function that the model says
//!   keeps its objects to itself.
//! - If the site also serves objects that the program reads or a peer fills, the chain goes on
//!   until none of those shares it, and until it leaves the functions of the site's own library that
//!   those came through. A decoder takes the same path for any kind of data; its caller does not.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use harden_cfg::BranchKind;
use serde::{Deserialize, Serialize};

use super::tree::{self, Edge};
use super::{Binding, own_memory};
use crate::profile::{Context, Field, Objects, Place, Rule, Tags};
use crate::{Profile, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// The trace saw secrets in its objects.
    HeldSecrets,
    /// The library wipes its objects.
    Wiped,
    /// It asks for the library's secure heap.
    SecureHeap,
    /// Likewise, and no trace reached it.
    SecureHeapUnseen,
    /// It maps scratch memory, says the model.
    Scratch,
}

/// A call that allocates secrets.
pub struct Site {
    /// The call's return address.
    pub place: Place,
    pub reason: Reason,
    pub tags: Tags,
    /// Protected whoever calls it.
    pub always: bool,
    /// How many call chains are protected, and how many held secrets and cannot be.
    pub protected_chains: usize,
    pub unprotected_chains: usize,
}

pub struct Heap {
    pub sites: Vec<Site>,
    pub edges: Vec<Edge>,
    /// What the runtime lets the program use of protected objects.
    pub fields: Vec<Field>,
    /// The C library's stream buffers held secrets.
    pub protect_streams: bool,
    /// Calls that leave a library's own pool for the protected heap, each with its member.
    pub unpooled: Vec<(usize, Binding)>,
}

type Traced<'a> = (&'a Context, &'a Objects);

fn escapes((context, objects): &Traced) -> bool {
    objects.owner_depth > context.calls.len()
}

/// The rules for those contexts of one site that are `wanted`, and how many can have none.
fn rules_for(
    contexts: &[Traced],
    wanted: impl Fn(&Objects) -> bool,
    function_of: impl Fn(Place) -> Option<Place>,
    keepers: &HashSet<Place>,
) -> (BTreeSet<Rule>, usize) {
    let (shared, private): (Vec<Traced>, Vec<Traced>) =
        contexts.iter().partition(|c| c.1.is_shared());
    let private: Vec<Traced> = private.into_iter().filter(|c| wanted(c.1)).collect();
    let general: HashSet<Option<Place>> = (shared.iter().flat_map(|c| &c.0.calls))
        .map(|call| function_of(call.call()))
        .collect();
    // What a secret only chose may be a length, in an object that other callers hand out.
    let is_sure = |objects: &Objects| objects.contents.tags.any() || objects.wiped;
    let opaque = shared.is_empty() && private.iter().any(|c| escapes(c) && is_sure(c.1));
    let rule = |(context, objects): &Traced| {
        let calls = &context.calls;
        let is_keeper = |at: &Place| function_of(at.call()).is_some_and(|f| keepers.contains(&f));
        let keeper = calls.iter().position(is_keeper).map(|index| index + 1);
        let shortest = match opaque {
            true => 1,
            false => objects.owner_depth.clamp(1, keeper.unwrap_or(usize::MAX)),
        };
        let length = (shortest..=calls.len()).find(|&length| {
            let last = calls[length - 1];
            let is_general =
                last.member() == calls[0].member() && general.contains(&function_of(last.call()));
            !is_general
                && !shared
                    .iter()
                    .any(|c| c.0.calls.starts_with(&calls[..length]))
        });
        let known = calls[..length.unwrap_or(calls.len())]
            .iter()
            .copied()
            .map(Some);
        known.chain(length.is_none().then_some(None)).collect()
    };
    let lost = shared.iter().filter(|c| wanted(c.1)).count();
    (private.iter().map(rule).collect(), lost)
}

/// The return addresses of the calls to functions of these names.
fn calls_to(target: &Target, names: &[String]) -> BTreeSet<Place> {
    let entries: HashSet<Place> = target.exported(names).collect();
    let mut places = BTreeSet::new();
    for (index, member) in target.members.iter().enumerate() {
        for call in member
            .cfg
            .branches()
            .iter()
            .filter(|b| b.kind == BranchKind::Call)
        {
            let by_name = member
                .symbol_behind(call)
                .is_some_and(|s| names.contains(&s.name));
            let by_entry = (member.cfg.resolve(call.target))
                .is_some_and(|entry| entries.contains(&Place::new(index, entry)));
            if by_name || by_entry {
                places.insert(Place::new(index, call.at + call.len.into()));
            }
        }
    }
    places
}

pub fn plan(target: &Target, profile: &Profile, is_masked: bool) -> Heap {
    let wrappers: HashSet<Place> = target.wrappers().collect();
    let in_wrapper =
        |site: Place| (target.function_of(site.call())).is_some_and(|f| wrappers.contains(&f));
    let secure: BTreeSet<Place> = (target.models.iter())
        .flat_map(|model| calls_to(target, &model.allocator.secure))
        .collect();

    let keepers = target.models.iter().map(|model| &model.allocator.keepers);
    let keepers = keepers.flat_map(|names| target.exported(names)).collect();

    let mut by_site: BTreeMap<(Place, bool), Vec<Traced>> = secure
        .iter()
        .map(|&site| ((site, false), Vec::new()))
        .collect();
    for traced in &profile.allocations {
        let key = (traced.0.calls[0], traced.0.in_system);
        by_site.entry(key).or_default().push(traced);
    }
    // What a program allocates through the library's wrappers is the program's own.
    by_site.retain(|key, _| !in_wrapper(key.0));

    let streams = ["fgets", "fread", "fgetc", "getc", "fseek", "getline"].map(String::from);
    let stream_calls = calls_to(target, &streams);
    let mut heap = Heap {
        sites: Vec::new(),
        edges: Vec::new(),
        fields: profile.fields.iter().copied().collect(),
        protect_streams: false,
        unpooled: Vec::new(),
    };
    let mut pooled = own_memory::pooled_calls(target);
    let mut all_rules = BTreeSet::new();
    for ((place, in_system), contexts) in by_site {
        let shortest = target.model_of(place.member()).shortest_secret;
        let is_secret = |objects: &Objects| objects.contents.is_secret(shortest, is_masked);
        let any = |test: &dyn Fn(&Objects) -> bool| contexts.iter().any(|c| test(c.1));
        let reason = match (any(&is_secret), secure.contains(&place)) {
            (true, _) => Reason::HeldSecrets,
            (_, true) if profile.sites.contains(&place) => Reason::SecureHeap,
            (_, true) => Reason::SecureHeapUnseen,
            _ if any(&|objects| objects.wiped) => Reason::Wiped,
            _ => continue,
        };
        // The library wipes its general buffers too, so there wiping says nothing.
        let serves_program = any(&Objects::is_shared);
        let wanted = |objects: &Objects| is_secret(objects) || (objects.wiped && !serves_program);
        let (mut rules, mut lost) =
            rules_for(&contexts, wanted, |at| target.function_of(at), &keepers);
        if secure.contains(&place) && !serves_program {
            rules = BTreeSet::from([vec![Some(place)]]);
        }
        let count = rules.len();
        let mut always = rules.contains(&vec![Some(place)]);
        if in_system {
            always = stream_calls.contains(&place);
            heap.protect_streams |= always;
            rules.retain(|_| always);
        } else {
            if let Some(binding) = pooled.remove(&place) {
                // The call is bound once and for all. Where that takes other objects out of the
                // pool too, temporaries are not worth it.
                let lasts = |c: &Traced| escapes(c) && is_secret(c.1) && !c.1.is_shared();
                match always || contexts.iter().any(lasts) {
                    true => heap.unpooled.push((place.member(), binding)),
                    false => rules.clear(),
                }
            }
            rules.retain(|rule| tree::can_walk(target, rule));
            all_rules.extend(rules.iter().cloned());
        }
        lost += count - rules.len();
        let mut tags = Tags::default();
        for (_, objects) in contexts.iter().filter(|c| is_secret(c.1)) {
            tags |= objects.contents.tags;
        }
        if rules.len() + lost > 0 {
            heap.sites.push(Site {
                place,
                reason,
                tags,
                always,
                protected_chains: rules.len(),
                unprotected_chains: lost,
            });
        }
    }
    for place in own_memory::scratch_mappings(target) {
        all_rules.insert(vec![Some(place)]);
        heap.sites.push(Site {
            place,
            reason: Reason::Scratch,
            tags: Tags::default(),
            always: true,
            protected_chains: 1,
            unprotected_chains: 0,
        });
    }
    heap.edges = tree::build(target, &all_rules, &BTreeSet::new());
    heap
}

#[cfg(test)]
mod tests {
    use harden_elf::Vaddr;

    use super::*;
    use crate::profile::Contents;

    /// Function `n` holds the calls from `10 * n + 1` to `10 * n + 9`. Another library starts at 100.
    /// Function 9 is a keeper.
    fn rules(contexts: &[(&[u64], usize, bool)]) -> (Vec<Vec<Option<u64>>>, usize) {
        let traced: Vec<(Context, Objects)> = contexts
            .iter()
            .map(|&(calls, owner_depth, handed_out)| {
                let context = Context {
                    calls: calls
                        .iter()
                        .map(|&at| Place::new(at as usize / 100, Vaddr(at)))
                        .collect(),
                    in_system: false,
                };
                let objects = Objects {
                    contents: Contents {
                        tags: Tags(1),
                        longest_run: 32,
                        dependent: true,
                    },
                    owner_depth,
                    handed_out,
                    ..Objects::default()
                };
                (context, objects)
            })
            .collect();
        let traced: Vec<Traced> = traced.iter().map(|(c, o)| (c, o)).collect();
        let function_of = |at: Place| Some(Place::new(0, Vaddr(at.address().0 / 10)));
        let (rules, lost) = rules_for(
            &traced,
            |_| true,
            function_of,
            &HashSet::from([Place::new(0, Vaddr(9))]),
        );
        let plain = |rule: Rule| rule.iter().map(|at| Some((*at)?.address().0)).collect();
        (rules.into_iter().map(plain).collect(), lost)
    }

    #[test]
    fn an_opaque_object_is_protected_under_any_caller() {
        let found = rules(&[(&[11, 21, 31], 4, false), (&[11, 41], 2, false)]);
        assert_eq!(found, (vec![vec![Some(11)]], 0));
    }

    #[test]
    fn a_temporary_is_protected_under_its_owner() {
        let found = rules(&[(&[11, 21, 31], 2, false)]);
        assert_eq!(found, (vec![vec![Some(11), Some(21)]], 0));
    }

    #[test]
    fn a_chain_does_not_end_in_a_function_that_serves_the_program() {
        let found = rules(&[(&[11, 21, 31, 41], 1, false), (&[11, 22], 3, true)]);
        assert_eq!(found, (vec![vec![Some(11), Some(21), Some(31)]], 1));
    }

    #[test]
    fn what_a_keeper_makes_is_protected_under_any_of_its_callers() {
        let found = rules(&[(&[11, 91, 31], 4, false), (&[11, 21], 3, true)]);
        assert_eq!(found.0, vec![vec![Some(11), Some(91)]]);
    }

    #[test]
    fn a_chain_may_end_in_another_library_once_it_is_set_apart() {
        let found = rules(&[(&[11, 21, 101, 111], 3, false), (&[11, 22, 101], 4, true)]);
        assert_eq!(found.0, vec![vec![Some(11), Some(21), Some(101)]]);
        let found = rules(&[(&[11, 21, 101, 111], 3, false), (&[11, 21, 101], 4, true)]);
        assert_eq!(found.0[0].len(), 4);
    }

    #[test]
    fn a_chain_that_nothing_sets_apart_must_match_to_the_edge_of_the_domain() {
        let found = rules(&[(&[11, 21], 3, false), (&[11, 21, 31], 4, true)]);
        assert_eq!(found.0, vec![vec![Some(11), Some(21), None]]);
    }
}
