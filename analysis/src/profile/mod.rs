//! What traces saw: places and tags, never a secret's bytes.

mod append;
pub mod loans;
mod masking;
mod merge;
mod needs;
pub mod workload;
mod workload_file;
mod workload_merge;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::BitOrAssign;

use anyhow::{Result, anyhow, ensure};
use harden_elf::Vaddr;
use serde::{Deserialize, Serialize};

pub use needs::{Call, Cost, LONG_CALL, LongTermSite, Needs, Rule, Step, Usage};
pub use workload::Workload;

const KIND: &str = "harden-profile";
const SCHEMA: u32 = 1;

/// An index into the profile's images, and an address in that image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place(usize, u64);

impl Place {
    pub fn new(member: usize, address: Vaddr) -> Self {
        Self(member, address.0)
    }

    pub fn member(self) -> usize {
        self.0
    }

    pub fn address(self) -> Vaddr {
        Vaddr(self.1)
    }

    /// For a return address, a byte of the call, which lies in the calling function.
    pub fn call(self) -> Self {
        Self(self.0, self.1.saturating_sub(1))
    }
}

/// Where secret bytes came from: 1 for a key file, 2 for the kernel's random bytes, 3 for both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tags(pub u8);

impl Tags {
    pub fn any(self) -> bool {
        self.0 != 0
    }

    pub fn long_term(self) -> bool {
        self.0 & 1 != 0
    }

    pub fn connection(self) -> bool {
        self.0 & 2 != 0
    }
}

impl BitOrAssign for Tags {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// The secrets that some memory held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    pub tags: Tags,
    /// The longest stretch of tagged bytes, counted up to 32.
    pub longest_run: u8,
    /// Some value there depended on a secret, even by a comparison, an index or a branch.
    #[serde(default)]
    pub dependent: bool,
}

impl BitOrAssign for Contents {
    fn bitor_assign(&mut self, other: Self) {
        self.tags |= other.tags;
        self.dependent |= other.dependent;
        self.longest_run = self.longest_run.max(other.longest_run);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TracedImage {
    pub soname: String,
    pub sha256: String,
}

/// How an allocation was reached.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Context {
    /// Return addresses, from the first outside the allocator's wrappers to the domain's edge.
    pub calls: Vec<Place>,
    /// The first call went to the C library, which allocated for itself.
    pub in_system: bool,
}

/// What happened to the objects of one context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objects {
    pub count: u64,
    pub contents: Contents,
    /// How many `calls` lead up to the function that outlived every object. More than there are
    /// if an object outlived the program's call into the domain.
    pub owner_depth: usize,
    /// Code outside the domain touched one.
    pub handed_out: bool,
    /// One was filled from a socket.
    pub received: bool,
    /// The library wiped one.
    pub wiped: bool,
}

impl Objects {
    /// Whether the program or a peer must be able to reach them.
    pub fn is_shared(&self) -> bool {
        self.handed_out || self.received
    }
}

impl BitOrAssign for Objects {
    fn bitor_assign(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.contents |= other.contents;
        self.owner_depth = self.owner_depth.max(other.owner_depth);
        self.handed_out |= other.handed_out;
        self.received |= other.received;
        self.wiped |= other.wiped;
    }
}

/// Public bytes that programs use, in each of a site's objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Field {
    pub site: Place,
    pub offset: u16,
    pub size: u16,
}

/// What an instruction did with secrets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub loaded: Tags,
    pub stored: Tags,
    /// What was stored, by it or by a callee, in the frame of its function.
    pub frame: Tags,
    /// The sites of the secret objects that it touched, whether or not it moved a secret.
    pub sites: BTreeSet<Place>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    kind: String,
    schema: u32,
    pub images: Vec<TracedImage>,
    /// How often each block ran.
    #[serde(with = "pairs")]
    pub blocks: BTreeMap<Place, u64>,
    /// Every allocation site that ran, as the return address of its call.
    pub sites: BTreeSet<Place>,
    /// Contexts whose objects were neither secret-dependent, wiped nor shared are left out.
    #[serde(with = "pairs")]
    pub allocations: BTreeMap<Context, Objects>,
    #[serde(with = "pairs")]
    pub accesses: BTreeMap<Place, Access>,
    /// By aligned word.
    #[serde(with = "pairs")]
    pub secret_globals: BTreeMap<Place, Contents>,
    /// Words that code outside the domain touched.
    pub touched_globals: BTreeSet<Place>,
    #[serde(default)]
    pub fields: BTreeSet<Field>,
    /// Tagged bytes that reached an output call. Any point to a missing rule in the model.
    pub tagged_output: u64,
    pub needs: Needs,
}

impl Profile {
    pub fn new(images: Vec<TracedImage>) -> Self {
        Self {
            kind: KIND.to_owned(),
            schema: SCHEMA,
            images,
            blocks: BTreeMap::new(),
            sites: BTreeSet::new(),
            allocations: BTreeMap::new(),
            accesses: BTreeMap::new(),
            secret_globals: BTreeMap::new(),
            touched_globals: BTreeSet::new(),
            fields: BTreeSet::new(),
            tagged_output: 0,
            needs: Needs::default(),
        }
    }

    /// Whether a file's first bytes are those of [`Profile::to_json`].
    pub fn is_json(bytes: &[u8]) -> bool {
        bytes.starts_with(format!("{{\"kind\":\"{KIND}\"").as_bytes())
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a profile has only plain fields")
    }

    pub fn from_json(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            schema: u32,
        }
        let damaged = |error| anyhow!("damaged profile: {error}; delete it and trace again");
        let Header { schema } = serde_json::from_slice(bytes).map_err(damaged)?;
        ensure!(
            schema == SCHEMA,
            "the profile has schema {schema}, and this version reads {SCHEMA}; upgrade harden"
        );
        let profile: Self = serde_json::from_slice(bytes).map_err(damaged)?;
        let calls = profile.allocations.keys().flat_map(|c| &c.calls);
        let places = calls
            .chain(profile.secret_globals.keys())
            .chain(profile.fields.iter().map(|field| &field.site))
            .chain(profile.accesses.keys());
        ensure!(
            (places.copied().chain(profile.needs.places()))
                .all(|place| place.member() < profile.images.len())
                && profile.needs.is_well_formed()
                && profile.allocations.keys().all(|c| !c.calls.is_empty()),
            "damaged profile: a place lies in none of its images; delete it and trace again"
        );
        Ok(profile)
    }
}

/// JSON's keys are strings, so a map with other keys is stored as a list of pairs.
mod pairs {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<K: Serialize, V: Serialize, S: Serializer>(
        map: &BTreeMap<K, V>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(map)
    }

    pub fn deserialize<'de, K, V, D>(deserializer: D) -> Result<BTreeMap<K, V>, D::Error>
    where
        K: Deserialize<'de> + Ord,
        V: Deserialize<'de>,
        D: Deserializer<'de>,
    {
        Ok(Vec::deserialize(deserializer)?.into_iter().collect())
    }
}
