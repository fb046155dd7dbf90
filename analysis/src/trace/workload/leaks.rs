//! Runs workloads to find the secret-dependent writes that repeat the value of their block.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use harden_elf::Vaddr;
use serde::Serialize;

use super::facts::Facts;
use super::hardened::Hardened;
use super::images::Images;
use super::spec::Spec;
use super::{Leads, Notice, Recorder, Request};
use crate::{Target, shown};

/// The runtime makes its own system calls here, and the program's elsewhere.
const OWN_CALL: &str = "kernel_call_return";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Memory {
    Stack,
    Heap,
    Global,
    ThreadLocal,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Share {
    Ordinary,
    /// It has a protection key. If it is masked, this is the data share.
    Keyed,
    Mask,
}

/// The writes of one instruction to one kind of memory.
pub struct Leak {
    /// `None` for code outside any file.
    pub file: Option<PathBuf>,
    pub at: Vaddr,
    /// For masked code, the stock instruction that it stands for.
    pub original: Option<Vaddr>,
    pub memory: Memory,
    pub share: Share,
    pub repeats: u64,
}

pub struct Leaks {
    /// Where secrets came from, as options or in words.
    pub secrets: Vec<String>,
    pub secret_writes: u64,
    /// Earlier values that there was no room to remember.
    pub dropped: u64,
    /// The most frequent come first.
    pub found: Vec<Leak>,
}

/// In the tracer's order.
pub(super) fn kind_of(memory: u64, share: u64) -> Option<(Memory, Share)> {
    use Memory::{Global, Heap, Other, Stack, ThreadLocal};
    let memories = [Stack, Heap, Global, ThreadLocal, Other];
    let shares = [Share::Ordinary, Share::Keyed, Share::Mask];
    Some((
        *memories.get(memory as usize)?,
        *shares.get(share as usize)?,
    ))
}

fn list(facts: &Facts, images: &Images) -> Vec<Leak> {
    let repeated = facts.leaks.iter().filter(|(_, repeats)| **repeats > 0);
    let mut found = Vec::from_iter(repeated.map(|(&(at, (memory, share)), repeats)| {
        let known = images.0.get(at.member().wrapping_sub(1));
        Leak {
            file: facts.files.get(&at.member()).map(|file| file.1.clone()),
            at: at.address(),
            original: known.and_then(|known| known.copies.original_of(at.address())),
            memory,
            share,
            repeats: repeats.unsigned_abs(),
        }
    }));
    found.sort_by_key(|leak| std::cmp::Reverse(leak.repeats));
    found
}

impl Request {
    /// Runs `hardened` if that is given, and otherwise the target's input. `scratch` is as for
    /// [`Self::record`].
    pub fn check_leaks(
        mut self,
        target: &Target,
        hardened: Option<&Hardened>,
        scratch: &Path,
        notify: &dyn Fn(Notice),
    ) -> Result<Leaks> {
        let given = self.specs.len();
        if self.texts(false).is_empty() && !target.models.is_empty() {
            self.specs.extend(Spec::usual_secrets());
        }
        let mut images = Images::of(target)?;
        let runtime = hardened.map_or(Ok(0), |output| images.replace(output))?;
        let program = hardened.map_or(&target.input, |output| &output.program);
        let own_call = images
            .symbols(OWN_CALL)
            .first()
            .map(|(at, _)| at.address().0);
        let mut recorder = Recorder::new(&self, target, program, images, scratch, notify)?;
        recorder
            .fixed
            .entry("leaks", &[runtime, own_call.unwrap_or(0)], None);
        let facts = recorder.run(&Leads::default())?;
        self.check_options_read(given, program, &facts)?;
        ensure!(
            facts.secret_writes > 0,
            "{}: the workloads wrote nothing that depends on a secret, so nothing was checked; \
             say with --secret where one comes from, and give a workload that uses it",
            shown(program.path())
        );
        let read = facts
            .read
            .iter()
            .filter_map(|&number| match self.specs.get(number) {
                Some(spec) => (!spec.is_public).then(|| spec.text.clone()),
                None => (number == self.specs.len()).then(|| "the models' rules".to_owned()),
            });
        Ok(Leaks {
            secrets: read.collect(),
            secret_writes: facts.secret_writes,
            dropped: facts.dropped,
            found: list(&facts, &recorder.images),
        })
    }
}
