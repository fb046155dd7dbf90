//! Adds up the profiles of workloads.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem::take;

use super::Place;
use super::workload::{Held, Holder, Outlet, Touch, Workload};

/// Gives the new number of the file in which an address lies.
type Renumber<'a> = &'a mut dyn FnMut(usize, u64) -> usize;

fn place(at: Place, new: Renumber) -> Place {
    Place(new(at.0, at.1), at.1)
}

fn places(all: Vec<Place>, new: Renumber) -> Vec<Place> {
    all.into_iter().map(|at| place(at, new)).collect()
}

fn pair((first, second): (Place, Option<Place>), new: Renumber) -> (Place, Option<Place>) {
    (place(first, new), second.map(|at| place(at, new)))
}

impl Holder {
    pub(crate) fn renumber(mut self, new: Renumber) -> Self {
        match &mut self {
            Self::Heap { calls, .. } | Self::Mapping { calls } | Self::Stream { calls } => {
                *calls = places(take(calls), new);
            }
            Self::Pool {
                calls, allocator, ..
            } => {
                *calls = places(take(calls), new);
                *allocator = place(*allocator, new);
            }
            Self::Frame(at) => *at = place(*at, new),
            Self::Global { file, bytes } | Self::ThreadLocal { file, bytes } => {
                *file = new(*file, bytes.1);
            }
            Self::StandardInput | Self::SystemFrame | Self::Environment(_) | Self::Other(_) => {}
        }
        self
    }

    fn of_variable((file, is_thread_local): (usize, bool), bytes: (u64, u64)) -> Self {
        if is_thread_local {
            Self::ThreadLocal { file, bytes }
        } else {
            Self::Global { file, bytes }
        }
    }
}

/// Cuts ranges where they overlap, so that each part says all that lay in it.
fn disjoint(ranges: &[((u64, u64), Held)]) -> Vec<((u64, u64), Held)> {
    let edges: BTreeSet<u64> = ranges.iter().flat_map(|(r, _)| [r.0, r.1]).collect();
    let edges = Vec::from_iter(edges);
    let mut parts = vec![Held::default(); edges.len()];
    let mut ranges = ranges.to_vec();
    ranges.sort_by_key(|(range, _)| *range);
    // How far each kind of contents is marked already, so that nested ranges cost no more.
    let mut reached = HashMap::new();
    for ((low, high), held) in ranges {
        let end: &mut u64 = reached.entry(held).or_default();
        let (low, high) = (low.max(*end), high.max(*end));
        *end = high;
        let index = |edge| edges.partition_point(|&other| other < edge);
        (parts[index(low)..index(high)].iter_mut()).for_each(|part| *part |= held);
    }
    let mut joined: Vec<((u64, u64), Held)> = Vec::new();
    for (ends, held) in edges.windows(2).zip(parts) {
        match joined.last_mut() {
            Some((last, same)) if *same == held => last.1 = ends[1],
            _ => joined.push(((ends[0], ends[1]), held)),
        }
    }
    joined.retain(|(_, held)| *held != Held::default());
    joined
}

impl Workload {
    /// Leaves `files` as it is.
    pub(crate) fn renumber(self, new: Renumber) -> Self {
        let mut result = Self {
            files: self.files.clone(),
            ..Self::default()
        };
        result.add(self, new);
        result
    }

    fn add(&mut self, other: Self, new: Renumber) {
        self.secrets.extend(other.secrets);
        self.public.extend(other.public);
        self.loans.add(other.loans, new);
        for (at, length) in other.blocks {
            let known = self.blocks.entry(place(at, new)).or_default();
            *known = length.max(*known);
        }
        (self.calls).extend(other.calls.into_iter().map(|call| pair(call, new)));
        (self.reaches).extend(other.reaches.into_iter().map(|reach| pair(reach, new)));
        (self.workers).extend(other.workers.into_iter().map(|at| place(at, new)));
        (self.handlers).extend(other.handlers.into_iter().map(|touch| places(touch, new)));
        for (from, to) in other.indirect {
            self.indirect.insert((place(from, new), place(to, new)));
        }
        for (at, cost) in other.costs {
            *self.costs.entry(place(at, new)).or_default() += cost;
        }
        for (holder, held) in other.holders {
            *self.holders.entry(holder.renumber(new)).or_default() |= held;
        }
        for (holder, touches) in other.touches {
            let all = self.touches.entry(holder.renumber(new)).or_default();
            all.extend(touches.into_iter().map(|touch| places(touch, new)));
        }
        for (function, block) in other.pools {
            self.pools
                .insert((place(function, new), block.renumber(new)));
        }
        for (outlet, bytes) in other.outlets {
            let at = places(outlet.at, new);
            let sum = self.outlets.entry(Outlet { at, ..outlet }).or_default();
            *sum = sum.saturating_add(bytes);
        }
    }

    /// Both must have passed [`Self::check`] for one target. The order does not matter.
    pub fn merge(&mut self, other: Self) {
        let parts = [take(self), other];
        self.files
            .extend(parts.iter().find_map(|part| part.files.first()).cloned());
        let mut others = Vec::from_iter(parts.iter().flat_map(|part| part.files.iter().skip(1)));
        others.sort_by_key(|file| (&file.name, &file.sha256, file.is_module, &file.path));
        others.dedup_by_key(|file| (&file.name, &file.sha256));
        self.files.extend(others.into_iter().cloned());
        for part in parts {
            let mut numbers = vec![0; part.files.len()];
            for (number, file) in numbers.iter_mut().zip(&part.files).skip(1) {
                let key = (&file.name, &file.sha256);
                *number = 1 + self.files[1..].partition_point(|f| (&f.name, &f.sha256) < key);
            }
            self.add(part, &mut |file, _| numbers[file]);
        }
        self.tidy_variables();
    }

    /// Joins the adjacent bytes of each touch, and makes the ranges that held something disjoint.
    pub(crate) fn tidy_variables(&mut self) {
        let mut held: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.holders.retain(|holder, what| {
            let variable = holder.variable().map(|(file, is_local, bytes)| {
                let all = held.entry((file, is_local)).or_default();
                all.extend((*what != Held::default()).then_some(((bytes.start, bytes.end), *what)));
            });
            variable.is_none()
        });
        for (data, ranges) in held {
            let parts = disjoint(&ranges).into_iter();
            (self.holders).extend(parts.map(|(b, held)| (Holder::of_variable(data, b), held)));
        }

        let mut touched: BTreeMap<(_, Touch), Vec<(u64, u64)>> = BTreeMap::new();
        self.touches.retain(|holder, touches| {
            let Some((file, is_local, bytes)) = holder.variable() else {
                return true;
            };
            for touch in take(touches) {
                // They come in order.
                let ranges = touched.entry(((file, is_local), touch)).or_default();
                match ranges.last_mut() {
                    Some(last) if last.1 >= bytes.start => last.1 = last.1.max(bytes.end),
                    _ => ranges.push((bytes.start, bytes.end)),
                }
            }
            false
        });
        for ((data, touch), ranges) in touched {
            for bytes in ranges {
                let touches = self.touches.entry(Holder::of_variable(data, bytes));
                touches.or_default().insert(touch.clone());
            }
        }
        for holder in self.touches.keys() {
            self.holders.entry(holder.clone()).or_default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::workload::TracedFile;

    fn profile(names: &[&str], bytes: (u64, u64), held: Held) -> Workload {
        let file = |name: &&str| TracedFile {
            name: (*name).to_owned(),
            path: name.into(),
            sha256: (*name).to_owned(),
            is_module: false,
        };
        let last = names.len() - 1;
        Workload {
            files: names.iter().map(file).collect(),
            holders: [(Holder::Global { file: last, bytes }, held)].into(),
            workers: [Place(last, bytes.0)].into(),
            ..Workload::default()
        }
    }

    #[test]
    fn merging_renumbers_files_and_cuts_ranges_in_either_order() {
        let derived = Held {
            derived: true,
            ..Held::default()
        };
        let sent = Held {
            sent: true,
            ..Held::default()
        };
        let first = profile(&["input", "z"], (0, 64), derived);
        let second = profile(&["input", "a", "z"], (32, 64), sent);
        let (mut one, mut other) = (first.clone(), second.clone());
        one.merge(second);
        other.merge(first);
        assert_eq!(one, other);
        assert_eq!(one.workers, [Place(2, 0), Place(2, 32)].into());
        let secret = one.holders.iter().filter(|(_, held)| held.is_secret());
        let bytes = secret.filter_map(|(holder, _)| holder.variable());
        assert_eq!(Vec::from_iter(bytes), [(2, false, 0..32)]);
        assert_eq!(Workload::from_json(&one.to_json()).unwrap(), one);
    }
}
