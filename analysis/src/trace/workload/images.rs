//! The files that the tracer is told of. It numbers them from 1, and the input is first.

use std::path::PathBuf;

use anyhow::{Context, Result};
use harden_elf::{Image, Symbol, abi};

use super::hardened::{Copies, Hardened};
use crate::profile::Place;
use crate::profile::workload::TracedFile;
use crate::trace::config::{ROLE_DOMAIN, ROLE_PROGRAM, ROLE_SYSTEM, Writer};
use crate::{Target, digest, linked, shown};

/// How the names of glibc's files start, and those of the tracer's own.
const SYSTEM_NAMES: &[&str] = &[
    "ld-linux",
    "ld-2.",
    "libc.so",
    "libc-2.",
    "libm.so",
    "libm-2.",
    "libmvec.so",
    "libpthread",
    "libdl.so",
    "libdl-2.",
    "librt.so",
    "librt-2.",
    "libresolv",
    "libutil.so",
    "libutil-2.",
    "libanl",
    "libnss_files",
    "libnss_dns",
    "libnss_compat",
    "libdynamorio.so",
    "harden-tracer.so",
];

pub struct Known<'a> {
    pub image: &'a Image,
    pub path: PathBuf,
    pub role: u64,
    pub is_module: bool,
    /// The file at `path`: `image`, or an output made of it.
    pub running: &'a Image,
    pub copies: Copies,
}

pub struct Images<'a>(pub Vec<Known<'a>>);

pub fn is_system_file(name: &str) -> bool {
    SYSTEM_NAMES.iter().any(|start| name.starts_with(start))
}

fn role(target: &Target, image: &Image) -> u64 {
    let name = TracedFile::name_of(image);
    if target.member_index(image).is_some() {
        ROLE_DOMAIN
    } else if is_system_file(&name) {
        ROLE_SYSTEM
    } else {
        ROLE_PROGRAM
    }
}

fn write_linkage(out: &mut Writer, number: u64, image: &Image) {
    let is_plt = |name: &str| name == ".plt" || name == ".iplt" || name.starts_with(".plt.");
    for section in image.sections().iter().filter(|s| is_plt(&s.name)) {
        let start = section.vaddr.0;
        out.entry(
            "stubs",
            &[number, start, start.saturating_add(section.size)],
            None,
        );
    }
    if !image.sections().is_empty() {
        out.entry("stubs", &[number, 0, 0], None);
    }
    if linked::is_static(image) {
        out.entry("static", &[number], None);
    }
    let relocations = image.relocations().iter();
    for slot in relocations.filter(|r| r.kind == abi::R_X86_64_IRELATIVE) {
        out.entry(
            "picked",
            &[number, slot.at.0, slot.at.0.saturating_add(8)],
            None,
        );
    }
}

impl<'a> Images<'a> {
    pub fn of(target: &'a Target) -> Result<Self> {
        let at_start = target.search_order().count();
        let members = target.members.iter().map(|member| &member.image);
        let mut all: Vec<Known> = Vec::new();
        for (index, image) in target.images().chain(members).enumerate() {
            let path = (image.path().canonicalize()).with_context(|| shown(image.path()))?;
            if all.iter().all(|known| known.path != path) {
                all.push(Known {
                    image,
                    path,
                    role: if index == 0 {
                        ROLE_PROGRAM
                    } else {
                        role(target, image)
                    },
                    is_module: index >= at_start,
                    running: image,
                    copies: Copies::default(),
                });
            }
        }
        Ok(Self(all))
    }

    /// Puts an output's files in place of their sources. Returns the runtime's number, or 0.
    pub fn replace(&mut self, output: &'a Hardened) -> Result<u64> {
        let real =
            |image: &Image| (image.path().canonicalize()).with_context(|| shown(image.path()));
        for (index, known) in self.0.iter_mut().enumerate() {
            let sha256 = digest(known.image.bytes());
            let bundled = output.libraries.iter().find(|file| file.0 == sha256);
            let program = (index == 0).then_some(&output.program);
            if let Some(image) = program.or(bundled.map(|file| &file.1)) {
                (known.path, known.copies) = (real(image)?, Copies::of(image)?);
                known.running = image;
            }
        }
        let Some(image) = &output.runtime else {
            return Ok(0);
        };
        let runtime = Known {
            image,
            path: real(image)?,
            role: ROLE_SYSTEM,
            is_module: false,
            running: image,
            copies: Copies::default(),
        };
        // It is loaded first.
        self.0.insert(1, runtime);
        Ok(2)
    }

    /// Every definition of a name in one of the files, once for each place.
    pub fn symbols(&self, name: &str) -> Vec<(Place, &'a Symbol)> {
        let mut found = Vec::new();
        for (index, known) in self.0.iter().enumerate() {
            let symbols =
                (known.image.dynamic_symbols().iter()).chain(known.image.static_symbols());
            let named = symbols.filter(|symbol| symbol.defined && symbol.name == name);
            found.extend(named.map(|symbol| (Place::new(index, symbol.value), symbol)));
        }
        found.sort_by_key(|(place, _)| *place);
        found.dedup_by_key(|(place, _)| *place);
        found
    }

    pub fn write(&self, out: &mut Writer) {
        let mut thread_local_id = 0;
        for (known, number) in self.0.iter().zip(1..) {
            out.entry("image", &[known.role], Some(&known.path));
            write_linkage(out, number, known.image);
            let copies = &known.copies.code;
            if !copies.is_empty() {
                let [origins, count] = known.copies.origin_table;
                out.entry(
                    "copies",
                    &[number, copies.start, copies.end, origins, count],
                    None,
                );
            }
            for variables in &known.copies.variables {
                let [start, size, slot] = variables.map(u64::from);
                out.entry("shares", &[number, start, start + size, slot], None);
            }
            let block = known.running.segment(abi::PT_TLS);
            if let Some(block) = block.filter(|block| block.mem_size > 0 && !known.is_module) {
                thread_local_id += 1;
                out.entry(
                    "thread-local",
                    &[number, thread_local_id, block.mem_size],
                    None,
                );
            }
        }
        for start in SYSTEM_NAMES {
            out.entry("system-name", &[], Some(start.as_ref()));
        }
    }
}
