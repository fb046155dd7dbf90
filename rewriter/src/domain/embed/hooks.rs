//! Leads the entries of the C library's functions into the runtime.
//!
//! ```text
//! entry:     jmp  test
//! test:      cmp  byte [harden_program], 0    ; until the runtime has started, no hook is taken
//!            jne  hook                        ;   but those that start it, which have `je`
//! original:  the entry's instructions
//!            jmp  back
//! ```
//!
//! Nothing is pushed, so the runtime sees the caller's return address.

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyhow::{Context, Result};
use harden_analysis::linked::Functions;
use harden_analysis::shown;
use harden_cfg::Cfg;
use harden_elf::{Image, Vaddr};
use harden_runtime::embedded::{EARLY_HOOKS, HOOKS, PROGRAM};
use iced_x86::{Code, Instruction, MemoryOperand, Register};

use super::Placed;
use crate::domain::stubs::ENDBR64;
use crate::gadgets::{Changes, RULES};
use crate::mover::{Mover, Stub, instructions_over};

pub struct Hook {
    pub name: &'static str,
    pub test: Vaddr,
    /// Calling this runs the function without its hook.
    pub original: Vaddr,
}

pub fn add(image: &Image, functions: &Functions, runtime: &Placed) -> Result<(Image, Vec<Hook>)> {
    let started = MemoryOperand::with_base_displ(Register::RIP, runtime.export(PROGRAM)?.0 as i64);
    let mut wanted = BTreeMap::new();
    let early = EARLY_HOOKS.iter().map(|hook| (hook, Code::Je_rel32_64));
    for (&(name, export), condition) in
        early.chain(HOOKS.iter().map(|hook| (hook, Code::Jne_rel32_64)))
    {
        let Some(entry) = functions.entry_of(name) else {
            continue;
        };
        let has_landing_pad = image.read(entry, ENDBR64.len()) == Some(&ENDBR64);
        let at = entry
            + if has_landing_pad {
                ENDBR64.len() as u64
            } else {
                0
            };
        let jump = Instruction::with_branch(condition, runtime.export(export)?.0)?;
        wanted.insert(at, (name, jump));
    }

    // The mover may try several places for a stub, and keeps the last.
    let hooks = RefCell::new(BTreeMap::new());
    let before = |stub: &mut Stub, at| {
        if let Some(&(name, jump)) = wanted.get(&at) {
            let test = stub.end();
            stub.emit(Instruction::with2(Code::Cmp_rm8_imm8, started, 0).ok()?)?;
            stub.emit(jump)?;
            let original = stub.end();
            hooks.borrow_mut().insert(
                at,
                Hook {
                    name,
                    test,
                    original,
                },
            );
        }
        Some(())
    };
    let cfg = Cfg::recover(image)?;
    let base = Changes::next_stub_base(image)?;
    let mut mover = Mover::new(image, &cfg, RULES, base, Vec::new());
    mover.insert(&before, &|_, _| Some(()));
    for (&at, (name, _)) in &wanted {
        if !mover.is_patched(at..at + 1) {
            let first = instructions_over(image, &cfg, at..at + 1).pop();
            (first.and_then(|first| mover.relocate(&first))).with_context(|| {
                let file = shown(image.path());
                format!(
                    "{file}: there is no room for a hook on {name} at {at}; link it dynamically"
                )
            })?;
        }
    }
    let bytes = Changes::of_mover(mover, base).write(image)?;
    Ok((
        Image::parse(image.path(), bytes)?,
        hooks.take().into_values().collect(),
    ))
}
