//! A program, the libraries that it loads, and which of them form the domain.

mod load;
mod sandboxed;
mod wrappers;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use harden_cfg::{Branch, Cfg};
use harden_elf::{Image, Library, Symbol, Sysroot, Vaddr, abi, printable};
use sha2::{Digest, Sha256};

pub use load::Selection;
pub use sandboxed::Sandboxed;

use crate::Model;
use crate::plan::Warning;
use crate::profile::{Place, Profile};

pub const C_LIBRARY: &str = "libc.so.6";
pub const DYNAMIC_LINKER: &str = "ld-linux-x86-64.so.2";
const SOURCE_DIGITS: usize = 8;

/// A path as it may appear in a message.
pub fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

/// The SHA-256 of some bytes, in hexadecimal.
pub fn digest(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// A library of the domain, or of the sandbox.
#[derive(Clone)]
pub struct Member {
    pub soname: String,
    pub image: Image,
    pub sha256: String,
    pub cfg: Cfg,
    /// The index of the symbol that ld.so writes to each GOT slot.
    slots: HashMap<Vaddr, usize>,
}

pub struct Target {
    pub input: Image,
    /// In load order.
    pub libraries: Vec<Library>,
    /// What the program opens with `dlopen`.
    pub modules: Vec<Image>,
    /// What those need and the program does not, in load order.
    pub module_libraries: Vec<Library>,
    /// No two describe the same library. There may be none.
    pub models: Vec<Model>,
    /// Each model's `libraries` in turn. A [`Place`] counts in this list.
    pub members: Vec<Member>,
    /// One for each model that fits and is not among `models`.
    pub left_out: Vec<Warning>,
    pub warnings: Vec<Warning>,
    pub sandboxed: Sandboxed,
    sysroot: Option<Sysroot>,
    excluded: Vec<glob::Pattern>,
    input_cfg: OnceLock<Option<Cfg>>,
}

impl Member {
    fn new(soname: &str, image: Image) -> Result<Self> {
        refuse_hardened(&image)?;
        ensure!(
            image.soname() == Some(soname),
            "{}: its SONAME is not {}, so its users could not be given the protected copy; \
             link it with -soname",
            shown(image.path()),
            printable(soname)
        );
        let is_slot = |kind| matches!(kind, abi::R_X86_64_JUMP_SLOT | abi::R_X86_64_GLOB_DAT);
        let slots = image.relocations().iter().filter(|r| is_slot(r.kind));
        Ok(Self {
            soname: soname.to_owned(),
            sha256: digest(image.bytes()),
            cfg: Cfg::recover(&image)?,
            slots: slots.map(|r| (r.at, r.symbol)).collect(),
            image,
        })
    }

    pub fn exports(&self) -> impl Iterator<Item = &Symbol> {
        let symbols = self.image.dynamic_symbols().iter();
        symbols.filter(|symbol| symbol.defined && symbol.kind == abi::STT_FUNC)
    }

    /// The symbol that a branch reaches through the PLT or the GOT.
    pub fn symbol_behind(&self, branch: &Branch) -> Option<&Symbol> {
        let slot = match branch.target {
            harden_cfg::Target::Direct(entry) => self.cfg.plt_entry_at(entry)?.slot,
            harden_cfg::Target::Slot(slot) => slot,
            harden_cfg::Target::Unknown => return None,
        };
        self.image.dynamic_symbols().get(*self.slots.get(&slot)?)
    }
}

fn refuse_hardened(image: &Image) -> Result<()> {
    ensure!(
        image.version_note(harden_runtime::NOTE_PREFIX).is_none(),
        "{}: already hardened; start from the original file",
        shown(image.path())
    );
    Ok(())
}

impl Target {
    /// The members that one of `models` describes.
    pub fn members_of(&self, model: usize) -> Range<usize> {
        let sizes = self.models[..model].iter().map(|m| m.libraries.len());
        let start = sizes.sum();
        start..start + self.models[model].libraries.len()
    }

    pub fn model_of(&self, member: usize) -> &Model {
        let soname = &self.members[member].soname;
        let model = self.models.iter().find(|m| m.libraries.contains(soname));
        model.expect("every member comes from a model")
    }

    /// The target as it would be with only one of `models`, which is how a driver sees it.
    pub fn alone(&self, model: usize) -> Self {
        Self {
            input: self.input.clone(),
            libraries: self.libraries.clone(),
            modules: self.modules.clone(),
            module_libraries: self.module_libraries.clone(),
            models: vec![self.models[model].clone()],
            members: self.members[self.members_of(model)].to_vec(),
            left_out: Vec::new(),
            warnings: Vec::new(),
            sandboxed: Sandboxed::default(),
            sysroot: self.sysroot.clone(),
            excluded: self.excluded.clone(),
            input_cfg: OnceLock::new(),
        }
    }

    /// What messages and reports call the protected memory.
    pub fn domain(&self) -> &str {
        self.models.first().map_or("program", |model| &model.name)
    }

    /// Every file that is loaded: [`Self::search_order`], the modules, and what those bring along.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        let brought = self.module_libraries.iter().map(|library| &library.image);
        self.search_order().chain(&self.modules).chain(brought)
    }

    /// The input and its libraries, in the order in which ld.so looks for symbols.
    pub fn search_order(&self) -> impl Iterator<Item = &Image> {
        let libraries = self.libraries.iter().map(|library| &library.image);
        [&self.input].into_iter().chain(libraries)
    }

    /// A file whose `malloc` takes the place of the C library's.
    pub fn other_allocator(&self) -> Option<&Image> {
        self.search_order().find(|image| {
            let mut symbols = image.dynamic_symbols().iter();
            image.soname() != Some(C_LIBRARY)
                && symbols.any(|s| s.defined && s.kind == abi::STT_FUNC && s.name == "malloc")
        })
    }

    pub fn member_index(&self, image: &Image) -> Option<usize> {
        let soname = image.soname()?;
        self.members.iter().position(|m| m.soname == soname)
    }

    /// Names the stock files, so that a log is not applied to others.
    pub fn sources(&self) -> String {
        let members = self.members.iter().map(|member| member.sha256.clone());
        let hashes = members.chain([digest(self.input.bytes())]);
        let starts: Vec<String> = hashes
            .map(|hash| hash[..SOURCE_DIGITS].to_owned())
            .collect();
        starts.join(" ")
    }

    /// A member's code, or after the last of them the input's, which is recovered on first use.
    pub fn code(&self, index: usize) -> Option<(&Image, &Cfg)> {
        if let Some(member) = self.members.get(index) {
            return Some((&member.image, &member.cfg));
        }
        let is_separate = self.member_index(&self.input).is_none();
        let recover = || is_separate.then(|| Cfg::recover(&self.input).ok())?;
        Some((&self.input, self.input_cfg.get_or_init(recover).as_ref()?))
    }

    /// Whether a member is to be kept away from long-term secrets.
    pub fn is_protocol(&self, member: usize) -> bool {
        (self.model_of(member).protocol).contains(&self.members[member].soname)
    }

    /// Whether programs use a member for other things than secrets.
    pub fn is_general(&self, member: usize) -> bool {
        (self.model_of(member).general).contains(&self.members[member].soname)
    }

    /// The entries of those functions among `names` that the domain exports.
    pub fn exported<'a>(&'a self, names: &'a [String]) -> impl Iterator<Item = Place> + 'a {
        self.members.iter().enumerate().flat_map(|(index, member)| {
            let named = member.exports().filter(|s| names.contains(&s.name));
            named.map(move |symbol| Place::new(index, symbol.value))
        })
    }

    /// The entries of the functions that ran in a trace.
    pub fn functions_seen(&self, profile: &Profile) -> HashSet<Place> {
        let blocks = profile.blocks.keys();
        blocks.filter_map(|&at| self.function_of(at)).collect()
    }

    /// The entry of the function that holds an instruction.
    pub fn function_of(&self, place: Place) -> Option<Place> {
        let cfg = &self.members.get(place.member())?.cfg;
        let function = cfg.function_containing(place.address())?;
        Some(Place::new(place.member(), function.entry))
    }
}
