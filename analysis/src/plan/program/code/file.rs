//! A file of own code, and where its branches lead.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use harden_cfg::{Branch, Cfg, Target as Aim};
use harden_elf::{Image, Symbol, Vaddr, abi};
use iced_x86::{Decoder, DecoderOptions};

use super::libc::{self, Known, Work, Yields};
use super::registers::is_scalar;
use crate::linked::{self, Functions};
use crate::plan::long_term::following_the_abi;
use crate::plan::warnings::file_name;
use crate::profile::Place;
use crate::{C_LIBRARY, Target, digest};

const MATHEMATICS: &str = "libm.so.6";

pub struct OwnFile {
    /// Its SONAME, or else the name of the file.
    pub name: String,
    pub image: Image,
    pub cfg: Cfg,
    pub sha256: String,
    /// The program opens it with `dlopen`.
    pub is_opened: bool,
    pub follows_the_abi: HashSet<Vaddr>,
    /// The functions of a static C library that the runtime or the planner knows.
    linked: HashMap<Vaddr, Callee>,
    /// Others of those, which are own code and still do such work.
    pub(super) works: HashMap<Vaddr, Work>,
    slots: HashMap<Vaddr, Callee>,
}

#[derive(Clone, Debug)]
pub enum Callee {
    Own(Place),
    /// A function of a model's library, which has gates of its own.
    Library(String),
    /// Code that is not analysed, and whether it is the C library's.
    Foreign(String, Known, bool),
    Unknown,
}

impl Callee {
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Library(name) | Self::Foreign(name, ..) => Some(name),
            _ => None,
        }
    }

    pub fn work(&self) -> Option<Work> {
        match self {
            Self::Foreign(_, known, _) => Some(known.work),
            _ => None,
        }
    }

    fn of_libc(name: &str) -> Self {
        Self::Foreign(name.to_owned(), libc::describe(name), true)
    }

    fn of_library(image: &Image, symbol: &Symbol) -> Self {
        let code = image
            .read(symbol.value, symbol.size as usize)
            .unwrap_or_default();
        let mut instructions = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
        let known = Known {
            is_floating: image.soname() == Some(MATHEMATICS)
                || code.is_empty()
                || instructions.any(|one| is_scalar(&one)),
            ..libc::describe(&symbol.name)
        };
        Self::Foreign(symbol.name.clone(), known, false)
    }
}

impl OwnFile {
    pub fn new(image: Image, is_opened: bool) -> Result<Self> {
        let cfg = Cfg::recover(&image)?;
        let functions = linked::is_static(&image).then(|| Functions::find(&image, &cfg));
        let named = functions.iter().flat_map(Functions::named);
        let known = named.filter(|(name, _)| {
            matches!(libc::describe(name).work, Work::Slight | Work::Bound) || *name == "mmap"
        });
        let works = functions.iter().flat_map(|found| {
            let transfers = found.transfers.iter().map(|&at| (at, Work::System));
            transfers.chain(found.executions.iter().map(|&at| (at, Work::Exec)))
        });
        Ok(Self {
            works: works.collect(),
            sha256: digest(image.bytes()),
            follows_the_abi: following_the_abi(&cfg),
            linked: known
                .map(|(name, at)| (at, Callee::of_libc(name)))
                .collect(),
            slots: HashMap::new(),
            name: image
                .soname()
                .map_or_else(|| file_name(&image), str::to_owned),
            image,
            cfg,
            is_opened,
        })
    }

    pub(super) fn is_linked(&self, entry: Vaddr) -> bool {
        self.linked.contains_key(&entry)
    }

    pub(super) fn callee(&self, index: usize, branch: &Branch) -> Callee {
        match (self.cfg.slot_of(branch.target), branch.target) {
            (Some(slot), _) => self.slots.get(&slot).cloned().unwrap_or(Callee::Unknown),
            (None, Aim::Direct(to)) if self.cfg.function_at(to).is_some() => {
                let linked = self.linked.get(&to).cloned();
                linked.unwrap_or(Callee::Own(Place::new(index, to)))
            }
            _ => Callee::Unknown,
        }
    }
}

/// Works out what ld.so will put in each file's slots.
pub fn bind(target: &Target, files: &mut [OwnFile]) {
    let first = target.members.len();
    let own = |image: &Image| files.iter().position(|f| f.image.path() == image.path());
    let symbols = files.iter().flat_map(|file| file.image.dynamic_symbols());
    let named: HashSet<&String> = symbols.map(|symbol| &symbol.name).collect();
    let mut exports: HashMap<String, Callee> = HashMap::new();
    for image in target.images().chain(files.iter().map(|file| &file.image)) {
        let (is_member, index) = (target.member_index(image).is_some(), own(image));
        for symbol in image
            .dynamic_symbols()
            .iter()
            .filter(|s| s.defined && named.contains(&s.name))
        {
            let name = &symbol.name;
            let function = index.filter(|&index| {
                symbol.kind == abi::STT_FUNC && files[index].cfg.is_callable(symbol.value)
            });
            exports
                .entry(name.clone())
                .or_insert_with(|| match function {
                    Some(index) => Callee::Own(Place::new(first + index, symbol.value)),
                    None if is_member => Callee::Library(name.clone()),
                    None if image.soname() == Some(C_LIBRARY) => Callee::of_libc(name),
                    None => Callee::of_library(image, symbol),
                });
        }
    }
    // In a static program these are the string functions, and a few of libm's.
    let picked = Known {
        work: Work::Pure,
        yields: Yields::First,
        pointers: 0b11,
        is_floating: false,
    };
    for file in files {
        let symbols = file.image.dynamic_symbols();
        let slots = file.image.relocations().iter().filter_map(|relocation| {
            let callee = match relocation.kind {
                abi::R_X86_64_IRELATIVE => Callee::Foreign(String::new(), picked, false),
                abi::R_X86_64_JUMP_SLOT | abi::R_X86_64_GLOB_DAT => {
                    exports.get(&symbols.get(relocation.symbol)?.name)?.clone()
                }
                _ => return None,
            };
            Some((relocation.at, callee))
        });
        file.slots = slots.collect();
    }
}
