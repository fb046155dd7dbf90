//! The last pass: leaves no WRPKRU or XRSTOR in any byte that the loader maps executable.
//!
//! Each round finds the sequences, chooses a remedy for each, and writes a new file. Writing can
//! create sequences of its own, so rounds repeat until one finds nothing. `docs/gadgets.md` lists
//! the classes and their remedies.

mod changes;
mod code;
mod data;
mod fix;
mod guard;
mod keys;
mod owner;
mod references;
mod sequence;
#[cfg(test)]
mod stress;

use std::path::PathBuf;

use harden_cfg::Cfg;
use harden_elf::{Image, Vaddr, printable};

use crate::mover::Mover;
pub(crate) use changes::Changes;
pub(crate) use code::RULES;
pub use fix::{Class, Fix, Kind, Remedy};
use owner::Owner;
use references::References;
use sequence::Sequence;

/// Real files need one or two.
const MAX_ROUNDS: usize = 8;

#[derive(Debug)]
pub struct Degadgeted {
    pub bytes: Vec<u8>,
    /// Sorted by address.
    pub fixes: Vec<Fix>,
    /// The `pkey_alloc` system calls that now fail, because a WRPKRU was neutralised.
    pub refused_allocations: Vec<Vaddr>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: cannot remove the {kind} sequence at {vaddr}: {cause}", printable(&path.to_string_lossy()))]
    Refused {
        path: PathBuf,
        vaddr: Vaddr,
        kind: Kind,
        cause: String,
    },
    #[error(transparent)]
    Elf(#[from] harden_elf::Error),
    #[error(transparent)]
    Cfg(#[from] harden_cfg::Error),
}

/// Removes every sequence but the XRSTORs that are already guarded. A file that has no other comes
/// back unchanged.
///
/// Return addresses never change. The runtime's allocation rules depend on that: they name call
/// chains by the return addresses in the original file.
pub fn remove_gadgets(image: &Image) -> Result<Degadgeted, Error> {
    remove_gadgets_except(image, &[])
}

/// Also keeps the sequences at `gates`, which the caller has proven safe, and the code around them.
pub fn remove_gadgets_except(image: &Image, gates: &[Vaddr]) -> Result<Degadgeted, Error> {
    let (mut rewritten, mut fixes, mut rounds) = (None, Vec::new(), 0);
    let mut refused_allocations = Vec::new();
    loop {
        let current = rewritten.as_ref().unwrap_or(image);
        let (spared, found): (Vec<_>, Vec<_>) =
            sequence::find(current).into_iter().partition(|sequence| {
                gates.contains(&sequence.at) || guard::follows(current, sequence.at)
            });
        let Some(first) = found.first() else {
            fixes.sort_by_key(|fix: &Fix| fix.vaddr);
            return Ok(Degadgeted {
                bytes: current.bytes().to_vec(),
                fixes,
                refused_allocations,
            });
        };
        rounds += 1;
        if rounds > MAX_ROUNDS {
            return Err(first.refuse(current, "it comes back each time that the file is written"));
        }
        let changes = plan(current, &found, &spared)?;
        fixes.extend(&changes.fixes);
        refused_allocations.extend(&changes.refused_allocations);
        rewritten = Some(Image::parse(image.path(), changes.write(current)?)?);
    }
}

pub(crate) fn wrpkru_sequences(image: &Image) -> impl Iterator<Item = Vaddr> {
    let all = sequence::find(image).into_iter();
    all.filter(|one| one.kind == Kind::Wrpkru).map(|one| one.at)
}

fn plan(image: &Image, found: &[Sequence], spared: &[Sequence]) -> Result<Changes, Error> {
    let mut changes = Changes::default();
    let mut near_code = Vec::new();
    for sequence in found {
        if sequence
            .bytes()
            .any(|at| owner::segment_of(image, at).is_none())
        {
            // The editor starts a new page for whatever would otherwise be mapped with the code.
            changes
                .fixes
                .push(sequence.fix(Class::Padding, Remedy::Unmapped));
        } else if let Some(pages) = data::pages_without_code_sections(image, sequence) {
            changes.remove_execute(sequence, pages);
        } else {
            near_code.push(*sequence);
        }
    }
    if near_code.is_empty() {
        return Ok(changes);
    }

    let cfg = Cfg::recover(image)?;
    let references = References::new(image, &cfg);
    let (mut padding, mut code) = (Vec::new(), Vec::new());
    for sequence in near_code {
        let refuse = |cause| sequence.refuse(image, cause);
        match owner::of(image, &cfg, &references, &sequence).map_err(refuse)? {
            Owner::Padding(at) => padding.push((sequence, at)),
            Owner::Code(instructions) => code.push((sequence, instructions)),
            Owner::Data(region) => {
                data::plan(&references, &sequence, region, &mut changes).map_err(refuse)?
            }
        }
    }
    // Moving data edits the instructions that refer to it, so those wait for the next round.
    if !changes.moves.is_empty() {
        return Ok(changes);
    }

    let allocations = keys::allocations(image, &cfg);
    let pinned = (spared.iter().map(Sequence::surroundings))
        .chain(allocations.clone())
        .collect();
    changes.stub_base = Changes::next_stub_base(image)?;
    let mut mover = Mover::new(image, &cfg, code::RULES, changes.stub_base, pinned);
    for (sequence, at) in padding {
        let fix = code::erase(&mut mover, &sequence, at);
        changes
            .fixes
            .push(fix.map_err(|cause| sequence.refuse(image, cause))?);
    }
    for (sequence, instructions) in code {
        let fix = code::rewrite(&mut mover, image, &cfg, &sequence, &instructions);
        changes
            .fixes
            .push(fix.map_err(|cause| sequence.refuse(image, cause))?);
    }
    changes.record = mover.record();
    (changes.patches, changes.stubs) = mover.finish();
    // A file that keeps a gate can still open the keys that it allocates.
    if changes
        .fixes
        .iter()
        .any(|f| f.remedy == Remedy::Neutralised)
        && spared.iter().all(|sequence| sequence.kind != Kind::Wrpkru)
    {
        changes.refused_allocations = allocations.iter().map(|site| site.start).collect();
    }
    Ok(changes)
}
