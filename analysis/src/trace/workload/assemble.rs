//! Makes a profile of the tracer's facts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use harden_elf::{Image, abi};

use super::facts::Facts;
use super::images::Images;
use crate::profile::Workload;
use crate::profile::workload::{Holder, TracedFile};
use crate::sets::overlap;
use crate::trace::config::ROLE_SYSTEM;
use crate::{digest, shown};

/// The tracer's number for the input.
const INPUT: usize = 1;

pub fn overlaps(one: &Holder, other: &Holder) -> bool {
    match (one.variable(), other.variable()) {
        (Some(a), Some(b)) => (a.0, a.1) == (b.0, b.1) && overlap(&a.2, &b.2),
        _ => one == other,
    }
}

/// The slots that the lazy binder fills, with the three words before them that it reads.
fn lazy_slots(image: &Image) -> Range<u64> {
    let slots = image.relocations().iter();
    let slots = slots.filter(|r| r.kind == abi::R_X86_64_JUMP_SLOT);
    let end = slots.map(|r| r.at.0.saturating_add(8)).max();
    image.dynamic(abi::DT_PLTGOT).unwrap_or(u64::MAX)..end.unwrap_or(0)
}

/// Nobody plans for the variables of the C library or the dynamic linker, unless they are secret.
fn drop_linkage(facts: &mut Facts, images: &Images) {
    let all = &mut facts.workload;
    let secret = all.holders.iter().filter(|(_, held)| held.is_secret());
    let secret = Vec::from_iter(secret.map(|(holder, _)| holder.clone()));
    let slots = Vec::from_iter(images.0.iter().map(|known| lazy_slots(known.image)));
    let matters = |holder: &Holder| {
        let Some((file, is_local, bytes)) = holder.variable() else {
            return true;
        };
        let slots = slots.get(file.wrapping_sub(INPUT));
        let is_slot =
            !is_local && slots.is_some_and(|s| s.contains(&bytes.start) && bytes.end <= s.end);
        let is_system = (facts.files.get(&file)).is_none_or(|(role, _)| *role == ROLE_SYSTEM);
        !(is_slot || is_system) || secret.iter().any(|other| overlaps(holder, other))
    };
    all.holders.retain(|holder, _| matters(holder));
    all.touches.retain(|holder, _| matters(holder));
}

/// Each piece of a variable has a fact of its own, so only those with secrets are kept.
fn list_pools(facts: &mut Facts) {
    let all = &mut facts.workload;
    let secret = all.holders.iter().filter(|(_, held)| held.is_secret());
    let secret = Vec::from_iter(secret.map(|(holder, _)| holder));
    for (function, _, block) in &facts.pools {
        if all.holders.contains_key(block) && block.variable().is_none()
            || secret.iter().any(|held| overlaps(held, block))
        {
            all.pools.insert((*function, block.clone()));
        }
    }
}

fn describe(image: &Image, path: &Path, is_module: bool) -> TracedFile {
    TracedFile {
        name: TracedFile::name_of(image),
        path: path.to_string_lossy().into_owned().into(),
        sha256: digest(image.bytes()),
        is_module,
    }
}

fn traced_file(key: usize, facts: &Facts, images: &Images) -> Result<TracedFile> {
    if let Some(known) = images.0.get(key.wrapping_sub(INPUT)) {
        return Ok(describe(known.image, &known.path, known.is_module));
    }
    let (_, path) = (facts.files.get(&key))
        .ok_or_else(|| anyhow!("the tracer named no file for some code that ran; trace again"))?;
    let image = Image::open(path).with_context(|| {
        format!(
            "the workload loaded {}; keep it in place until harden has ended",
            shown(path)
        )
    })?;
    Ok(describe(&image, path, true))
}

pub fn assemble(mut facts: Facts, images: &Images) -> Result<Workload> {
    drop_linkage(&mut facts, images);
    list_pools(&mut facts);
    let mut numbers = BTreeMap::from([(INPUT, 0)]);
    let mut keys = vec![INPUT];
    let mut number = |key, _| {
        *numbers.entry(key).or_insert_with(|| {
            keys.push(key);
            keys.len() - 1
        })
    };
    let mut workload = std::mem::take(&mut facts.workload).renumber(&mut number);
    let loaded = facts
        .files
        .iter()
        .filter(|(_, (role, _))| *role != ROLE_SYSTEM);
    for key in BTreeSet::from_iter(loaded.map(|(&key, _)| key)) {
        number(key, 0);
    }
    let files = keys.into_iter().map(|key| traced_file(key, &facts, images));
    workload.files = files.collect::<Result<_>>()?;
    // Merging puts the files in order.
    workload.merge(Workload::default());
    Ok(workload)
}
