//! Writes the structures of `tables.h`. Images count from 1; image 0 is the runtime.

use std::ops::Range;

/// Gate 0 leads to the runtime's own services.
pub const FIRST_GATE: u32 = 1;

const MOST_IMAGES: usize = 16;
const SONAME_SIZE: usize = 56;
const DOMAIN_SIZE: usize = 32;
const EDGE_SIZE: usize = 12;

/// The two values of an edge's `next` that are no edge's number.
const NEXT_PROTECT: usize = 0;
const NEXT_ROOT: usize = 1;
const FIRST_EDGE: usize = 2;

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
    /// The node and the frame to go on with, or `None` to protect the object.
    pub next: Option<(u32, Frame)>,
}

/// A PLT slot of `image` that may point to `function` in `callee_image` in place of its `stub`.
pub struct Shortcut {
    pub image: usize,
    pub callee_image: usize,
    pub slot: u64,
    pub stub: u64,
    pub function: u64,
}

pub struct Tables {
    pub domain: String,
    pub images: Vec<Image>,
    pub gates: Vec<Gate>,
    /// Sorted by node.
    pub edges: Vec<Edge>,
    pub pages: Vec<(usize, Range<u64>)>,
    pub shortcuts: Vec<Shortcut>,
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

fn half_word(value: usize) -> Option<[u8; 2]> {
    value.try_into().ok().map(u16::to_le_bytes)
}

impl Tables {
    /// `None` if a name, an address or a frame is too large for its field.
    pub fn encode(&self) -> Option<Vec<u8>> {
        if self.images.len() >= MOST_IMAGES {
            return None;
        }
        let mut images = vec![0; 8 + SONAME_SIZE];
        let mut first_places = vec![0];
        let mut next_place = 1;
        for image in &self.images {
            first_places.push(next_place);
            images.extend(word(next_place)?);
            images.extend(word(image.size)?);
            images.extend(name(&image.soname, SONAME_SIZE)?);
            next_place += image.size;
        }
        let place_of = |edge: &Edge| match edge.place {
            Some((image, address)) => u32::try_from(first_places.get(image)? + address).ok(),
            None => Some(0),
        };
        let places: Vec<u32> = self.edges.iter().map(place_of).collect::<Option<_>>()?;
        let root_size = self.edges.partition_point(|edge| edge.node == 0);
        let index = root_index(&places[..root_size])?;

        let mut out = Vec::new();
        out.extend(word(self.images.len() + 1)?);
        out.extend(word(index.len())?);
        out.extend(word(self.edges.len() + FIRST_EDGE)?);
        out.extend(word(self.gates.len() + 1)?);
        out.extend(word(self.pages.len())?);
        out.extend(word(self.shortcuts.len())?);
        out.extend(name(&self.domain, DOMAIN_SIZE)?);
        out.extend(images);
        out.extend(index.concat());
        self.encode_edges(&places, &mut out)?;
        out.extend([0; 8]);
        for gate in &self.gates {
            out.extend(word(gate.address)?);
            out.push(gate.image.try_into().ok()?);
            out.push(u8::from(gate.many_arguments) | u8::from(gate.wide_result) << 1);
            out.extend(gate.lent_bytes.to_le_bytes());
        }
        for (image, pages) in &self.pages {
            out.extend(
                [
                    word(*image)?,
                    word(pages.start)?,
                    word(pages.end - pages.start)?,
                ]
                .concat(),
            );
        }
        for one in &self.shortcuts {
            out.extend([half_word(one.image)?, half_word(one.callee_image)?].concat());
            out.extend([word(one.slot)?, word(one.stub)?, word(one.function)?].concat());
        }
        Some(out)
    }

    fn encode_edges(&self, places: &[u32], out: &mut Vec<u8>) -> Option<()> {
        let words = |bytes: i64| (bytes % 8 == 0).then_some(bytes / 8);
        out.extend([0; FIRST_EDGE * EDGE_SIZE]);
        for (index, (edge, place)) in self.edges.iter().zip(places).enumerate() {
            let next = match edge.next {
                None => NEXT_PROTECT,
                Some((0, _)) => NEXT_ROOT,
                Some((node, _)) => FIRST_EDGE + self.edges.partition_point(|e| e.node < node),
            };
            let frame = edge.next.unwrap_or_default().1;
            let ends_node = self
                .edges
                .get(index + 1)
                .is_none_or(|e| e.node != edge.node);
            out.extend([word(*place)?, word(next)?].concat());
            out.extend(u16::try_from(words(frame.size)?).ok()?.to_le_bytes());
            out.extend(i8::try_from(words(frame.saved_rbp)?).ok()?.to_le_bytes());
            out.push(u8::from(frame.base_is_rbp) | u8::from(ends_node) << 1);
        }
        Some(())
    }
}

fn root_index(places: &[u32]) -> Option<Vec<[u8; 2]>> {
    // A miss, the usual outcome, ends at the first empty entry, so most entries stay empty.
    let size = (places.len() * 3 + 2).next_power_of_two();
    let mut index = vec![[0; 2]; size];
    for (place, number) in places.iter().zip(FIRST_EDGE..) {
        let hash = (place.wrapping_mul(0x9e37_79b1) >> 16) as usize;
        let free = (hash..)
            .map(|at| at % size)
            .find(|&at| index[at] == [0; 2])?;
        index[free] = half_word(number)?;
    }
    Some(index)
}
