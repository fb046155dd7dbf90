//! Makes the shortest rules that tell some chains of calls from others.

use std::collections::BTreeSet;

use crate::profile::{Place, Rule};

/// For each of `chains`, its shortest start that none of `others` shares.
pub fn distinguish(chains: &[&[Place]], others: &[&[Place]]) -> BTreeSet<Rule> {
    let mut others = others.to_vec();
    others.sort_unstable();
    let rule = |chain: &&[Place]| {
        // The chains that share most with it are its neighbours in sorted order.
        let after = others.partition_point(|other| other < chain);
        let neighbours = &others[after.saturating_sub(1)..others.len().min(after + 1)];
        let shared = |other: &&[Place]| other.iter().zip(*chain).take_while(|p| p.0 == p.1).count();
        let length = neighbours.iter().map(shared).max().unwrap_or(0) + 1;
        let whole = chain.iter().copied().map(Some).chain([None]);
        whole.take(length).collect()
    };
    chains.iter().map(rule).collect()
}

#[cfg(test)]
mod tests {
    use harden_elf::Vaddr;

    use super::*;

    fn rules(chains: &[&[u64]], others: &[&[u64]]) -> Vec<Vec<Option<u64>>> {
        let places = |chains: &[&[u64]]| -> Vec<Vec<Place>> {
            let chain = |c: &&[u64]| c.iter().map(|&at| Place::new(0, Vaddr(at))).collect();
            chains.iter().map(chain).collect()
        };
        let (chains, others) = (places(chains), places(others));
        let chains: Vec<&[Place]> = chains.iter().map(Vec::as_slice).collect();
        let others: Vec<&[Place]> = others.iter().map(Vec::as_slice).collect();
        let plain = |rule: Rule| rule.iter().map(|at| Some((*at)?.address().0)).collect();
        distinguish(&chains, &others)
            .into_iter()
            .map(plain)
            .collect()
    }

    #[test]
    fn a_rule_ends_where_its_chain_parts_from_the_others() {
        let found = rules(&[&[1, 2, 3, 4], &[1, 5, 6]], &[&[1, 2, 7], &[1, 8]]);
        let expected = [vec![Some(1), Some(2), Some(3)], vec![Some(1), Some(5)]];
        assert_eq!(found, expected);
    }

    #[test]
    fn a_chain_that_starts_another_must_reach_the_edge_of_the_domain() {
        assert_eq!(rules(&[&[1, 2]], &[&[1, 2, 3]]), [[Some(1), Some(2), None]]);
    }

    #[test]
    fn with_no_others_the_site_is_enough() {
        assert_eq!(rules(&[&[1, 2], &[1, 3]], &[]), [[Some(1)]]);
    }
}
