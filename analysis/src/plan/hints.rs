//! Gathers, for each file that is masked, where its time goes and where its secrets do.

use std::collections::HashSet;

use harden_elf::Vaddr;

use super::Program;
use crate::profile::{Place, Workload};
use crate::{Profile, Target};

/// What traces saw of a file. It decides how fast a function's copy is, and never what is masked.
#[derive(Default)]
pub struct Hints {
    /// The start of each block that ran.
    pub ran: HashSet<Vaddr>,
    /// The instructions that moved secrets. If one cannot be masked, the file is refused.
    pub secret: HashSet<Vaddr>,
    /// It is a program's own code, which may hand its frames to other threads.
    pub is_own: bool,
}

fn addresses<'a>(places: impl Iterator<Item = &'a Place>, file: Option<usize>) -> HashSet<Vaddr> {
    let inside = places.filter(|place| Some(place.member()) == file);
    inside.map(|place| place.address()).collect()
}

/// For the members, and then for the own files.
pub fn find(
    target: &Target,
    profile: &Profile,
    workload: Option<&Workload>,
    program: &Program,
) -> Vec<Hints> {
    let moves_secrets = || {
        let all = profile.accesses.iter();
        all.filter_map(|(at, access)| (access.loaded.any() || access.stored.any()).then_some(at))
    };
    let members = (0..target.members.len()).map(|index| Hints {
        ran: addresses(profile.blocks.keys(), Some(index)),
        secret: addresses(moves_secrets(), Some(index)),
        is_own: false,
    });
    let unseen = Workload::default();
    let workload = workload.unwrap_or(&unseen);
    let own = program.files.iter().map(|file| {
        let traced = workload
            .files
            .iter()
            .position(|traced| traced.sha256 == file.sha256);
        Hints {
            ran: addresses(workload.blocks.keys(), traced),
            secret: addresses(workload.workers.iter(), traced),
            is_own: true,
        }
    });
    members.chain(own).collect()
}
