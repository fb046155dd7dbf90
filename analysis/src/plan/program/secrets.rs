//! Decides which of the holders in a workload's profile are protected, and how.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use harden_cfg::FrameRule;
use harden_elf::Vaddr;
use serde::{Deserialize, Serialize};

use super::code::{Callee, Code};
use super::pools::Pools;
use super::stores::Store;
use super::trace::{Trace, chain_of, distinguishing_length};
use crate::Target;
use crate::plan::variables::{self, Evidence, Variables};
use crate::plan::{Edge, tree};
use crate::profile::Place;
use crate::profile::workload::{Held, Holder, Touch};

/// As much as the runtime's tree can step over.
const LARGEST_FRAME: i64 = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Memory {
    Heap,
    Pool,
    Mapping,
    Stream,
    Frame,
    Global,
    ThreadLocal,
    Environment,
    Other,
}

/// A kind of memory that holds secrets, for the report.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Secret {
    pub memory: Memory,
    /// The calls that make it, innermost first; or its function, or its address.
    pub places: Vec<Place>,
    pub name: Option<String>,
    /// No trace saw it: the program hands it to a library as a secret.
    pub inferred: bool,
    /// Why it is not protected, and the fix.
    pub exposed_because: Option<String>,
    /// Why it has only its key, if masking was asked for.
    pub unmasked_because: Option<String>,
}

#[derive(Default)]
pub struct Secrets {
    pub listed: BTreeSet<Secret>,
    /// Return addresses, innermost first.
    pub rules: BTreeSet<Vec<Place>>,
    /// Those of them that open a stream.
    streams: BTreeSet<Vec<Place>>,
    /// The calls to a pool's allocator, with the argument that is the size.
    pub pools: BTreeMap<Place, u8>,
    pub frames: BTreeSet<Place>,
    /// For each own file: whether thread-local, and the bytes.
    pub secret_bytes: BTreeMap<usize, Vec<(bool, Range<u64>)>>,
    pub variables: Vec<Variables>,
    pub environment: BTreeSet<String>,
    pub reads_secret_input: bool,
    /// The calls whose result points to a secret.
    pub makers: BTreeSet<Place>,
    pub touches: BTreeSet<Touch>,
    pub shared_pools: Pools,
    pub store: Store,
    /// The places in `touches` that are there only for a pool's sake.
    pub for_pools: BTreeSet<Place>,
}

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

impl Secret {
    fn new(memory: Memory, places: Vec<Place>) -> Self {
        Self {
            memory,
            places,
            name: None,
            inferred: false,
            exposed_because: None,
            unmasked_because: None,
        }
    }

    fn exposed(self, cause: &str) -> Self {
        Self {
            exposed_because: Some(cause.to_owned()),
            ..self
        }
    }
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

impl Secrets {
    pub fn of_trace(target: &Target, code: &Code, trace: &Trace, library_tree: &[Edge]) -> Self {
        let mut secrets = Self {
            store: Store::recognise(code, trace),
            ..Self::default()
        };
        let mut frames: BTreeMap<Place, Held> = BTreeMap::new();
        for (holder, &held) in &trace.workload.holders {
            let owner = |at| trace.place(at).and_then(|at| code.owner(at));
            match holder {
                Holder::Frame(at) if owner(*at).is_some() => {
                    *frames.entry(owner(*at).unwrap_or(*at)).or_default() |= held;
                }
                _ if held.is_secret() => secrets.add(target, code, trace, holder, library_tree),
                _ => {}
            }
        }
        for (entry, _) in frames.into_iter().filter(|(_, held)| held.is_secret()) {
            secrets.add_frame(entry, false);
        }
        let mut store = std::mem::take(&mut secrets.store);
        store.find_code(code, trace, |one| {
            secrets.rule_for(&trace.chain(one)).is_some()
        });
        for site in store.copies(code) {
            secrets.infer_rule(target, code, Memory::Heap, vec![site]);
        }
        secrets.store = store;
        secrets
    }

    pub fn add_frame(&mut self, entry: Place, inferred: bool) {
        if self.frames.insert(entry) {
            let secret = Secret::new(Memory::Frame, vec![entry]);
            self.listed.insert(Secret { inferred, ..secret });
        }
    }

    /// Where the stack cannot be walked, the rule ends, and so protects more.
    pub fn add_rule(&mut self, target: &Target, code: &Code, mut secret: Secret) {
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

    fn add_chain(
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

    fn add(&mut self, target: &Target, code: &Code, trace: &Trace, holder: &Holder, tree: &[Edge]) {
        let named = |memory, name: &str| Secret {
            name: Some(name.to_owned()),
            ..Secret::new(memory, Vec::new())
        };
        let left = |memory, file: usize| {
            let name = trace.workload.files.get(file).map_or("", |file| &file.name);
            named(memory, name).exposed("that file, or that code of it, is left as it is")
        };
        let secret = match holder {
            Holder::SystemFrame => return,
            Holder::Frame(at) => left(Memory::Frame, at.member()),
            Holder::StandardInput => {
                self.reads_secret_input = true;
                named(Memory::Stream, "standard input")
            }
            Holder::Environment(name) => {
                self.environment.insert(name.clone());
                named(Memory::Environment, name)
            }
            Holder::Other(what) => named(Memory::Other, what)
                .exposed("such memory cannot be protected; pass the secret in a file"),
            _ => match holder.variable() {
                None => return self.add_chain(target, code, trace, holder, tree),
                Some((file, thread_local, bytes)) => match trace.number(file) {
                    None => left(Memory::Global, file),
                    Some(number) => {
                        let all = self.secret_bytes.entry(number).or_default();
                        return all.push((thread_local, bytes));
                    }
                },
            },
        };
        self.listed.insert(secret);
    }

    pub fn move_variables(&mut self, code: &Code, trace: &Trace) {
        for (file, number) in code.files.iter().zip(code.first..) {
            let mut touches = Vec::new();
            for (holder, all) in &trace.workload.touches {
                let variable = holder
                    .variable()
                    .filter(|v| trace.number(v.0) == Some(number));
                if let Some((_, thread_local, bytes)) = variable {
                    let firsts = all.iter().filter_map(|touch| trace.place(*touch.first()?));
                    let own = firsts.filter(|at| at.member() == number);
                    touches.extend(own.map(|at| (at.address(), thread_local, bytes.clone())));
                }
            }
            let evidence = Evidence {
                secret: self.secret_bytes.get(&number).cloned().unwrap_or_default(),
                touches,
            };
            let found = match evidence.secret.is_empty() {
                true => Variables::default(),
                false => variables::plan(&file.image, &file.cfg, &evidence),
            };
            let secret = |thread_local, bytes: &Range<u64>| {
                let memory = if thread_local {
                    Memory::ThreadLocal
                } else {
                    Memory::Global
                };
                let held = trace.workload.holders.iter().filter(|h| h.1.is_secret());
                let mut traced = held.filter_map(|(holder, _)| holder.variable());
                Secret {
                    inferred: !traced.any(|(file, local, seen)| {
                        (trace.number(file), local) == (Some(number), thread_local)
                            && seen.start < bytes.end
                            && bytes.start < seen.end
                    }),
                    ..Secret::new(memory, vec![Place::new(number, Vaddr(bytes.start))])
                }
            };
            self.listed.extend(found.moved.iter().map(|moved| Secret {
                name: moved.name.clone(),
                ..secret(moved.thread_local, &moved.bytes)
            }));
            let refused = found.refused.iter();
            (self.listed)
                .extend(refused.map(|(local, bytes, why)| secret(*local, bytes).exposed(why)));
            self.variables.push(found);
        }
    }

    /// Keeps the touches of all that ends up protected, which is more than what held secrets.
    pub fn find_touches(&mut self, code: &Code, trace: &Trace, library_tree: &[Edge]) {
        for (holder, touches) in &trace.workload.touches {
            if self.protects(code, trace, holder, library_tree) {
                let own = touches.iter().map(|touch| trace.touch(touch));
                self.touches.extend(own.filter(|touch| !touch.is_empty()));
            }
        }
        self.shared_pools = Pools::find(code, trace, self);
        let gated = &self.shared_pools.gated;
        let needed = BTreeSet::from_iter(self.touches.iter().flatten().copied());
        self.for_pools = &gated.iter().flatten().copied().collect() - &needed;
        self.touches.extend(gated.iter().cloned());
    }

    /// The rule that keys what a chain of calls makes.
    pub fn rule_for<'a>(&self, calls: &'a [Place]) -> Option<&'a [Place]> {
        let mut starts = (1..=calls.len()).map(|length| &calls[..length]);
        // A stream's rule also matches the `FILE` that its call allocates.
        starts.find(|&rule| self.rules.contains(rule) && !self.streams.contains(rule))
    }

    pub fn has_moved(&self, code: &Code, trace: &Trace, holder: &Holder) -> bool {
        holder
            .variable()
            .is_some_and(|(file, thread_local, bytes)| {
                let index = trace.number(file).and_then(|n| n.checked_sub(code.first));
                let mut moved = index.iter().flat_map(|&index| &self.variables[index].moved);
                moved.any(|one| {
                    one.thread_local == thread_local
                        && one.bytes.start < bytes.end
                        && bytes.start < one.bytes.end
                })
            })
    }

    /// A pool's own memory may move with a neighbour, or share a rule with secrets.
    fn protects_arena(&self, code: &Code, allocator: Place) -> bool {
        let callees = code
            .calls(allocator)
            .iter()
            .filter_map(|call| match call.callee {
                Callee::Own(callee) => Some(callee),
                _ => None,
            });
        let family: Vec<Place> = callees.chain([allocator]).collect();
        let references = self
            .variables
            .iter()
            .zip(code.first..)
            .flat_map(|(all, file)| {
                let references = all.moved.iter().flat_map(|moved| &moved.references);
                references.map(move |&at| Place::new(file, at))
            });
        let mut places = references.chain(self.rules.iter().flatten().map(|at| at.call()));
        places.any(|at| code.owner(at).is_some_and(|owner| family.contains(&owner)))
    }

    fn protects(&self, code: &Code, trace: &Trace, holder: &Holder, tree: &[Edge]) -> bool {
        match holder {
            Holder::Stream { .. } | Holder::StandardInput | Holder::Other(_) => false,
            Holder::SystemFrame => trace
                .workload
                .holders
                .get(holder)
                .is_some_and(|h| h.is_secret()),
            Holder::Environment(name) => self.environment.contains(name),
            Holder::Pool { allocator, .. }
                if trace
                    .place(*allocator)
                    .is_some_and(|at| self.protects_arena(code, at)) =>
            {
                true
            }
            Holder::Frame(at) => {
                let entry = trace.place(*at).and_then(|at| code.owner(at));
                entry.is_some_and(|entry| self.frames.contains(&entry))
            }
            Holder::Global { .. } | Holder::ThreadLocal { .. } => {
                self.has_moved(code, trace, holder)
            }
            _ => {
                let calls = trace.chain(holder);
                self.rule_for(&calls).is_some() || is_in_library_heap(code, tree, &calls)
            }
        }
    }
}

fn is_in_library_heap(code: &Code, tree: &[Edge], calls: &[Place]) -> bool {
    let inside = calls
        .iter()
        .map(|&at| Some(at).filter(|&at| !code.is_own(at)));
    tree::matches(tree, inside.chain([None]))
}
