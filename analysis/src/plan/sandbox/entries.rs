//! The ways into a sandboxed library, and what each of its functions takes from its caller.

use std::collections::BTreeSet;

use anyhow::Result;
use harden_cfg::{BranchKind, Exit, StackArguments};
use harden_elf::Vaddr;
use harden_runtime::MANY_ARGUMENT_BYTES;
use harden_runtime::sandbox::{Entry, Facts};

use super::Library;
use super::files::Files;
use super::frames;
use crate::plan::gates::has_many_arguments;
use crate::plan::{Change, Gate, Gates};
use crate::profile::Place;
use crate::profile::loans::Way;
use crate::{Member, Target};

/// Whether a function may pass its stack arguments on to code that is not known.
fn jumps_blindly(library: &Member, entry: Vaddr) -> bool {
    let cfg = &library.cfg;
    let (mut seen, mut waiting) = (BTreeSet::from([entry]), vec![entry]);
    while let Some(function) = waiting.pop().and_then(|at| cfg.function_containing(at)) {
        let jumps = cfg.branches_in(function).iter();
        for jump in jumps.filter(|branch| branch.kind != BranchKind::Call) {
            let Some(next) = cfg.resolve(jump.target) else {
                if cfg.jump_table_for(jump.at).is_some() {
                    continue;
                }
                return true;
            };
            let next = cfg.function_containing(next).map(|other| other.entry);
            waiting.extend(next.filter(|&next| seen.insert(next)));
        }
        if function
            .blocks
            .iter()
            .any(|block| block.exit == Exit::Indirect)
        {
            return true;
        }
    }
    false
}

fn describe(library: &Member, files: &Files, entry: Vaddr) -> (Entry, u16) {
    let taken = library.arguments_taken(entry);
    let (bytes, is_bounded) = match library.cfg.stack_arguments(&library.image, entry) {
        StackArguments::Bytes(bytes) => (bytes, !jumps_blindly(library, entry)),
        StackArguments::Unbounded => (MANY_ARGUMENT_BYTES, false),
    };
    let mut described = Entry {
        unknown: taken,
        next_is_taken: taken >> 1,
        leaves_it_to_caller: !is_bounded,
        ..Entry::default()
    };
    let at = files
        .number_of(&library.soname)
        .map(|file| Place::new(file, entry));
    let ways = at.map(|at| (at, 0, Way::PointsToStack)..=(at, u8::MAX, Way::Field(u8::MAX)));
    for &(_, argument, way) in ways
        .into_iter()
        .flat_map(|all| files.workload.loans.ways.range(all))
    {
        let bit = 1u16.checked_shl(argument.into()).unwrap_or(0);
        described.unknown &= !bit;
        match (way, described.fields.get_mut(usize::from(argument))) {
            (Way::Followed, _) => described.followed |= bit,
            (Way::Field(word), Some(fields)) => {
                *fields |= 1u32.checked_shl(word.into()).unwrap_or(0)
            }
            _ => {}
        }
    }
    (described, bytes as u16)
}

pub fn plan(library: &Member, files: &Files) -> Result<(Gates, Vec<(Entry, u16)>)> {
    let mut gates = Gates::ways_into(library)?;
    let file = files.number_of(&library.soname);
    let mut entries = Vec::new();
    for entry in gates.entries() {
        let has_run = |file| files.workload.blocks.contains_key(&Place::new(file, entry));
        gates.gates.push(Gate {
            entry,
            change: Change::Keep,
            seen: file.is_some_and(has_run),
            hot: true,
            many_arguments: has_many_arguments(&library.image, &library.cfg, entry)?,
            wide_result: true,
            lent_bytes: 0,
        });
        entries.push(describe(library, files, entry));
    }
    Ok((gates, entries))
}

/// Where a function's own code does not tell how much of the stack it takes, its callers do.
pub fn add_callers(target: &Target, files: &Files, planned: &[Library], facts: &mut Facts) {
    let mut names = BTreeSet::new();
    for (library, plan) in target.sandboxed.libraries.iter().zip(planned) {
        let all = plan.gates.gates.iter().zip(&plan.entries);
        let unsure = all.filter(|(_, (entry, _))| entry.leaves_it_to_caller);
        let unsure = BTreeSet::from_iter(unsure.map(|(gate, _)| gate.entry));
        let exports = library.exports().filter(|s| unsure.contains(&s.value));
        names.extend(exports.map(|symbol| symbol.name.as_str()));
    }
    for (file, image) in files.of_program() {
        let mut symbols = image.dynamic_symbols().iter();
        let imports = symbols.any(|s| !s.defined && names.contains(s.name.as_str()));
        let Some((image, code)) = imports.then(|| files.code(file)).flatten() else {
            continue;
        };
        facts.knows_arguments(files.identity(file));
        for (returns_to, bytes) in frames::stack_arguments(image, code) {
            facts.arguments(files.key(Place::new(file, returns_to)), bytes);
        }
    }
}
