//! Reduces the traced call trees to what placing the long-term domain's gates takes.
//!
//! Whether an object is long-term is known only once every trace has ended, since all objects of
//! one origin share a heap. So the trees are kept whole until then.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::rules::distinguish;
use crate::Target;
use crate::profile::{Call, Context, Cost, LONG_CALL, Needs, Objects, Place, Step};

/// A function on one path, in one process. Its parent comes before it.
pub struct Node {
    pub parent: Option<usize>,
    pub call: Call,
    /// Without its callees.
    pub cost: Cost,
    pub secret_accesses: u64,
    pub holds_long_term: bool,
    pub reaches_up: bool,
    pub calls_program: bool,
}

/// All objects that were allocated on one path. Paths that differ only in tail calls have the same
/// context, and only their gates can set them apart.
pub struct Origin {
    pub context: Context,
    /// One held a long-term secret of the model's shortest length.
    pub long_term: bool,
}

/// The trees of all processes, and which of their nodes touched objects of which origins.
#[derive(Default)]
pub struct Trees {
    pub nodes: Vec<Node>,
    pub origins: Vec<Origin>,
    pub touches: Vec<(usize, usize)>,
    /// Those of the touches that made the objects.
    pub allocations: Vec<(usize, usize)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    /// Of a site that makes no long-term objects, or never protected.
    Other,
    LongTerm,
    /// Holds no long-term secret, but serves only covered code. Either heap will do, and leaving it
    /// without a rule keeps the runtime's walks short.
    Enclosed,
    /// Holds no long-term secret, and must stay within reach of the connection domain.
    Connection,
    /// Likewise, and its call chain is also that of long-term objects, so no rule can tell them apart.
    Aliased,
}

/// What follows for a node from those above and below it.
#[derive(Clone, Copy, Default)]
struct Facts {
    covered: bool,
    under_protocol: bool,
    needy: bool,
    tied: bool,
    must_stay_closed: bool,
    allocates: bool,
    accesses: u64,
    secret_accesses: u64,
}

struct Reduction<'a> {
    target: &'a Target,
    trees: &'a Trees,
    /// As in the trees, with the allocator's wrappers replaced by their callers.
    touches: Vec<(usize, usize)>,
    classes: Vec<Class>,
    facts: Vec<Facts>,
}

pub fn reduce(target: &Target, trees: &Trees, allocations: &BTreeMap<Context, Objects>) -> Needs {
    let wrappers: HashSet<Place> = target.wrappers().collect();
    let outside_wrappers = |mut node: usize| {
        while wrappers.contains(&trees.nodes[node].call.1) {
            node = trees.nodes[node].parent?;
        }
        Some(node)
    };
    let touches = trees.touches.iter();
    let mut reduction = Reduction {
        target,
        trees,
        touches: (touches.filter_map(|&(node, what)| Some((outside_wrappers(node)?, what))))
            .collect(),
        classes: Vec::new(),
        facts: vec![Facts::default(); trees.nodes.len()],
    };
    let mut needs = Needs::default();
    reduction.find_long_term(allocations, &wrappers, &mut needs);
    reduction.look_down();
    reduction.look_up();
    reduction.find_enclosed();
    reduction.find_aliased();
    reduction.find_ties();
    reduction.add_rules(&mut needs);
    reduction.add_calls(&mut needs);
    needs.handlers = (trees.touches.iter())
        .map(|&(node, what)| {
            (
                trees.nodes[node].call.1,
                trees.origins[what].context.calls[0],
            )
        })
        .filter(|(_, site)| needs.sites.contains_key(site))
        .collect();
    needs
}

impl Reduction<'_> {
    fn is_protocol(&self, node: usize) -> bool {
        self.target
            .is_protocol(self.trees.nodes[node].call.1.member())
    }

    fn find_long_term(
        &mut self,
        allocations: &BTreeMap<Context, Objects>,
        wrappers: &HashSet<Place>,
        needs: &mut Needs,
    ) {
        let origins = &self.trees.origins;
        let by_protocol = self.touches.iter().filter(|t| self.is_protocol(t.0));
        let by_protocol: HashSet<usize> = by_protocol.map(|touch| touch.1).collect();
        let facts = |context| allocations.get(context).copied().unwrap_or_default();
        let can_be_protected = |context: &Context| {
            let function = self.target.function_of(context.calls[0].call());
            let is_programs = function.is_some_and(|entry| wrappers.contains(&entry));
            !(context.in_system || is_programs)
        };
        let mut classes = vec![Class::Other; origins.len()];
        for (index, Origin { context, long_term }) in origins.iter().enumerate() {
            if *long_term && !facts(context).is_shared() && can_be_protected(context) {
                let site = needs.sites.entry(context.calls[0]).or_default();
                match by_protocol.contains(&index) {
                    true => site.shared_chains += 1,
                    false => classes[index] = Class::LongTerm,
                }
            }
        }
        for site in needs.sites.values_mut() {
            site.inverted = true;
        }
        for (index, Origin { context, .. }) in origins.iter().enumerate() {
            let Some(site) = needs.sites.get_mut(&context.calls[0]) else {
                continue;
            };
            // An unseen chain must not take from a protocol library what that may read.
            site.inverted &= !by_protocol.contains(&index);
            if classes[index] == Class::Other && !facts(context).is_shared() && !context.in_system {
                classes[index] = Class::Enclosed;
            }
        }
        self.classes = classes;
    }

    fn look_down(&mut self) {
        for &(node, what) in &self.touches {
            self.facts[node].needy |= self.classes[what] == Class::LongTerm;
        }
        for (index, node) in self.trees.nodes.iter().enumerate() {
            let above = node.parent.map(|at| self.facts[at]).unwrap_or_default();
            let is_protocol = self.is_protocol(index);
            let facts = &mut self.facts[index];
            facts.needy = !is_protocol && (facts.needy || node.holds_long_term);
            facts.covered = !is_protocol && (facts.needy || above.covered);
            facts.under_protocol = is_protocol || above.under_protocol;
        }
    }

    fn find_enclosed(&mut self) {
        let mut may_be_closed: Vec<bool> = Vec::new();
        for (node, facts) in self.trees.nodes.iter().zip(&self.facts) {
            let is_long = !facts.needy && facts.accesses >= LONG_CALL * node.cost.calls;
            may_be_closed.push(
                is_long
                    || node
                        .parent
                        .is_some_and(|at| may_be_closed[at] && !facts.needy),
            );
        }
        for &(node, what) in &self.touches {
            if self.classes[what] == Class::Enclosed
                && (may_be_closed[node] || !self.facts[node].covered)
            {
                self.classes[what] = Class::Connection;
            }
        }
    }

    fn find_aliased(&mut self) {
        let origins = self.trees.origins.iter().zip(&self.classes);
        let long_term = origins.filter(|origin| *origin.1 == Class::LongTerm);
        let long_term: HashSet<&Context> = long_term.map(|origin| &origin.0.context).collect();
        for (origin, class) in self.trees.origins.iter().zip(&mut self.classes) {
            if *class == Class::Connection && long_term.contains(&origin.context) {
                *class = Class::Aliased;
            }
        }
    }

    fn find_ties(&mut self) {
        for &(node, what) in &self.touches {
            let facts = &mut self.facts[node];
            facts.tied |= self.classes[what] == Class::Enclosed;
            facts.must_stay_closed |= self.classes[what] == Class::Aliased && !facts.covered;
        }
        for (index, node) in self.trees.nodes.iter().enumerate().rev() {
            let is_protocol = self.is_protocol(index);
            let facts = &mut self.facts[index];
            facts.tied |= node.calls_program;
            facts.must_stay_closed |= node.calls_program && !facts.covered;
            let below = *facts;
            let Some(above) = node.parent.map(|parent| &mut self.facts[parent]) else {
                continue;
            };
            if is_protocol {
                // Its own gates close the domain, and with it the stack that its caller may lend.
                above.must_stay_closed |= !above.covered;
            } else {
                above.tied |= below.tied;
                above.must_stay_closed |= below.must_stay_closed;
            }
        }
    }

    fn look_up(&mut self) {
        for &(node, what) in &self.trees.allocations {
            self.facts[node].allocates |= self.classes[what] == Class::LongTerm;
        }
        for (index, node) in self.trees.nodes.iter().enumerate().rev() {
            let is_protocol = self.is_protocol(index);
            let facts = &mut self.facts[index];
            facts.accesses += node.cost.accesses;
            facts.secret_accesses += node.secret_accesses;
            let below = *facts;
            // What lies below a protocol library starts afresh.
            if let Some(parent) = node.parent.filter(|_| !is_protocol) {
                let above = &mut self.facts[parent];
                above.accesses += below.accesses;
                above.secret_accesses += below.secret_accesses;
                above.allocates |= below.allocates;
                above.needy |= below.needy;
            }
        }
    }

    fn add_rules(&self, needs: &mut Needs) {
        let mut chains: HashMap<Place, [Vec<&[Place]>; 2]> = HashMap::new();
        for (Origin { context, .. }, class) in self.trees.origins.iter().zip(&self.classes) {
            if matches!(class, Class::LongTerm | Class::Connection) {
                let both = chains.entry(context.calls[0]).or_default();
                both[usize::from(*class == Class::LongTerm)].push(&context.calls);
            }
        }
        for (place, site) in &mut needs.sites {
            let [connection, long_term] = chains.remove(place).unwrap_or_default();
            site.rules = match site.inverted {
                true => distinguish(&connection, &long_term),
                false => distinguish(&long_term, &connection),
            };
        }
    }

    fn add_calls(&self, needs: &mut Needs) {
        let mut step_of = vec![None; self.facts.len()];
        let mut steps: BTreeMap<(Option<usize>, Call), usize> = BTreeMap::new();
        for (index, (node, facts)) in self.trees.nodes.iter().zip(&self.facts).enumerate() {
            if self.is_protocol(index) {
                continue;
            }
            let above = node.parent.map(|at| self.facts[at]).unwrap_or_default();
            let cost = Cost {
                calls: node.cost.calls,
                accesses: facts.accesses,
            };
            let usage = needs.calls.entry(node.call).or_default();
            *match (facts.needy, facts.covered) {
                (true, true) => &mut usage.covered,
                (true, false) => &mut usage.leading,
                (false, true) => &mut usage.spare,
                _ if facts.under_protocol => &mut usage.protocol,
                _ => &mut usage.plain,
            } += cost;
            if !facts.needy && above.needy {
                usage.aside += cost;
            }
            usage.secret_accesses += if facts.needy {
                facts.secret_accesses
            } else {
                0
            };
            usage.allocates |= facts.allocates;
            usage.tied |= !facts.needy && (facts.tied || node.reaches_up);
            usage.must_stay_closed |= facts.must_stay_closed && !facts.needy;
            if facts.covered && node.calls_program {
                needs.open_callbacks.insert(node.call.1);
            }
            if !facts.needy || above.covered {
                continue;
            }
            let parent = node.parent.and_then(|at| step_of[at]);
            let number = *steps.entry((parent, node.call)).or_insert_with(|| {
                needs.steps.push(Step {
                    parent,
                    call: node.call,
                    cost: Cost::default(),
                    covered: false,
                    must_stay_closed: false,
                });
                needs.steps.len() - 1
            });
            step_of[index] = Some(number);
            let step = &mut needs.steps[number];
            step.cost += cost;
            step.covered |= facts.covered;
            step.must_stay_closed |= facts.must_stay_closed;
        }
    }
}
