//! Finds the branches by which a sandboxed library may call the program back.

use std::collections::{BTreeSet, HashMap};

use harden_cfg::{Block, Exit, FrameBase, Function};
use harden_elf::{Vaddr, abi};
use harden_runtime::sandbox::LEAVING_FUNCTIONS;
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, Register};

use crate::{Member, Target};

/// For each slot that ld.so fills with a function, whether that may be outside the sandbox.
fn imports(target: &Target, library: &Member) -> HashMap<Vaddr, bool> {
    let mut definers = HashMap::new();
    for image in target.images() {
        let is_inside = target.sandboxed.runs_inside(image);
        for symbol in image.dynamic_symbols().iter().filter(|s| s.defined) {
            definers.entry(symbol.name.as_str()).or_insert(is_inside);
        }
    }
    let symbols = library.image.dynamic_symbols();
    let slots = library.image.relocations().iter();
    let slots =
        slots.filter(|r| matches!(r.kind, abi::R_X86_64_JUMP_SLOT | abi::R_X86_64_GLOB_DAT));
    let leaves =
        |name: &str| definers.get(name) != Some(&true) || LEAVING_FUNCTIONS.contains(&name);
    let slot = |r: &harden_elf::Relocation| Some((r.at, leaves(&symbols.get(r.symbol)?.name)));
    slots.filter_map(slot).collect()
}

/// The gate takes its target in r11, which a jump to a label may not spoil.
fn may_be_goto(library: &Member, function: &Function) -> bool {
    let mut info = InstructionInfoFactory::new();
    let uses_r11 = |instruction: Instruction| {
        let mut used = info.info(&instruction).used_registers().iter();
        used.any(|used| used.register().full_register() == Register::R11)
    };
    let is_label = |block: &Block| block.entered_indirectly && block.start != function.entry;
    let blocks = function.blocks.iter();
    blocks.clone().any(is_label)
        && blocks
            .flat_map(|b| b.instructions(&library.image))
            .any(uses_r11)
}

fn is_tail_call(library: &Member, function: &Function, at: Vaddr) -> bool {
    let rule = library.cfg.frame_rule(at + 1);
    rule.is_none_or(|rule| rule.base == FrameBase::Rsp && rule.cfa_offset == 8)
        && !may_be_goto(library, function)
}

/// A call through a thread-local descriptor keeps every register, and leads to ld.so.
fn reads_descriptor(before: Option<&Instruction>, call: &Instruction) -> bool {
    let loads_rax = |i: &Instruction| {
        i.mnemonic() == Mnemonic::Lea
            && i.op0_register() == Register::RAX
            && i.memory_base() == Register::RIP
    };
    call.memory_base() == Register::RAX && call.len() == 2 && before.is_some_and(loads_rax)
}

/// Also returns whether any is an import's.
pub fn find(target: &Target, library: &Member) -> (Vec<Vaddr>, bool) {
    let (cfg, imports) = (&library.cfg, imports(target, library));
    let leaving = cfg
        .plt_entries()
        .iter()
        .filter(|e| imports.get(&e.slot) == Some(&true));
    let mut found = BTreeSet::from_iter(leaving.map(|entry| entry.jump_at));
    let is_lazy = |r: &harden_elf::Relocation| r.kind == abi::R_X86_64_JUMP_SLOT && imports[&r.at];
    let mut slots = library.image.relocations().iter();
    let imports_from_program = slots.any(|r| imports.contains_key(&r.at) && is_lazy(r));
    let plt = BTreeSet::from_iter(cfg.plt_entries().iter().map(|entry| entry.jump_at));
    let binder = library
        .image
        .dynamic(abi::DT_PLTGOT)
        .map(|table| table.wrapping_add(16));
    for function in cfg.functions() {
        for block in function.blocks.iter().filter(|b| !plt.contains(&b.last())) {
            let instructions = Vec::from_iter(block.instructions(&library.image));
            let Some((last, before)) = instructions.split_last() else {
                continue;
            };
            let slot = last
                .is_ip_rel_memory_operand()
                .then(|| last.ip_rel_memory_address());
            let stays =
                slot.is_some_and(|at| imports.get(&Vaddr(at)) == Some(&false) || slot == binder);
            let may_leave = match block.exit {
                Exit::Call { .. } => {
                    last.is_call_near_indirect() && !reads_descriptor(before.last(), last)
                }
                Exit::Indirect | Exit::Slot(_) => is_tail_call(library, function, block.last()),
                _ => false,
            };
            found.extend((may_leave && !stays).then(|| block.last()));
        }
    }
    (found.into_iter().collect(), imports_from_program)
}
