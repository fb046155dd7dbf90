//! `harden verify --run`: lists the writes that a ciphertext side channel would learn from.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use harden_analysis::trace::workload::{Hardened, Leak, Memory, Share};
use harden_analysis::{Target, digest, shown};
use harden_elf::{Image, printable};
use serde::Serialize;

use crate::bundle;
use crate::loading::Loading;
use crate::progress::Progress;
use crate::report::Names;
use crate::workload;

#[derive(Serialize)]
pub struct Leaks {
    secrets: Vec<String>,
    secret_writes: u64,
    history_dropped: u64,
    writes: Vec<Writes>,
}

#[derive(Serialize)]
struct Writes {
    file: String,
    vaddr: u64,
    original: Option<u64>,
    near: Option<String>,
    memory: Memory,
    share: Share,
    repeats: u64,
}

fn has_protection_keys() -> bool {
    // SAFETY: neither call takes a pointer, and no page carries the key.
    unsafe {
        let key = libc::syscall(libc::SYS_pkey_alloc, 0, 0);
        key >= 0 && libc::syscall(libc::SYS_pkey_free, key) == 0
    }
}

/// Hooks and names come from the stock files, whose functions keep their addresses in an output.
fn load_output(program: Image, loading: &Loading) -> Result<(Target, Hardened)> {
    let (input, bundled, runtime) = bundle::contents(&program)?;
    // The tracer tells protected memory by its key.
    ensure!(
        has_protection_keys(),
        "{}: checking an output for leaks needs protection keys, and pkey_alloc fails here; check \
         it on another machine, or leave out --run",
        shown(program.path())
    );
    let stock = Image::open(&input.path)
        .ok()
        .filter(|image| digest(image.bytes()) == input.sha256);
    let stock = stock.with_context(|| {
        format!(
            "{}: its source {} is gone or has changed, and the check needs it; harden the \
             original again",
            shown(program.path()),
            shown(&input.path)
        )
    })?;
    let mut target = loading.load(stock.clone())?;
    let is_missing = |target: &Target, sha256: &str| {
        let members = target.members.iter().map(|member| &member.image);
        (target.images().chain(members)).all(|image| digest(image.bytes()) != sha256)
    };
    let missing = bundled.iter().map(|file| &file.0);
    let missing = missing.filter(|source| is_missing(&target, &source.sha256));
    let modules = Vec::from_iter(missing.map(|source| source.path.clone()));
    if !modules.is_empty() {
        target = loading.load_also(stock, modules)?;
    }
    let mut libraries = Vec::new();
    for (source, path) in bundled {
        ensure!(
            !is_missing(&target, &source.sha256),
            "{}: its source {} has changed, and the check needs it; harden the original again",
            shown(&path),
            shown(&source.path)
        );
        libraries.push((source.sha256, Image::open(&path)?));
    }
    let hardened = Hardened {
        program,
        libraries,
        runtime: runtime.as_deref().map(Image::open).transpose()?,
    };
    Ok((target, hardened))
}

/// The stock file names more functions, since an output's exports are those of its gates.
fn symbols_for(path: &Path, target: &Target, hardened: Option<&Hardened>) -> Option<Image> {
    let is_it = |image: &Image| image.path().canonicalize().is_ok_and(|own| own == path);
    let stock = hardened.and_then(|output| match is_it(&output.program) {
        true => Some(&target.input),
        false => {
            let (sha256, _) = output.libraries.iter().find(|file| is_it(&file.1))?;
            let members = target.members.iter().map(|member| &member.image);
            (members.chain(target.images())).find(|image| digest(image.bytes()) == *sha256)
        }
    });
    stock.cloned().or_else(|| Image::open(path).ok())
}

fn describe(found: &[Leak], target: &Target, hardened: Option<&Hardened>) -> Vec<Writes> {
    let mut images: BTreeMap<&PathBuf, Option<Image>> = BTreeMap::new();
    for path in found.iter().flat_map(|leak| &leak.file) {
        (images.entry(path)).or_insert_with(|| symbols_for(path, target, hardened));
    }
    let names = images.iter();
    let names = BTreeMap::from_iter(names.filter_map(|(&p, i)| Some((p, Names::of(i.as_ref()?)))));
    let describe = |leak: &Leak| {
        let file = leak.file.as_ref().and_then(|path| path.file_name());
        let names = leak.file.as_ref().and_then(|path| names.get(path));
        Writes {
            file: file.unwrap_or_default().to_string_lossy().into_owned(),
            vaddr: leak.at.0,
            original: leak.original.map(|at| at.0),
            near: names.and_then(|names| names.near(leak.original.unwrap_or(leak.at))),
            memory: leak.memory,
            share: leak.share,
            repeats: leak.repeats,
        }
    };
    found.iter().map(describe).collect()
}

pub fn check(
    image: Image,
    workloads: &workload::Args,
    loading: &Loading,
    progress: &Progress,
) -> Result<Leaks> {
    let request = workloads.request()?;
    let (target, hardened) = match image.version_note(harden_runtime::NOTE_PREFIX) {
        Some(_) => load_output(image, loading).map(|(target, output)| (target, Some(output)))?,
        None => (loading.load(image)?, None),
    };
    let leaks = workload::with_tracer(progress, |scratch, notify| {
        request.check_leaks(&target, hardened.as_ref(), scratch, notify)
    })?;
    progress.finish();
    Ok(Leaks {
        writes: describe(&leaks.found, &target, hardened.as_ref()),
        secrets: leaks.secrets,
        secret_writes: leaks.secret_writes,
        history_dropped: leaks.dropped,
    })
}

impl Writes {
    fn kind(&self) -> String {
        let memory = match self.memory {
            Memory::Stack => "stack",
            Memory::Heap => "heap",
            Memory::Global => "global",
            Memory::ThreadLocal => "thread-local",
            Memory::Other => "other",
        };
        match self.share {
            Share::Ordinary => memory.to_owned(),
            Share::Keyed => format!("{memory}, keyed"),
            Share::Mask => format!("{memory}, mask"),
        }
    }

    fn place(&self) -> String {
        let copy = self.original.map(|at| format!("the copy of {at:#x}"));
        let notes = Vec::from_iter(copy.into_iter().chain(self.near.clone())).join(", ");
        printable(format!("{}+{:#x}  {notes}", self.file, self.vaddr).trim_end())
    }
}

impl Leaks {
    pub fn is_clean(&self) -> bool {
        self.writes.is_empty()
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "Secrets: {}", printable(&self.secrets.join(", ")))?;
        if !self.is_clean() {
            writeln!(out, "{:>9}  {:<14} Instruction", "Repeats", "Memory")?;
        }
        for writes in &self.writes {
            let (repeats, kind) = (writes.repeats, writes.kind());
            writeln!(out, "{repeats:>9}  {kind:<14} {}", writes.place())?;
        }
        if self.history_dropped > 0 {
            writeln!(
                out,
                "{} earlier values were forgotten for lack of room, so distant repeats may be \
                 missing; a shorter workload forgets less",
                self.history_dropped
            )?;
        }
        let total = self.secret_writes;
        match self.writes.iter().map(|writes| writes.repeats).sum::<u64>() {
            0 => writeln!(out, "No leaks in {total} secret-dependent writes"),
            sum => writeln!(out, "Leaks: {sum} of {total} secret-dependent writes"),
        }
    }
}
