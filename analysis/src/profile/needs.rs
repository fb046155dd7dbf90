//! Which calls needed long-term secrets, and what it would cost to give them access.
//!
//! A call is *needy* if it, or something below it, touched a long-term object or kept such a secret
//! in its frame. Costs count memory instructions, with those of the callees.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::{Place, pairs};

/// Return addresses, innermost first. `None`, only ever last, is any address outside the domain.
pub type Rule = Vec<Option<Place>>;

/// The instruction that calls or jumps to a function, unless that lies outside the domain, and the
/// function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Call(pub Option<Place>, pub Place);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u64, u64)", into = "(u64, u64)")]
pub struct Cost {
    pub calls: u64,
    pub accesses: u64,
}

/// A call that needs no secret and makes this many accesses is worth closing the domain for.
pub const LONG_CALL: u64 = 1200;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.accesses = self.accesses.saturating_add(other.accesses);
    }
}

impl From<(u64, u64)> for Cost {
    fn from((calls, accesses): (u64, u64)) -> Self {
        Self { calls, accesses }
    }
}

impl From<Cost> for (u64, u64) {
    fn from(cost: Cost) -> Self {
        (cost.calls, cost.accesses)
    }
}

/// Every time that one [`Call`] was made. A call is *covered* if its function, or a caller in the
/// same library, itself touched the secrets, so that the domain must be open already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// Needy and covered.
    #[serde(skip_serializing_if = "is_default")]
    pub covered: Cost,
    /// Needy only further down.
    #[serde(skip_serializing_if = "is_default")]
    pub leading: Cost,
    /// How many of the needy calls' accesses moved long-term secrets.
    #[serde(skip_serializing_if = "is_default")]
    pub secret_accesses: u64,
    /// One of them made long-term objects.
    #[serde(skip_serializing_if = "is_default")]
    pub allocates: bool,
    /// Covered and not needy.
    #[serde(skip_serializing_if = "is_default")]
    pub spare: Cost,
    /// Neither, for the program.
    #[serde(skip_serializing_if = "is_default")]
    pub plain: Cost,
    /// Neither, for a protocol library.
    #[serde(skip_serializing_if = "is_default")]
    pub protocol: Cost,
    /// Of the last three, those that a needy function made.
    #[serde(skip_serializing_if = "is_default")]
    pub aside: Cost,
    /// One of those three used its callers' frames or temporaries, or called the program.
    #[serde(skip_serializing_if = "is_default")]
    pub tied: bool,
    /// A call that was neither covered nor needy reached the program's callbacks, or made objects
    /// that would pass for long-term ones if the domain were open.
    #[serde(skip_serializing_if = "is_default")]
    pub must_stay_closed: bool,
}

impl Usage {
    pub fn needy(&self) -> Cost {
        let mut needy = self.covered;
        needy += self.leading;
        needy
    }
}

/// A needy call on its path from the program or a protocol library, down to the first covered one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    /// An earlier step.
    pub parent: Option<usize>,
    pub call: Call,
    pub cost: Cost,
    pub covered: bool,
    /// As in [`Usage`], for what ran below it.
    pub must_stay_closed: bool,
}

/// An allocating call that made long-term objects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LongTermSite {
    /// The rules name the chains whose objects are not long-term, in place of those that are.
    pub inverted: bool,
    pub rules: BTreeSet<Rule>,
    /// Chains whose objects held long-term secrets, and which a protocol library touched.
    pub shared_chains: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needs {
    #[serde(with = "pairs")]
    pub sites: BTreeMap<Place, LongTermSite>,
    #[serde(with = "pairs")]
    pub calls: BTreeMap<Call, Usage>,
    pub steps: Vec<Step>,
    /// A function, and one of `sites` whose objects it touched, secret or not.
    pub handlers: BTreeSet<(Place, Place)>,
    /// Functions that called the program while they were covered.
    pub open_callbacks: BTreeSet<Place>,
}

impl Needs {
    pub(super) fn places(&self) -> impl Iterator<Item = Place> {
        let rules = self.sites.values().flat_map(|site| &site.rules);
        let calls = self.calls.keys().chain(self.steps.iter().map(|s| &s.call));
        (self.sites.keys().chain(&self.open_callbacks).copied())
            .chain(rules.flatten().flatten().copied())
            .chain(calls.flat_map(|call| call.0.into_iter().chain([call.1])))
            .chain(self.handlers.iter().flat_map(|&(a, b)| [a, b]))
    }

    pub(super) fn is_well_formed(&self) -> bool {
        let mut steps = self.steps.iter().enumerate();
        let mut rules = self.sites.values().flat_map(|site| &site.rules);
        steps.all(|(index, step)| step.parent < Some(index)) && rules.all(|rule| !rule.is_empty())
    }
}
