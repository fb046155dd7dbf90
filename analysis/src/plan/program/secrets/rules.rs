//! Secrets in allocated memory: the chains of calls whose objects the runtime protects.

use harden_cfg::FrameRule;

use super::{Memory, Secret, Secrets};
use crate::Target;
use crate::plan::program::code::{Callee, Code};
use crate::plan::program::trace::{Trace, chain_of, distinguishing_length};
use crate::plan::{Edge, tree};
use crate::profile::Place;
use crate::profile::workload::Holder;

/// As much as the runtime's tree can step over.
const LARGEST_FRAME: i64 = 512 << 10;

pub fn frame_rule(target: &Target, code: &Code, at: Place) -> Option<FrameRule> {
    let cfg = match code.is_own(at) {
        true => &code.file(at).cfg,
        false => &target.members.get(at.member())?.cfg,
    };
    let rule = cfg.frame_rule(at.address());
    rule.filter(|rule| {
        rule.cfa_offset < LARGEST_FRAME && rule.saved_rbp.is_none_or(|at| at > -1024)
    })
}

/// A function such as `xmalloc`, whose callers tell more about an object than it does.
fn is_wrapper(code: &Code, trace: &Trace, returns_to: Place) -> bool {
    let Some((call, entry)) = code
        .call_before(returns_to)
        .and_then(|at| Some((at, code.owner(at)?)))
    else {
        return !code.is_own(returns_to);
    };
    let returned = code.routine(entry).map(|routine| routine.returned);
    returned.is_some_and(|value| value.sources().any(|at| at == call.address().0))
        && !trace.workers.contains(&entry)
        && (code.callers(entry).len() > 1 || code.address_taken.contains(&entry))
}

/// Why the runtime would not be asked about what a chain's first call makes.
fn escapes_the_runtime(code: &Code, holder: &Holder, site: Place) -> Option<String> {
    let call = code
        .call_before(site)
        .and_then(|at| Some((at, code.call_at(at)?)));
    match (holder, call) {
        (Holder::Pool { .. }, Some((at, call))) if code.can_gate(at, call) => None,
        (Holder::Pool { .. }, _) => Some("the call to its pool can be given no gate".to_owned()),
        (_, Some((_, call))) => {
            let Callee::Foreign(name, ..) = &call.callee else {
                return None;
            };
            let mut known = harden_runtime::OWN_ALLOCATOR.iter();
            (!known.any(|(known, _)| known == name)).then(|| {
                format!("`{name}` allocates it out of harden's reach; give that a buffer of the program's")
            })
        }
        _ => None,
    }
}

pub fn is_in_library_heap(code: &Code, tree: &[Edge], calls: &[Place]) -> bool {
    let inside = calls
        .iter()
        .map(|&at| Some(at).filter(|&at| !code.is_own(at)));
    tree::matches(tree, inside.chain([None]))
}

impl Secrets {
    /// Where the stack cannot be walked, the rule ends, and so protects more.
    fn add_rule(&mut self, target: &Target, code: &Code, mut secret: Secret) {
        let rule = &mut secret.places;
        let stuck = rule
            .iter()
            .position(|&at| frame_rule(target, code, at).is_none());
        rule.truncate(stuck.map_or(rule.len(), |last| last + 1));
        if self.rules.iter().any(|known| rule.starts_with(known)) {
            return;
        }
        self.rules.insert(rule.clone());
        if secret.memory == Memory::Stream {
            self.streams.insert(rule.clone());
            return self.listed.extend([secret]);
        }
        // The outermost call may only be what sets the chain apart, and return something else.
        let mut calls = rule
            .iter()
            .map(|&at| code.call_before(at))
            .skip_while(Option::is_none);
        let mut maker = calls.next().flatten();
        for outer in calls {
            let returned = maker.and_then(|at| Some((at, code.routine(code.owner(at)?)?.returned)));
            maker = returned
                .filter(|(at, value)| value.sources().any(|source| source == at.address().0))
                .and(outer);
        }
        self.makers.extend(maker);
        self.listed.insert(secret);
    }

    pub fn infer_rule(&mut self, target: &Target, code: &Code, memory: Memory, rule: Vec<Place>) {
        let secret = Secret::new(memory, rule);
        self.add_rule(
            target,
            code,
            Secret {
                inferred: true,
                ..secret
            },
        );
    }

    pub(super) fn add_chain(
        &mut self,
        target: &Target,
        code: &Code,
        trace: &Trace,
        holder: &Holder,
        tree: &[Edge],
    ) {
        let memory = match holder {
            Holder::Pool { .. } => Memory::Pool,
            Holder::Mapping { .. } => Memory::Mapping,
            Holder::Stream { .. } => Memory::Stream,
            _ => Memory::Heap,
        };
        let traced = chain_of(holder).unwrap_or_default();
        let mut calls = trace.chain(holder);
        let Some(&site) = calls.first() else {
            let cause = "a file that is left as it is makes it; check --exclude";
            let secret = Secret::new(memory, Vec::new());
            return self.listed.extend([secret.exposed(cause)]);
        };
        // The libraries buffer their own streams in the protected heap.
        if !code.is_own(site)
            && (memory == Memory::Stream || is_in_library_heap(code, tree, &calls))
        {
            return;
        }
        let wrappers = match code.is_own(site) || trace.is_touched_by_own_code(code, holder) {
            true => calls
                .iter()
                .take_while(|&&at| is_wrapper(code, trace, at))
                .count(),
            false => {
                let is_inside = |at| {
                    target
                        .wrappers()
                        .any(|one| Some(one) == target.function_of(at))
                };
                calls.iter().take_while(|at| is_inside(at.call())).count()
            }
        };
        let length = (self.store.rule_length(code, trace, holder, wrappers)).unwrap_or_else(|| {
            distinguishing_length(trace.workload, holder, traced).max(wrappers + 1)
        });
        calls.truncate(length);
        let secret = Secret::new(memory, calls);
        match escapes_the_runtime(code, holder, site) {
            Some(cause) => return self.listed.extend([secret.exposed(&cause)]),
            None => self.add_rule(target, code, secret),
        }
        if let (&Holder::Pool { size_argument, .. }, Some(call)) = (holder, code.call_before(site))
        {
            self.pools.insert(call, size_argument);
        }
    }

    /// The rule that keys what a chain of calls makes.
    pub fn rule_for<'a>(&self, calls: &'a [Place]) -> Option<&'a [Place]> {
        let mut starts = (1..=calls.len()).map(|length| &calls[..length]);
        // A stream's rule also matches the `FILE` that its call allocates.
        starts.find(|&rule| self.rules.contains(rule) && !self.streams.contains(rule))
    }
}
