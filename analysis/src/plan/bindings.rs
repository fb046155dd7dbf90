//! Finds a library's calls to its own exports. They go through its PLT, and would meet a gate.

use std::collections::HashSet;

use harden_cfg::Branch;
use harden_elf::{Vaddr, abi};

use crate::Target;

/// A branch that can go straight to a function.
pub struct Binding {
    pub branch: Branch,
    pub function: Vaddr,
}

pub fn plan(target: &Target, index: usize) -> Vec<Binding> {
    let member = &target.members[index];
    // ld.so would bind these names to an earlier file's definition, and it still must.
    let interposed: HashSet<&str> = target
        .search_order()
        .take_while(|image| target.member_index(image) != Some(index))
        .flat_map(|image| image.dynamic_symbols())
        .filter(|symbol| symbol.defined)
        .map(|symbol| symbol.name.as_str())
        .collect();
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
