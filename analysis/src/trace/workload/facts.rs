//! Reads what `tracer/workload/facts.h` sends. Places count in the tracer's keys for files.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use harden_elf::Vaddr;

use super::leaks::{self, Memory, Share};
use crate::profile::loans::Way;
use crate::profile::workload::{Held, Holder, Outlet};
use crate::profile::{Place, Workload};

const OFFSET_BITS: u32 = 40;

const FILE: u32 = 0;
const BLOCK: u32 = 1;
const CALL: u32 = 2;
const INDIRECT: u32 = 3;
const COST: u32 = 4;
const WORKER: u32 = 5;
const REACH: u32 = 6;
const HELD: u32 = 7;
const TOUCH: u32 = 8;
const OUTLET: u32 = 9;
const READ: u32 = 10;
const VALUE: u32 = 11;
const POOL: u32 = 12;
const ARENA: u32 = 13;
const NO_POOL: u32 = 14;
const LEAK: u32 = 15;
const CHECKED: u32 = 16;
const HANDLER: u32 = 17;
const LENT: u32 = 18;
const WAY: u32 = 19;
const SHARED_FRAME: u32 = 20;

const LENT_FRAME: u64 = 11;

const DESTINATIONS: &[&str] = &[
    "standard output",
    "standard error",
    "a file",
    "a pipe",
    Outlet::SOCKETS[0],
    Outlet::SOCKETS[1],
    "a device",
];
const OTHERS: &[&str] = &[
    "memory of no known kind",
    "the command line",
    "memory from sbrk",
    "System V shared memory",
    "the C library's own memory",
];

#[derive(Default)]
pub struct Facts {
    /// Without `files`.
    pub workload: Workload,
    /// Each file's role and path.
    pub files: BTreeMap<usize, (u64, PathBuf)>,
    /// The numbers of the sources that were read.
    pub read: BTreeSet<usize>,
    /// Secrets that reached a function without a tag.
    pub values: BTreeSet<Vec<u8>>,
    /// Functions that look like allocators, with their size argument and what they hand out.
    pub pools: BTreeSet<(Place, u8, Holder)>,
    /// What the functions that were taken for allocators did hand out.
    pub arenas: BTreeSet<Holder>,
    pub no_pools: BTreeSet<Place>,
    /// How often an instruction repeated a block's value.
    pub leaks: BTreeMap<(Place, (Memory, Share)), i64>,
    pub secret_writes: u64,
    pub dropped: u64,
}

fn place(word: u64) -> Place {
    Place::new(
        (word >> OFFSET_BITS) as usize,
        Vaddr(word % (1 << OFFSET_BITS)),
    )
}

fn pair(first: u64, second: u64) -> (Place, Option<Place>) {
    (place(first), (second != 0).then(|| place(second)))
}

fn places(words: &[u64]) -> Vec<Place> {
    words.iter().copied().map(place).collect()
}

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().map(|&word| word as u8).collect()
}

fn holder(words: &[u64]) -> Option<Holder> {
    Some(match *words {
        [0, by_system, ref calls @ ..] => Holder::Heap {
            calls: places(calls),
            by_system: by_system != 0,
        },
        [1, allocator, size_argument, ref calls @ ..] => Holder::Pool {
            calls: places(calls),
            allocator: place(allocator),
            size_argument: size_argument as u8,
        },
        [2, ref calls @ ..] => Holder::Mapping {
            calls: places(calls),
        },
        [3, ref calls @ ..] => Holder::Stream {
            calls: places(calls),
        },
        [4] => Holder::StandardInput,
        [5, at] => Holder::Frame(place(at)),
        [6] => Holder::SystemFrame,
        [7, file, low, high] if low <= high => Holder::Global {
            file: place(file).member(),
            bytes: (low, high),
        },
        [8, file, low, high] if low <= high => Holder::ThreadLocal {
            file: place(file).member(),
            bytes: (low, high),
        },
        [9, ref name @ ..] => Holder::Environment(String::from_utf8_lossy(&bytes(name)).into()),
        [10, kind] => Holder::Other((*OTHERS.get(kind as usize)?).to_owned()),
        _ => return None,
    })
}

fn held(marks: u64) -> Held {
    let [
        copy,
        derived,
        sent,
        kept,
        spilled,
        dependent,
        dependent_sent,
        dependent_kept,
    ] = std::array::from_fn(|bit| marks >> bit & 1 != 0);
    Held {
        copy,
        derived,
        sent,
        kept,
        spilled,
        dependent,
        dependent_sent,
        dependent_kept,
    }
}

impl Facts {
    fn add(&mut self, kind: u32, words: &[u64]) -> Option<()> {
        let all = &mut self.workload;
        match (kind, words) {
            (FILE, &[key, role, ref path @ ..]) => {
                let path = OsString::from_vec(bytes(path));
                self.files.insert(key as usize, (role, path.into()));
            }
            (BLOCK, &[at, length]) => drop(all.blocks.insert(place(at), length as u32)),
            (CALL, &[at, maker]) => drop(all.calls.insert(pair(at, maker))),
            (INDIRECT, &[from, to]) => drop(all.indirect.insert((place(from), place(to)))),
            (COST, &[at, calls, accesses]) => {
                *all.costs.entry(place(at)).or_default() += (calls, accesses).into();
            }
            (WORKER, &[at]) => drop(all.workers.insert(place(at))),
            (REACH, &[at, frame]) => drop(all.reaches.insert(pair(at, frame))),
            // The offsets count from 4 GB below the caller's stack pointer.
            (HELD, &[_, LENT_FRAME, at, low, high]) => {
                (all.loans.lent_frames).insert((place(at), low as i32, high as i32));
            }
            (LENT, lent) => drop(all.loans.lent.insert(holder(lent)?)),
            (SHARED_FRAME, &[at]) => drop(all.loans.shared_frames.insert(place(at))),
            (WAY, &[entry, argument, way]) => {
                let way = match way {
                    0 => Way::PointsToStack,
                    1 => Way::Followed,
                    field => Way::Field((field - 2) as u8),
                };
                all.loans.ways.insert((place(entry), argument as u8, way));
            }
            (HELD, &[marks, ref rest @ ..]) => {
                *all.holders.entry(holder(rest)?).or_default() |= held(marks);
            }
            (TOUCH, &[count, ref rest @ ..]) => {
                let (touch, rest) = rest.split_at_checked(count as usize)?;
                (all.touches.entry(holder(rest)?).or_default()).insert(places(touch));
            }
            (OUTLET, &[to, copy, count, ref at @ ..]) => {
                let outlet = Outlet {
                    at: places(at),
                    to: (*DESTINATIONS.get(to as usize)?).to_owned(),
                    copy: copy != 0,
                };
                let sum = all.outlets.entry(outlet).or_default();
                *sum = sum.saturating_add(count);
            }
            (READ, &[source]) => drop(self.read.insert(source as usize)),
            (VALUE, value) => drop(self.values.insert(bytes(value))),
            (POOL, &[function, size, ref rest @ ..]) => {
                (self.pools).insert((place(function), size as u8, holder(rest)?));
            }
            (ARENA, [_, rest @ ..]) => drop(self.arenas.insert(holder(rest)?)),
            (NO_POOL, &[function]) => drop(self.no_pools.insert(place(function))),
            (HANDLER, touch) => drop(all.handlers.insert(places(touch))),
            (LEAK, &[at, memory, share, change]) => {
                let key = (place(at), leaks::kind_of(memory, share)?);
                let sum = self.leaks.entry(key).or_default();
                *sum = sum.saturating_add(change.cast_signed());
            }
            (CHECKED, &[writes, dropped]) => {
                self.secret_writes = self.secret_writes.saturating_add(writes);
                self.dropped = self.dropped.saturating_add(dropped);
            }
            _ => return None,
        }
        Some(())
    }

    pub fn add_packet(&mut self, packet: &[u8]) -> Result<()> {
        let words = packet.chunks_exact(8).flat_map(<[u8; 8]>::try_from);
        let words = Vec::from_iter(words.map(u64::from_le_bytes));
        let mut rest = &words[..];
        while let [header, tail @ ..] = rest {
            let fact = tail.split_at_checked((header >> 32) as usize);
            rest = fact
                .and_then(|(fact, rest)| self.add(*header as u32, fact).map(|()| rest))
                .context("the tracer's report is damaged; check whether the program overwrites memory that is not its own")?;
        }
        Ok(())
    }
}
