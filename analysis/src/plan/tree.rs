//! Joins a heap's rules into the tree that the runtime walks at each allocation.

use std::collections::{BTreeMap, BTreeSet};

use harden_cfg::{BranchKind, FrameRule};

use crate::Target;
use crate::profile::{Place, Rule};

#[derive(Clone, Copy)]
pub enum Next {
    /// The rule has matched.
    Leaf,
    /// Go on at this node, with the return address that the rule leads to.
    Node(u32, FrameRule),
}

/// Where a return address leads from a node. Node 0 is the root; with no edge, no rule matches.
pub struct Edge {
    pub node: u32,
    pub place: Option<Place>,
    pub next: Next,
    /// At the root: the rules from here name the objects that the heap does not take.
    pub inverts: bool,
}

fn frame_rule(target: &Target, place: Option<Place>) -> Option<FrameRule> {
    let place = place?;
    target.members[place.member()]
        .cfg
        .frame_rule(place.address())
}

/// Whether the unwind tables lead from each of a rule's calls to the next.
pub fn can_walk(target: &Target, rule: &Rule) -> bool {
    let inner = &rule[..rule.len() - 1];
    inner.iter().all(|&at| frame_rule(target, at).is_some())
}

pub fn build(target: &Target, rules: &BTreeSet<Rule>, inverted: &BTreeSet<Place>) -> Vec<Edge> {
    let mut edges: BTreeMap<(u32, Option<Place>), Next> = BTreeMap::new();
    // The walk passes through the allocator's wrappers without leaving the root.
    for wrapper in target.wrappers() {
        let cfg = &target.members[wrapper.member()].cfg;
        let branches = cfg
            .function_at(wrapper.address())
            .map(|f| cfg.branches_in(f));
        for call in branches
            .into_iter()
            .flatten()
            .filter(|b| b.kind == BranchKind::Call)
        {
            let place = Some(Place::new(wrapper.member(), call.at + call.len.into()));
            edges.extend(frame_rule(target, place).map(|frame| ((0, place), Next::Node(0, frame))));
        }
    }
    join(edges, rules, inverted, &|place| frame_rule(target, place))
}

/// Adds rules to the `edges` of a root.
pub fn join(
    mut edges: BTreeMap<(u32, Option<Place>), Next>,
    rules: &BTreeSet<Rule>,
    inverted: &BTreeSet<Place>,
    frame_rule: &dyn Fn(Option<Place>) -> Option<FrameRule>,
) -> Vec<Edge> {
    // Sorted order puts a rule before the longer ones that it makes needless.
    let mut node_count = 0;
    for rule in rules {
        let mut node = 0;
        for (depth, &place) in rule.iter().enumerate() {
            let next = edges.entry((node, place)).or_insert_with(|| {
                let frame = frame_rule(place).filter(|_| depth + 1 < rule.len());
                frame.map_or(Next::Leaf, |frame| {
                    node_count += 1;
                    Next::Node(node_count, frame)
                })
            });
            let Next::Node(next, _) = *next else { break };
            node = next;
        }
    }
    let edge = |((node, place), next): ((u32, Option<Place>), Next)| Edge {
        node,
        place,
        next,
        inverts: node == 0 && place.is_some_and(|at| inverted.contains(&at)),
    };
    edges.into_iter().map(edge).collect()
}

/// Whether a rule of the tree matches a chain, in which `None` is any place outside the domain.
pub fn matches(edges: &[Edge], chain: impl IntoIterator<Item = Option<Place>>) -> bool {
    let mut node = 0;
    for place in chain {
        match edges.binary_search_by_key(&(node, place), |edge| (edge.node, edge.place)) {
            Ok(found) => match edges[found].next {
                Next::Leaf => return true,
                Next::Node(next, _) => node = next,
            },
            Err(_) => break,
        }
    }
    false
}
