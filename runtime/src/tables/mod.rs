//! Writes the structures of `tables.h`. Images count from 1; image 0 is the runtime.

mod own;
mod tree;

use std::ops::Range;

pub use own::{Own, OwnCall, OwnFile, OwnKind};

/// The gates before this lead to the runtime's own services, one for each domain.
pub const FIRST_GATE: u32 = 2;

pub const MOST_IMAGES: usize = 64;
const SONAME_SIZE: usize = 56;
const IMAGE_SIZE: usize = 12 + SONAME_SIZE;
const DOMAIN_SIZE: usize = 32;
const SOURCES_SIZE: usize = 144;

#[derive(Default)]
pub struct Image {
    pub soname: String,
    /// One past its highest address.
    pub size: u64,
    pub is_protocol: bool,
}

#[derive(Default)]
pub struct Gate {
    pub image: usize,
    pub address: u64,
    pub many_arguments: bool,
    pub wide_result: bool,
    /// The function runs with the long-term domain open, or closed, whatever its caller had.
    pub raises: bool,
    pub lowers: bool,
    pub no_arguments: bool,
    /// rdx is part of the result, and the vector registers are not.
    pub pair_result: bool,
    /// Its stub goes through `own_gate`.
    pub is_own: bool,
    pub lent_bytes: u16,
}

/// How to get from a return address to the one above it. Offsets are in bytes.
#[derive(Clone, Copy, Default)]
pub struct Frame {
    pub base_is_rbp: bool,
    pub size: i64,
    pub saved_rbp: i64,
}

/// Node 0 is the root.
pub struct Edge {
    pub node: u32,
    /// An image and a return address in it, or `None` for any address outside the domain.
    pub place: Option<(usize, u64)>,
    /// The node and the frame to go on with, or `None` where the chain ends.
    pub next: Option<(u32, Frame)>,
    /// At the root: the chains from here are those whose objects do not go to the heap.
    pub inverts: bool,
}

/// A PLT slot of `image` that may point to `function` in `callee_image` in place of its `stub`.
pub struct Shortcut {
    pub image: usize,
    pub callee_image: usize,
    pub slot: u64,
    pub stub: u64,
    pub function: u64,
}

/// What is known of some code, should it touch long-term secrets outside a gate.
pub struct Permit {
    pub image: usize,
    pub code: Range<u64>,
    pub fact: Fact,
}

pub enum Fact {
    Unseen,
    KeyOperation,
    /// It touched objects from the allocation at this image and return address.
    Handles(usize, u64),
    /// Own code whose pointer was loaded from memory, or was given to its function.
    Loads,
    Passes,
    /// An own function that calls no other.
    Brief,
    /// Own code that may meet any piece of a pool.
    UsesPool,
    /// The call that ends a rule for a pool's memory.
    FeedsPool,
}

#[derive(Default)]
pub struct Tables {
    pub domain: String,
    pub sources: String,
    pub images: Vec<Image>,
    /// It counts after the images. Its size is 0 if it is one of them.
    pub input: Image,
    pub gates: Vec<Gate>,
    /// For the connection heap, then the long-term one. Sorted by node, and then by place.
    pub trees: [Vec<Edge>; 2],
    pub pages: Vec<(usize, Range<u64>)>,
    pub shortcuts: Vec<Shortcut>,
    /// A site's image and address, then the offset and size of public bytes in its objects.
    pub fields: Vec<(usize, u64, u16, u16)>,
    /// Sorted by fact, and then by place.
    pub permits: Vec<Permit>,
    /// Where violations are logged, absolute or from the runtime's folder.
    pub log: Option<Vec<u8>>,
    pub own: Own,
}

pub(crate) fn name(text: &str, size: usize) -> Option<Vec<u8>> {
    let mut bytes = text.as_bytes().to_vec();
    (bytes.len() < size).then(|| {
        bytes.resize(size, 0);
        bytes
    })
}

fn word(value: impl TryInto<u32>) -> Option<[u8; 4]> {
    value.try_into().ok().map(u32::to_le_bytes)
}

fn half_word(value: usize) -> Option<[u8; 2]> {
    value.try_into().ok().map(u16::to_le_bytes)
}

fn flags<const N: usize>(bits: [bool; N]) -> u8 {
    bits.iter()
        .rev()
        .fold(0, |all, &bit| all << 1 | u8::from(bit))
}

/// Where each image starts among the places, which count through all of them.
struct Places(Vec<u64>);

impl Places {
    fn of(&self, image: usize, address: u64) -> Option<u32> {
        u32::try_from(self.0.get(image)? + address).ok()
    }
}

impl Tables {
    /// `None` if a name, an address or a frame is too large for its field.
    pub fn encode(&self) -> Option<Vec<u8>> {
        if self.images.len() + 2 + self.own.files.len() > MOST_IMAGES {
            return None;
        }
        let mut body = vec![0; IMAGE_SIZE];
        let mut places = Places(vec![0]);
        let mut next_place = 1;
        for image in &self.images {
            places.0.push(next_place);
            body.extend(image.encode(next_place)?);
            next_place += image.size;
        }
        body.extend(self.input.encode(0)?);
        for file in &self.own.files {
            places.0.push(next_place);
            next_place += file.size;
        }

        let mut out = word(self.images.len() + 1)?.to_vec();
        for edges in &self.trees {
            let [index_size, edge_count] = tree::encode(edges, &places, &mut body)?;
            out.extend([word(index_size)?, word(edge_count)?].concat());
        }
        let services = [false, true].map(|raises| Gate {
            raises,
            ..Gate::default()
        });
        for gate in services.iter().chain(&self.gates) {
            body.extend(gate.encode()?);
        }
        for (image, pages) in &self.pages {
            let size = pages.end - pages.start;
            body.extend([word(*image)?, word(pages.start)?, word(size)?].concat());
        }
        for one in &self.shortcuts {
            body.extend([half_word(one.image)?, half_word(one.callee_image)?].concat());
            body.extend([word(one.slot)?, word(one.stub)?, word(one.function)?].concat());
        }
        for &(image, site, offset, size) in &self.fields {
            body.extend(word(places.of(image, site)?)?);
            body.extend([offset.to_le_bytes(), size.to_le_bytes(), [0; 2], [0; 2]].concat());
        }
        for permit in &self.permits {
            body.extend(permit.encode(&places)?);
        }
        let log = self.log.as_ref().map(|name| [name, &[0][..]].concat());
        let log = log.unwrap_or_default();

        out.extend(word(self.gates.len() + services.len())?);
        out.extend(word(self.pages.len())?);
        out.extend(word(self.shortcuts.len())?);
        out.extend(word(self.fields.len() + self.permits.len())?);
        out.extend(word(log.len())?);
        out.extend(name(&self.domain, DOMAIN_SIZE)?);
        out.extend(name(&self.sources, SOURCES_SIZE)?);
        let padding = vec![0; log.len().next_multiple_of(4) - log.len()];
        Some([out, body, log, padding, self.own.encode(&places)?].concat())
    }
}

impl Image {
    fn encode(&self, first_place: u64) -> Option<Vec<u8>> {
        let numbers = [
            word(first_place)?,
            word(self.size)?,
            word(self.is_protocol)?,
        ];
        Some([numbers.concat(), name(&self.soname, SONAME_SIZE)?].concat())
    }
}

impl Gate {
    fn encode(&self) -> Option<Vec<u8>> {
        let flags = flags([
            self.many_arguments,
            self.wide_result,
            self.raises,
            self.lowers,
            self.no_arguments,
            self.pair_result,
            self.is_own,
        ]);
        let image = self.image.try_into().ok()?;
        let lent = self.lent_bytes.to_le_bytes();
        Some([&word(self.address)?[..], &[image, flags], &lent].concat())
    }
}

impl Permit {
    fn encode(&self, places: &Places) -> Option<Vec<u8>> {
        let fact = match self.fact {
            Fact::Unseen => 1,
            Fact::KeyOperation | Fact::Loads => 2,
            Fact::Passes => 3,
            Fact::Brief => 4,
            Fact::UsesPool => 5,
            Fact::FeedsPool => 6,
            Fact::Handles(image, site) => places.of(image, site)?,
        };
        let start = places.of(self.image, self.code.start)?;
        let end = places.of(self.image, self.code.end)?;
        Some([start, end, fact].map(u32::to_le_bytes).concat())
    }
}
