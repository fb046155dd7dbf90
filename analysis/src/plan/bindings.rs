//! Finds calls that stay inside the domain. They go through a PLT, and would meet a gate's stub.

use std::collections::{HashMap, HashSet};

use harden_cfg::Branch;
use harden_elf::{Vaddr, abi};

use crate::Target;
use crate::profile::Place;

/// A branch that can go straight to a function.
#[derive(Clone, Copy)]
pub struct Binding {
    pub branch: Branch,
    pub function: Vaddr,
}

/// ld.so would bind these names to a file that comes before a library, and it still must.
fn interposed(target: &Target, index: usize) -> HashSet<&str> {
    target
        .search_order()
        .take_while(|image| target.member_index(image) != Some(index))
        .flat_map(|image| image.dynamic_symbols())
        .filter(|symbol| symbol.defined)
        .map(|symbol| symbol.name.as_str())
        .collect()
}

pub fn plan(target: &Target, index: usize) -> Vec<Binding> {
    let member = &target.members[index];
    let interposed = interposed(target, index);
    let bind = |branch: &Branch| {
        let symbol = member.symbol_behind(branch)?;
        let is_own = symbol.defined && symbol.kind == abi::STT_FUNC;
        (is_own && !interposed.contains(symbol.name.as_str())).then_some(Binding {
            branch: *branch,
            function: symbol.value,
        })
    };
    member.cfg.branches().iter().filter_map(bind).collect()
}

/// The distance to another library is known only once both are loaded, so the runtime binds these.
pub fn shortcuts(target: &Target, index: usize) -> Vec<(Vaddr, Place)> {
    // The stubs of a protocol library close the long-term domain, so no call may skip them.
    let others = target
        .members
        .iter()
        .enumerate()
        .filter(|m| m.0 != index && !target.is_protocol(m.0));
    let exports: HashMap<&str, Place> = others
        .flat_map(|(other, member)| {
            let interposed = interposed(target, other);
            (member.exports())
                .filter(move |symbol| !interposed.contains(symbol.name.as_str()))
                .map(move |s| (s.name.as_str(), Place::new(other, s.value)))
        })
        .collect();
    let image = &target.members[index].image;
    (image.relocations().iter())
        .filter(|relocation| relocation.kind == abi::R_X86_64_JUMP_SLOT)
        .filter_map(|relocation| {
            let symbol = image.dynamic_symbols().get(relocation.symbol)?;
            Some((relocation.at, *exports.get(symbol.name.as_str())?))
        })
        .collect()
}
