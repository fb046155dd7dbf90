//! Decides which secret variables are masked, and names the secrets that keep only their key.

use std::collections::BTreeSet;
use std::ops::Range;

use harden_cfg::BranchKind;
use harden_elf::unwinding::Entries;
use harden_elf::{Image, PAGE_SIZE, Vaddr};

use super::program::{Memory, OwnFile};
use super::variables::{self, Evidence, Moved, Variables};
use super::{Globals, Plan, Reason, Warning};
use crate::profile::Place;
use crate::sets::overlap;
use crate::{Profile, Target};

const WORD: u64 = 8;
/// Secret words this close are taken for one variable, since no trace says what touched them.
const LARGEST_GAP: u64 = 64;
/// The C library writes to what these make, so the runtime gives that only its key.
const PLAIN_MAKERS: [&str; 7] = [
    "getline",
    "getdelim",
    "__getdelim",
    "asprintf",
    "__asprintf_chk",
    "vasprintf",
    "__vasprintf_chk",
];

pub fn choose(target: &Target, profile: &Profile, plan: &mut Plan) {
    choose_in_own_files(target, plan);
    let members = target.members.iter().map(|own| (&own.soname, &own.image));
    let own = plan.program.files.iter().map(|own| (&own.name, &own.image));
    for (name, _) in members.chain(own).filter(|file| has_own_unwinder(file.1)) {
        let text = "it has an unwinder of its own, so an exception that crosses masked code ends \
                    the program; link it with -shared-libgcc";
        plan.warnings.push(Warning::new(name, text));
    }
    for (index, member) in target.members.iter().enumerate() {
        let mut unmasked = Vec::new();
        let variables = move_globals(target, profile, plan, index, &mut unmasked);
        plan.globals.unprotected.retain(|(page, _)| {
            let (start, mut left) = (page.address().0, variables.refused.iter());
            page.member() != index || left.any(|own| overlap(&own.1, &(start..start + PAGE_SIZE)))
        });
        plan.members[index].variables = variables;
        let mut sites = plan.heap.sites.iter();
        if sites.any(|site| site.place.member() == index && site.reason == Reason::Scratch) {
            unmasked.push(
                "the memory that it maps as scratch space is not masked; choose a cost or a method \
                 that needs none"
                    .to_owned(),
            );
        }
        if index == 0 && plan.heap.protect_streams {
            unmasked.push(
                "the buffers of files that the libraries read are not masked, so a host can tell \
                 when a key file is read again; load each key once"
                    .to_owned(),
            );
        }
        plan.warnings.extend(
            unmasked
                .into_iter()
                .map(|text| Warning::new(&member.soname, text)),
        );
    }
}

/// It has handlers, and asks for the unwind tables of other files, but imports no unwinder.
fn has_own_unwinder(image: &Image) -> bool {
    let imports = |names: &[&str]| {
        let mut symbols = image.dynamic_symbols().iter();
        symbols.any(|own| !own.defined && names.contains(&own.name.as_str()))
    };
    imports(&["_dl_find_object", "dl_iterate_phdr"])
        && !imports(&["_Unwind_Resume"])
        && Entries::of(image)
            .iter()
            .any(|entry| entry.lsda().is_some())
}

fn choose_in_own_files(target: &Target, plan: &mut Plan) {
    let program = &mut plan.program;
    let mut causes = Vec::new();
    let files = program.files.iter().zip(target.members.len()..);
    for ((file, number), variables) in files.zip(&mut program.variables) {
        for moved in &mut variables.moved {
            let cause = moved.cannot_be_masked(&file.image, file.is_opened);
            moved.is_masked = cause.is_none();
            let place = Place::new(number, Vaddr(moved.bytes.start));
            causes.extend(cause.map(|cause| ((moved.thread_local, place), cause)));
        }
    }
    let is_plain = |site: &Place| {
        let index = site.member().checked_sub(target.members.len());
        let file = index.and_then(|index| program.files.get(index));
        file.is_some_and(|file| makes_plain_object(file, *site))
    };
    let protected = (program.secrets.iter_mut()).filter(|secret| secret.exposed_because.is_none());
    for secret in protected {
        let cause = match secret.memory {
            Memory::Heap if secret.places.first().is_some_and(is_plain) => Some(
                "`getline`, `asprintf` or their kin make it, and the C library knows no masks; \
                 `read` it into a buffer from `malloc`",
            ),
            Memory::Heap | Memory::Pool | Memory::Frame | Memory::Other => None,
            Memory::Mapping => Some("a mapping has one share; keep the secret on the heap"),
            Memory::Stream => Some("the C library fills it; use `read`, into a buffer on the heap"),
            Memory::Environment => Some("the C library reads it; pass the secret in a file"),
            Memory::Global | Memory::ThreadLocal => {
                let is_local = secret.memory == Memory::ThreadLocal;
                let variable = secret.places.first().map(|&place| (is_local, place));
                let found = causes.iter().find(|own| Some(own.0) == variable);
                found.map(|own| own.1.as_str())
            }
        };
        secret.unmasked_because = cause.map(str::to_owned);
    }
}

/// Whether the call that returns to `site` is one of [`PLAIN_MAKERS`], or jumps on to one.
fn makes_plain_object(file: &OwnFile, site: Place) -> bool {
    let (cfg, image) = (&file.cfg, &file.image);
    let is_maker = |slot| {
        let relocation = image.relocations().iter().find(|own| own.at == slot);
        let symbol = relocation.and_then(|own| image.dynamic_symbols().get(own.symbol));
        symbol.is_some_and(|own| !own.defined && PLAIN_MAKERS.contains(&own.name.as_str()))
    };
    let block = cfg.block_containing(site.call().address());
    let mut waiting = Vec::from_iter(block.and_then(|block| cfg.branch_at(block.last())));
    let mut seen = BTreeSet::new();
    while let Some(branch) = waiting.pop() {
        if cfg.slot_of(branch.target).is_some_and(is_maker) {
            return true;
        }
        let entry = cfg.resolve(branch.target).filter(|&at| seen.insert(at));
        if let Some(function) = entry.and_then(|at| cfg.function_at(at)) {
            let branches = cfg.branches_in(function).iter();
            waiting.extend(branches.filter(|own| own.kind != BranchKind::Call));
        }
    }
    false
}

/// The runs of a library's secret words, in the pages that were found to hold secrets.
fn secret_bytes(profile: &Profile, globals: &Globals, index: usize) -> Vec<Range<u64>> {
    let unprotected = globals.unprotected.iter().map(|own| &own.0);
    let pages: BTreeSet<_> = globals.pages.iter().chain(unprotected).collect();
    let words = profile.secret_globals.keys();
    let mut runs: Vec<Range<u64>> = Vec::new();
    for word in words.filter(|word| word.member() == index) {
        let at = word.address().0;
        let page = Place::new(index, Vaddr(at - at % PAGE_SIZE));
        match runs.last_mut() {
            _ if !pages.contains(&page) => {}
            Some(run) if at <= run.end + LARGEST_GAP => run.end = at + WORD,
            _ => runs.push(at..at + WORD),
        }
    }
    runs
}

/// The pages that they leave keep their key, for what else lies there.
fn move_globals(
    target: &Target,
    profile: &Profile,
    plan: &Plan,
    index: usize,
    unmasked: &mut Vec<String>,
) -> Variables {
    let member = &target.members[index];
    let secret = secret_bytes(profile, &plan.globals, index).into_iter();
    let evidence = Evidence {
        secret: secret.map(|bytes| (false, bytes)).collect(),
        touches: Vec::new(),
    };
    let mut found = variables::plan(&member.image, &member.cfg, &evidence);
    let obstacle = |moved: &Moved| {
        let place = |at| Place::new(index, Vaddr(at));
        let words = place(moved.bytes.start / WORD * WORD)..place(moved.bytes.end);
        match profile.touched_globals.range(words).next() {
            Some(_) => Some(
                "code outside the library uses a part of it; call functions that take their \
                 state from the caller"
                    .to_owned(),
            ),
            None => moved.cannot_be_masked(&member.image, false),
        }
    };
    found.moved.retain_mut(|moved| {
        let cause = obstacle(moved);
        moved.is_masked = cause.is_none();
        (found.refused).extend(cause.map(|cause| (false, moved.bytes.clone(), cause)));
        moved.is_masked
    });
    unmasked.extend(found.refused.iter().map(|(_, bytes, cause)| {
        let (at, size) = (Vaddr(bytes.start), bytes.end - bytes.start);
        format!("the secret global at {at} ({size} bytes) is not masked: {cause}")
    }));
    found
}
