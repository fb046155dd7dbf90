//! A workload's profile in the planner's terms: which files are own, and places that count as a
//! plan's do.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::discriminant;

use anyhow::Result;
use harden_elf::Image;

use super::code::{Callee, Code, OwnFile};
use crate::Target;
use crate::profile::workload::{Held, Holder, Touch, TracedFile};
use crate::profile::{Cost, Place, Workload};
use crate::trace::workload::is_system_file;

/// So many calls of a secret's chain are looked at, even if fewer set it apart.
const SHORTEST_CHAIN: usize = 3;

pub struct Trace<'a> {
    pub workload: &'a Workload,
    /// For each traced file, its number in the plan, unless it is left as it is.
    numbers: Vec<Option<usize>>,
    /// The starts and ends of the code that ran.
    ran: BTreeMap<Place, u64>,
    pub costs: HashMap<Place, Cost>,
    /// For each call, those that led to its function.
    pub parents: HashMap<Place, Vec<Place>>,
    pub targets: HashMap<Place, Vec<Place>>,
    /// Functions that moved secrets, or kept them in their frames.
    pub workers: HashSet<Place>,
}

pub fn chain_of(holder: &Holder) -> Option<&[Place]> {
    match holder {
        Holder::Heap { calls, .. }
        | Holder::Pool { calls, .. }
        | Holder::Mapping { calls }
        | Holder::Stream { calls } => Some(calls),
        _ => None,
    }
}

/// How many of a chain's calls set it apart from those that made no secret.
pub fn distinguishing_length(workload: &Workload, holder: &Holder, calls: &[Place]) -> usize {
    // Holders are sorted by kind and then by calls, so the nearest on each side shares the most.
    let ends_search = |(other, held): &(&Holder, &Held)| {
        !held.is_secret() || discriminant(*other) != discriminant(holder)
    };
    let nearest = [
        workload.holders.range(..holder).rfind(ends_search),
        workload.holders.range(holder..).find(ends_search),
    ];
    let shared = |other: &[Place]| other.iter().zip(calls).take_while(|p| p.0 == p.1).count();
    let longest = (nearest.into_iter().flatten())
        .filter(|(other, _)| discriminant(*other) == discriminant(holder))
        .filter_map(|(other, _)| chain_of(other))
        .map(shared)
        .max();
    (longest.unwrap_or(0) + 1).min(calls.len())
}

/// The traced files that made or held a secret, or touched what may be protected.
fn involved(workload: &Workload, is_member: impl Fn(usize) -> bool) -> BTreeSet<usize> {
    let mut files = BTreeSet::from([0]);
    let mut sites: HashSet<Place> = HashSet::new();
    let mut pools: HashSet<Place> = HashSet::new();
    for (holder, _) in workload.holders.iter().filter(|(_, held)| held.is_secret()) {
        if let Some(calls) = chain_of(holder) {
            let outside = calls.iter().take_while(|at| is_member(at.member())).count();
            let length = distinguishing_length(workload, holder, calls);
            let wanted = calls.iter().take(length.max(outside + SHORTEST_CHAIN));
            files.extend(wanted.map(|at| at.member()));
            sites.extend(calls.first());
        }
        let holding = workload.pools.iter().filter(|pool| pool.1 == *holder);
        pools.extend(holding.map(|pool| pool.0));
        files.extend(holder.variable().map(|variable| variable.0));
        if let Holder::Frame(at) = holder {
            files.insert(at.member());
        }
    }
    for (_, block) in workload.pools.iter().filter(|pool| pools.contains(&pool.0)) {
        sites.extend(chain_of(block).and_then(<[Place]>::first));
    }
    for (holder, touches) in &workload.touches {
        let site = chain_of(holder).and_then(<[Place]>::first);
        if workload
            .holders
            .get(holder)
            .is_some_and(|held| held.is_secret())
            || site.is_some_and(|site| sites.contains(site))
        {
            files.extend(
                touches
                    .iter()
                    .filter_map(|touch| Some(touch.first()?.member())),
            );
        }
    }
    files
}

fn open(target: &Target, file: &TracedFile) -> Result<Image> {
    match file.find(target) {
        Some(image) => Ok(image.clone()),
        None => Ok(Image::open(&file.path)?),
    }
}

/// A masked copy of it would take the real addresses in unwind rules for aliases.
fn is_unwinder(image: &Image) -> bool {
    let mut symbols = image.dynamic_symbols().iter();
    symbols.any(|symbol| symbol.defined && symbol.name == "_Unwind_RaiseException")
}

/// The own files, with the input first, and each traced file's number in the plan.
pub fn own_files(
    target: &Target,
    workload: &Workload,
    is_masked: bool,
) -> Result<(Vec<OwnFile>, Vec<Option<usize>>)> {
    let member = |file: &TracedFile| target.members.iter().position(|m| m.sha256 == file.sha256);
    let mut numbers: Vec<Option<usize>> = workload.files.iter().map(member).collect();
    let mut files = vec![OwnFile::new(target.input.clone(), false)?];
    let involved = involved(workload, |index| numbers[index].is_some());
    let mut images = Vec::new();
    for file in workload.files.iter().filter(|file| file.is_module) {
        images.extend(open(target, file).ok());
    }
    for index in involved
        .into_iter()
        .filter(|&index| index < workload.files.len())
    {
        let traced = &workload.files[index];
        if index == 0 {
            numbers[0] = Some(target.members.len());
        } else if numbers[index].is_none() && !is_system_file(&traced.name) {
            let image = open(target, traced)?;
            let is_needed = images
                .iter()
                .any(|other| other.needed().contains(&traced.name));
            let is_opened = traced.is_module && !is_needed;
            let is_left = target.is_excluded(&image)
                || target.sandboxed.runs_inside(&image)
                || is_masked && is_unwinder(&image);
            // Without a SONAME, ld.so would not give the bundled copy to those who ask for it.
            if !is_left && (is_opened || image.soname().is_some()) {
                numbers[index] = Some(target.members.len() + files.len());
                files.push(OwnFile::new(image, is_opened)?);
            }
        }
    }
    Ok((files, numbers))
}

impl<'a> Trace<'a> {
    pub fn new(workload: &'a Workload, numbers: Vec<Option<usize>>, code: &Code) -> Self {
        let mut trace = Self {
            workload,
            numbers,
            ran: BTreeMap::new(),
            costs: HashMap::new(),
            parents: HashMap::new(),
            targets: HashMap::new(),
            workers: HashSet::new(),
        };
        let mut last: Option<Place> = None;
        for (&block, &size) in &workload.blocks {
            let Some(start) = trace.place(block) else {
                continue;
            };
            let goes_on =
                |at: &Place| at.member() == start.member() && trace.ran[at] >= start.address().0;
            let first = *last.insert(last.filter(goes_on).unwrap_or(start));
            let end = trace.ran.entry(first).or_default();
            *end = (*end).max(start.address().0.saturating_add(size.into()));
        }
        for (&at, &cost) in &workload.costs {
            trace.costs.extend(trace.place(at).map(|at| (at, cost)));
        }
        for &(at, parent) in &workload.calls {
            if let Some((at, parent)) = trace.place(at).zip(parent.and_then(|p| trace.place(p))) {
                trace.parents.entry(at).or_default().push(parent);
            }
        }
        for &(at, to) in &workload.indirect {
            let to = trace.place(to).filter(|&to| code.routine(to).is_some());
            if let Some((at, to)) = trace.place(at).zip(to) {
                trace.targets.entry(at).or_default().push(to);
            }
        }
        let spills = workload
            .holders
            .iter()
            .filter_map(|(holder, held)| match holder {
                Holder::Frame(at) if held.spilled => Some(at),
                _ => None,
            });
        let workers = workload.workers.iter().chain(spills);
        trace.workers = workers
            .filter_map(|&at| code.owner(trace.place(at)?))
            .collect();
        trace
    }

    pub fn number(&self, traced_file: usize) -> Option<usize> {
        *self.numbers.get(traced_file)?
    }

    pub fn place(&self, traced: Place) -> Option<Place> {
        Some(Place::new(self.number(traced.member())?, traced.address()))
    }

    /// The calls that made a holder, up to the first in a file that is left as it is.
    pub fn chain(&self, holder: &Holder) -> Vec<Place> {
        let traced = chain_of(holder).unwrap_or_default().iter();
        traced.map_while(|&at| self.place(at)).collect()
    }

    /// Code that is left as it is works for the own code that called it.
    pub fn touch(&self, touch: &Touch) -> Touch {
        let places = touch.iter().map(|&at| self.place(at));
        places
            .skip_while(Option::is_none)
            .map_while(|at| at)
            .collect()
    }

    pub fn is_touched_by_own_code(&self, code: &Code, holder: &Holder) -> bool {
        let touches = self.workload.touches.get(holder).into_iter().flatten();
        let mut firsts = touches.filter_map(|touch| self.place(*touch.first()?));
        firsts.any(|at| {
            !code
                .call_at(at)
                .is_some_and(|call| matches!(call.callee, Callee::Library(_)))
        })
    }

    pub fn ran(&self, at: Place) -> bool {
        let before = self.ran.range(..=at).next_back();
        before.is_some_and(|(start, &end)| start.member() == at.member() && at.address().0 < end)
    }
}
