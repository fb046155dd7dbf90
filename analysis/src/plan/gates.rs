//! Finds every way into a library, traced or not: its exports, what the loader runs, and each
//! function whose address it takes, since that address may be given to the C library or a program.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Result, ensure};
use harden_cfg::{AddressLoad, Cfg, StackArguments};
use harden_elf::{Image, Relocation, Vaddr, abi};
use harden_runtime::{FEW_ARGUMENT_BYTES, MANY_ARGUMENT_BYTES, wiped_bytes};

use crate::profile::Place;
use crate::{Member, Profile, Target, shown};

/// What a gate does to the long-term domain. Any gate opens the connection domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    Keep,
    Raise,
    Lower,
}

pub struct Gate {
    pub entry: Vaddr,
    pub change: Change,
    /// It ran in the trace.
    pub seen: bool,
    /// It ran, and the domain takes its address, so calls from inside should pass the gate quickly.
    pub hot: bool,
    /// It is variadic, or reads further into its caller's stack than a gate copies by default.
    pub many_arguments: bool,
    /// It may return a value in rdx, xmm0 or xmm1, so those are not cleared.
    pub wide_result: bool,
    /// It returns a pointer to this many public bytes inside a protected object, or this is what
    /// [`wiped_bytes`] gives.
    pub lent_bytes: u16,
}

/// A library's gates, and the references that must lead to them.
pub struct Gates {
    /// The hot ones first, and the most used first among each kind, so that they share pages.
    pub gates: Vec<Gate>,
    /// Dynamic symbols, by index.
    pub symbols: Vec<(usize, Vaddr)>,
    pub dynamic_tags: Vec<(u32, Vaddr)>,
    pub relocations: Vec<Relocation>,
    pub loads: Vec<AddressLoad>,
}

pub fn has_many_arguments(image: &Image, cfg: &Cfg, entry: Vaddr) -> Result<bool> {
    let StackArguments::Bytes(bytes) = cfg.stack_arguments(image, entry) else {
        return Ok(true);
    };
    ensure!(
        bytes <= MANY_ARGUMENT_BYTES,
        "{}: the function at {entry} takes {bytes} bytes of stack arguments, and a gate passes \
         {MANY_ARGUMENT_BYTES}; leave this library out of the model",
        shown(image.path())
    );
    Ok(bytes > FEW_ARGUMENT_BYTES)
}

fn stored(relocation: &Relocation) -> Vaddr {
    Vaddr(relocation.addend as u64)
}

impl Gates {
    /// All the references, and no gates yet.
    pub(super) fn ways_into(member: &Member) -> Result<Self> {
        let (image, cfg) = (&member.image, &member.cfg);
        let has_resolvers = (image.dynamic_symbols().iter())
            .any(|symbol| symbol.defined && symbol.kind == abi::STT_GNU_IFUNC)
            || (image.relocations().iter()).any(|r| r.kind == abi::R_X86_64_IRELATIVE);
        ensure!(
            !has_resolvers,
            "{}: it picks functions with IFUNC resolvers, which run before gates can; use a build \
         without them",
            shown(image.path())
        );

        let mut symbols: Vec<_> = member.exports().map(|s| (s.index, s.value)).collect();
        // Assembly often leaves a function's symbol without a type.
        let untyped = (image.dynamic_symbols().iter())
            .filter(|s| s.defined && s.kind == abi::STT_NOTYPE && cfg.is_callable(s.value));
        symbols.extend(untyped.map(|s| (s.index, s.value)));
        let dynamic_tags: Vec<_> = [abi::DT_INIT, abi::DT_FINI]
            .into_iter()
            .filter_map(|tag| Some((tag, Vaddr(image.dynamic(tag)?))))
            .collect();
        let mut relocations = image.relocations().to_vec();
        relocations.retain(|r| r.kind == abi::R_X86_64_RELATIVE && cfg.is_callable(stored(r)));
        let mut loads = cfg.address_loads().to_vec();
        loads.retain(|load| cfg.is_callable(load.target));

        Ok(Self {
            gates: Vec::new(),
            symbols,
            dynamic_tags,
            relocations,
            loads,
        })
    }

    /// The functions that the references lead to.
    pub(super) fn entries(&self) -> BTreeSet<Vaddr> {
        (self.symbols.iter().map(|symbol| symbol.1))
            .chain(self.dynamic_tags.iter().map(|tag| tag.1))
            .chain(self.relocations.iter().map(stored))
            .chain(self.loads.iter().map(|load| load.target))
            .collect()
    }
}

pub fn plan(target: &Target, profile: &Profile, index: usize) -> Result<Gates> {
    let member = &target.members[index];
    let (image, cfg) = (&member.image, &member.cfg);
    let ways = Gates::ways_into(member)?;
    let mut entries = ways.entries();
    let Gates {
        mut symbols,
        mut dynamic_tags,
        mut relocations,
        mut loads,
        ..
    } = ways;
    let model = target.model_of(index);
    let lends = (model.lends.iter()).map(|rule| (&rule.functions, rule.length));
    let wipes = (model.leftovers.iter())
        .map(|rule| (&rule.functions, wiped_bytes(rule.offset, rule.length)));
    let lent: HashMap<Place, u16> = (lends.chain(wipes))
        .flat_map(|(names, bytes)| target.exported(names).map(move |at| (at, bytes)))
        .collect();
    let lent_bytes = |entry| lent.get(&Place::new(index, entry)).copied().unwrap_or(0);
    entries.retain(|&entry| lent_bytes(entry) > 0 || cfg.touches_memory(image, entry));
    let ungated: Vec<Place> = target.exported(&model.ungated).collect();
    entries.retain(|&entry| !ungated.contains(&Place::new(index, entry)));
    symbols.retain(|symbol| entries.contains(&symbol.1));
    dynamic_tags.retain(|tag| entries.contains(&tag.1));
    relocations.retain(|relocation| entries.contains(&stored(relocation)));
    loads.retain(|load| entries.contains(&load.target));

    let named: HashSet<&str> = (target.members.iter().map(|member| &member.image))
        .flat_map(|image| {
            let is_pointer = |r: &&Relocation| r.kind != abi::R_X86_64_JUMP_SLOT;
            let pointers = image.relocations().iter().filter(is_pointer);
            pointers.filter_map(|r| Some(image.dynamic_symbols().get(r.symbol)?.name.as_str()))
        })
        .collect();
    let address_taken: HashSet<Vaddr> = (member.exports())
        .filter_map(|symbol| named.contains(symbol.name.as_str()).then_some(symbol.value))
        .chain(relocations.iter().map(stored))
        .chain(loads.iter().map(|load| load.target))
        .collect();
    let runs = |entry| profile.blocks.get(&Place::new(index, entry)).copied();
    let mut gates = Vec::new();
    for entry in entries {
        gates.push(Gate {
            entry,
            change: if target.is_protocol(index) {
                Change::Lower
            } else {
                Change::Keep
            },
            seen: runs(entry).is_some(),
            hot: runs(entry).is_some() && address_taken.contains(&entry) && lent_bytes(entry) == 0,
            many_arguments: has_many_arguments(image, cfg, entry)?,
            wide_result: !target.model_of(index).results_fit_rax || target.is_general(index),
            lent_bytes: lent_bytes(entry),
        });
    }
    gates.sort_by_key(|gate| Reverse((gate.hot, runs(gate.entry))));
    Ok(Gates {
        gates,
        symbols,
        dynamic_tags,
        relocations,
        loads,
    })
}
