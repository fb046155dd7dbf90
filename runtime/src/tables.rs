//! Writes the structures of `tables.h`. Images count from 1; image 0 is the runtime.

use std::collections::BTreeMap;
use std::ops::Range;

/// The node at which every walk of the call stack starts, and the one that protects an object.
pub const NODE_ROOT: u32 = 1;
pub const NODE_PROTECT: u32 = 0;

/// Gate 0 leads to the runtime's own services.
pub const FIRST_GATE: u32 = 1;

const MOST_IMAGES: usize = 16;
const SONAME_SIZE: usize = 56;
const DOMAIN_SIZE: usize = 32;
const EDGE_SIZE: usize = 16;

pub struct Image {
    pub soname: String,
    /// One past its highest address.
    pub size: u64,
}

pub struct Gate {
    pub image: usize,
    pub address: u64,
    pub many_arguments: bool,
    pub wide_result: bool,
    pub lent_bytes: u16,
}

/// How to get from a return address to the one above it. Offsets are in bytes.
#[derive(Default)]
pub struct Frame {
    pub base_is_rbp: bool,
    pub size: i64,
    pub saved_rbp: i64,
}

pub struct Edge {
    pub node: u32,
    /// An image and a return address in it, or `None` for any address outside the domain.
    pub place: Option<(usize, u64)>,
    pub next: u32,
    pub frame: Frame,
}

pub struct Tables {
    pub domain: String,
    pub images: Vec<Image>,
    pub gates: Vec<Gate>,
    pub edges: Vec<Edge>,
    pub pages: Vec<(usize, Range<u64>)>,
}

fn name(text: &str, size: usize) -> Option<Vec<u8>> {
    let mut bytes = text.as_bytes().to_vec();
    (bytes.len() < size).then(|| {
        bytes.resize(size, 0);
        bytes
    })
}

fn word(value: impl TryInto<u32>) -> Option<[u8; 4]> {
    value.try_into().ok().map(u32::to_le_bytes)
}

impl Tables {
    /// `None` if a name, an address or a frame is too large for its field.
    pub fn encode(&self) -> Option<Vec<u8>> {
        if self.images.len() >= MOST_IMAGES {
            return None;
        }
        // A miss, the usual outcome, ends at the first empty entry, so most entries stay empty.
        let edge_count = (self.edges.len() * 3 + 1).next_power_of_two();
        let mut out = Vec::new();
        out.extend(word(self.images.len() + 1)?);
        out.extend(word(self.gates.len() + 1)?);
        out.extend(word(edge_count)?);
        out.extend(word(self.pages.len())?);
        out.extend(name(&self.domain, DOMAIN_SIZE)?);

        out.extend([0; 8 + SONAME_SIZE]);
        let mut first_places = BTreeMap::new();
        let mut next_place = 1;
        for (index, image) in self.images.iter().enumerate() {
            first_places.insert(index + 1, next_place);
            out.extend(word(next_place)?);
            out.extend(word(image.size)?);
            out.extend(name(&image.soname, SONAME_SIZE)?);
            next_place += image.size;
        }

        out.extend([0; 8]);
        for gate in &self.gates {
            out.extend(word(gate.address)?);
            out.push(gate.image.try_into().ok()?);
            out.push(u8::from(gate.many_arguments) | u8::from(gate.wide_result) << 1);
            out.extend(gate.lent_bytes.to_le_bytes());
        }

        let mut edges = vec![[0; EDGE_SIZE]; edge_count];
        for edge in &self.edges {
            let place = match edge.place {
                Some((image, address)) => first_places.get(&image)? + address,
                None => 0,
            };
            let key = u64::from(edge.node) << 32 | place;
            let hash = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize;
            let free = (hash..)
                .map(|index| index % edge_count)
                .find(|&index| edges[index] == [0; EDGE_SIZE])?;
            edges[free] = edge.encode(place)?;
        }
        out.extend(edges.concat());

        for (image, pages) in &self.pages {
            out.extend(word(*image)?);
            out.extend(word(pages.start)?);
            out.extend(word(pages.end - pages.start)?);
        }
        Some(out)
    }
}

impl Edge {
    fn encode(&self, place: u64) -> Option<[u8; EDGE_SIZE]> {
        let words = |bytes: i64| (bytes % 8 == 0).then_some(bytes / 8);
        let mut out = [word(self.node)?, word(place)?, word(self.next)?].concat();
        out.extend(u16::try_from(words(self.frame.size)?).ok()?.to_le_bytes());
        out.extend(
            i8::try_from(words(self.frame.saved_rbp)?)
                .ok()?
                .to_le_bytes(),
        );
        out.push(self.frame.base_is_rbp.into());
        out.try_into().ok()
    }
}
