//! Decides which of the holders in a workload's profile are protected, and how.

mod rules;
mod touches;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use rules::frame_rule;

use super::code::Code;
use super::pools::Pools;
use super::stores::Store;
use super::trace::Trace;
use crate::Target;
use crate::plan::Edge;
use crate::plan::variables::Variables;
use crate::profile::Place;
use crate::profile::workload::{Held, Holder, Touch};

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
}
