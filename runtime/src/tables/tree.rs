//! Lays out a tree of call chains, as `table_edge` in `tables.h` describes.

use std::collections::HashMap;

use super::{Edge, Places, flags, half_word, word};

const EDGE_SIZE: usize = 12;
/// No node starts at this number, which ends a chain.
const NEXT_LEAF: usize = 0;
/// A search through more edges reads more cache lines than an index does.
const MOST_UNINDEXED: usize = 6;

/// Returns the number of entries in its index, and that of its edges.
pub(super) fn encode(edges: &[Edge], places: &Places, out: &mut Vec<u8>) -> Option<[usize; 2]> {
    // Even a tree with no edge has a root.
    let (root, others) = edges.split_at(edges.partition_point(|edge| edge.node == 0));
    let others = others.chunk_by(|one, other| one.node == other.node);
    let nodes = [(0, root)].into_iter();
    let nodes = nodes.chain(others.map(|edges| (edges[0].node, edges)));
    let is_indexed = |node, edges: &[Edge]| node == 0 || edges.len() > MOST_UNINDEXED;

    let (mut starts, mut count) = (HashMap::new(), NEXT_LEAF + 1);
    for (node, edges) in nodes.clone() {
        starts.insert(node, count);
        count += usize::from(is_indexed(node, edges)) + edges.len();
    }

    let (mut index, mut body) = (Vec::new(), vec![0; EDGE_SIZE]);
    let place_of = |edge: &Edge| {
        edge.place
            .map_or(Some(0), |(image, at)| places.of(image, at))
    };
    let words = |bytes: i64| (bytes % 8 == 0).then_some(bytes / 8);
    for (node, edges) in nodes {
        let places: Vec<u32> = edges.iter().map(place_of).collect::<Option<_>>()?;
        if is_indexed(node, edges) {
            let own = index_of(&places)?;
            body.extend([word(index.len())?, word(own.len() - 1)?].concat());
            body.extend([0, 0, 0, flags([false, false, false, true])]);
            index.extend(own);
        }
        for (number, (edge, place)) in edges.iter().zip(places).enumerate() {
            let next = (edge.next).map_or(Some(&NEXT_LEAF), |(node, _)| starts.get(&node))?;
            let frame = edge.next.unwrap_or_default().1;
            let ends_node = number + 1 == edges.len();
            body.extend([word(place)?, word(*next)?].concat());
            body.extend(u16::try_from(words(frame.size)?).ok()?.to_le_bytes());
            body.extend(i8::try_from(words(frame.saved_rbp)?).ok()?.to_le_bytes());
            body.push(flags([frame.base_is_rbp, ends_node, edge.inverts]));
        }
    }
    out.extend([index.concat(), body].concat());
    Some([index.len(), count])
}

fn index_of(places: &[u32]) -> Option<Vec<[u8; 2]>> {
    // A miss, the usual outcome, ends at the first empty entry, so most entries stay empty.
    let size = (places.len() * 3 + 2).next_power_of_two();
    let mut index = vec![[0; 2]; size];
    for (place, number) in places.iter().zip(1..) {
        let hash = (place.wrapping_mul(0x9e37_79b1) >> 16) as usize;
        let free = (hash..)
            .map(|at| at % size)
            .find(|&at| index[at] == [0; 2])?;
        index[free] = half_word(number)?;
    }
    Some(index)
}
