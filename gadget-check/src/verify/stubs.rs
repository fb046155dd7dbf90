//! Checks the code that was added for the domain: each byte is a trap, or part of a known stub.

use std::collections::{BTreeMap, HashSet};

use super::loaded::{INT3, Loaded};
use super::plan::{Gate, LINKS, Membership, VERDICTS, own_word};
use super::template::{self, Match};
use super::{Check, Verdict, masking, shapes};

const HIGHEST_LEVEL: u64 = 2;

/// What a stub stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lead {
    Function(u64),
    Import(u64),
    /// A function of another bundled library.
    Elsewhere,
}

/// By the stub's address.
pub type Stubs = BTreeMap<u64, Lead>;

pub fn check(
    file: &Loaded,
    membership: &Membership,
    runtime: Option<&[u8]>,
    verdict: &mut Verdict,
) -> Stubs {
    let mut stubs = Stubs::new();
    let Some((image, links)) = membership.image.filter(|_| !membership.is_runtime()) else {
        return stubs;
    };
    let Some(gates) = runtime.and_then(|runtime| membership.gates(runtime)) else {
        let text = "the runtime of its plan is not there, so its stubs cannot be checked";
        verdict.fail(Check::Bundle, text);
        return stubs;
    };
    let earlier = verdict.problems.len();
    let found = find(file, links, verdict);
    let is_shared = |at: &u64| template::matches(file, *at, shapes::SHARED_JUMP).is_some();
    let shared: HashSet<_> = (found.iter().filter(|(_, stub)| stub.get("gate").is_some()))
        .map(|(at, _)| *at)
        .filter(is_shared)
        .collect();
    let is_masked = masking::note(file).is_some();
    for (at, stub) in &found {
        match destination(stub, image, links, &gates, &shared, is_masked) {
            Ok(function) => stubs.extend(function.map(|function| (*at, function))),
            Err(cause) => verdict.fail_at(Check::Stub, *at, cause),
        }
    }
    verdict.stubs = stubs.len();
    // A gate on a call to an import leads to a second stub.
    let first_leads = stubs.clone();
    for lead in stubs.values_mut() {
        if let Lead::Function(function) = *lead
            && let Some(&import @ Lead::Import(_)) = first_leads.get(&function)
        {
            *lead = import;
        }
    }

    let numbered = found
        .iter()
        .filter_map(|(at, stub)| Some((*at, stub.get("number")?)));
    let numbered: Vec<_> = numbered.collect();
    for pair in numbered
        .windows(2)
        .filter(|pair| pair[0].1.checked_add(1) != Some(pair[1].1))
    {
        if verdict.problems.len() == earlier {
            verdict.fail_at(
                Check::Stub,
                pair[1].0,
                "the stubs' numbers are out of order here",
            );
        }
    }
    let numbers: HashSet<_> = numbered.iter().map(|stub| stub.1).collect();
    // The stub of a raising gate may lie in the library that calls it.
    let own = gates
        .iter()
        .zip(0..)
        .filter(|(g, _)| g.image == image && g.level < 2 && !g.is_own);
    if verdict.problems.len() == earlier {
        for (gate, _) in own.filter(|(_, number)| !numbers.contains(number)) {
            verdict.fail_at(
                Check::Stub,
                gate.function,
                "this function's gate has no stub",
            );
        }
    }
    stubs
}

/// The links are the first thing that is added to a file, so all code above them is harden's.
fn find(file: &Loaded, links: u64, verdict: &mut Verdict) -> Vec<(u64, Match)> {
    let mut found = Vec::new();
    let added = (file.segments.iter()).filter(|s| s.is_executable() && s.vaddr > links);
    for range in added.map(|segment| segment.stored()) {
        let (mut at, mut is_lost) = (range.start, false);
        while at < range.end {
            if file.array(at) == Some([INT3]) {
                at += 1;
                continue;
            }
            let mut shapes = shapes::STUBS.iter();
            if let Some(stub) = shapes.find_map(|shape| template::matches(file, at, shape)) {
                let start = std::mem::replace(&mut at, stub.end);
                found.push((start, stub));
                is_lost = false;
                continue;
            }
            if !std::mem::replace(&mut is_lost, true) {
                verdict.fail_at(Check::Stub, at, "this is not a stub of any known shape");
            }
            at += 1;
        }
    }
    found
}

fn destination(
    stub: &Match,
    image: u64,
    links: u64,
    gates: &[Gate],
    shared: &HashSet<u64>,
    is_masked: bool,
) -> Result<Option<Lead>, &'static str> {
    let holds = |name, test: &dyn Fn(u64) -> bool| stub.get(name).is_none_or(test);
    let is_link = |&(name, offset): &(_, u64)| holds(name, &|at| at.wrapping_sub(links) == offset);
    if !LINKS.iter().all(is_link) {
        return Err("the stub reads something other than its link to the runtime");
    }
    if !holds("shared", &|at| shared.contains(&at)) {
        return Err("the stub does not lead to the runtime's gate");
    }
    if !holds("verdict", &|verdict| VERDICTS.contains(&verdict)) {
        return Err("the stub names no heap");
    }
    if let Some((number, level)) = stub.get("word").map(own_word) {
        let gate = gates.get(number).filter(|g| g.is_own && g.image == image);
        let is_right = match stub.get("dropped") {
            Some(bytes) => bytes == 16 && gate.is_some(),
            None => gate.map(|gate| gate.function) == stub.get("function"),
        };
        if !is_right {
            return Err("the stub's two paths lead to different functions");
        }
        // The gate on a function's entry leads to its masked copy, and so is passed at every level.
        let leads_to_copy = is_masked && stub.get("dropped").is_some();
        if stub.get("own_level") != Some(if leads_to_copy { HIGHEST_LEVEL } else { level }) {
            return Err("the stub skips its gate with the wrong domains open");
        }
    }
    let Some(number) = stub.get("number") else {
        let import = stub.get("import").map(Lead::Import);
        return Ok(import.or(stub.get("function").map(Lead::Function)));
    };
    let gate = (gates.get(number as usize))
        .filter(|gate| gate.image == image || (gate.image != 0 && gate.level == 2))
        .ok_or("the stub's number is not that of one of this file's gates")?;
    let Some(function) = stub.get("function") else {
        return Ok(Some(match gate.image == image {
            true => Lead::Function(gate.function),
            false => Lead::Elsewhere,
        }));
    };
    if stub.get("level").unwrap_or(0) != gate.level {
        return Err("the stub skips its gate with the wrong domains open");
    }
    match (gate.image, gate.function) == (image, function) {
        true => Ok(Some(Lead::Function(function))),
        false => Err("the stub's two paths lead to different functions"),
    }
}
