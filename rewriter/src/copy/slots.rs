//! Shortens the way of a call through the PLT, which in a copy would take three jumps.
//!
//! A copy calls through the entry's slot itself. For a function of its own file it calls a *guard*
//! in front of that function's copy, which leaves the binding to the loader as before:
//!
//! ```text
//! other:  jmp  [slot]               ; not bound yet, or bound to another file's
//! guard:  lea  r11, [original]
//!         cmp  r11, [slot]
//!         jne  other
//! copy:   ...
//! ```
//!
//! The lazy binder spoils r11 and the flags too, so no caller counts on them.

use std::collections::HashMap;

use harden_cfg::{Cfg, Function, Target};
use harden_elf::{Image, Vaddr};
use iced_x86::{Code, ConditionCode, Instruction, MemoryOperand, Register};

use super::assembly::{Aim, Assembly};
use crate::domain::stubs::ENDBR64;

pub struct Slots {
    /// The slot of each PLT entry that does nothing but jump through it.
    plain: HashMap<Vaddr, Vaddr>,
    /// By function. Its guard is entered as the copy of the slot.
    guarded: HashMap<Vaddr, Vaddr>,
}

fn at(address: Vaddr) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RIP, address.0 as i64)
}

impl Slots {
    /// `copied` is sorted.
    pub fn find(image: &Image, cfg: &Cfg, copied: &[&Function]) -> Self {
        // mold's entries also tell the lazy binder which they are.
        let entries = cfg.plt_entries().iter().filter(|plt| {
            let before = image.read(plt.entry, (plt.jump_at - plt.entry) as usize);
            before.is_some_and(|bytes| bytes.is_empty() || bytes == ENDBR64)
        });
        let guarded = entries.clone().filter_map(|plt| {
            let own = cfg.resolve(Target::Slot(plt.slot))?;
            let found = copied.binary_search_by_key(&own, |function| function.entry);
            copied[found.ok()?].callable.then_some((own, plt.slot))
        });
        Self {
            guarded: guarded.collect(),
            plain: entries.map(|plt| (plt.entry, plt.slot)).collect(),
        }
    }

    /// The guard that a branch to `target` may go to instead.
    pub fn guard_for(&self, cfg: &Cfg, target: Vaddr) -> Option<Aim> {
        let slot = self.plain.get(&target)?;
        let own = cfg.resolve(Target::Slot(*slot))?;
        (self.guarded.get(&own) == Some(slot)).then_some(Aim::Copy(*slot))
    }

    /// A call or a jump to a PLT entry, as one through its slot.
    pub fn bypass(&self, branch: &Instruction) -> Option<Instruction> {
        let slot = *self.plain.get(&Vaddr(branch.near_branch64()))?;
        match branch.is_call_near() {
            true => Some(instruction!(Code::Call_rm64, at(slot))),
            false => {
                (branch.is_jmp_short_or_near()).then_some(instruction!(Code::Jmp_rm64, at(slot)))
            }
        }
    }

    /// Adds the function's guard, if it has one.
    pub fn put_guard(&self, code: &mut Assembly, function: Vaddr) -> Option<()> {
        let Some(&slot) = self.guarded.get(&function) else {
            return Some(());
        };
        let other = code.label();
        code.set_frame(function, 0);
        code.bind(other);
        code.put(&instruction!(Code::Jmp_rm64, at(slot)))?;
        code.enter(slot);
        code.put(&instruction!(Code::Lea_r64_m, Register::R11, at(function)))?;
        code.put(&instruction!(Code::Cmp_r64_rm64, Register::R11, at(slot)))?;
        code.jump_if(ConditionCode::ne, Aim::Label(other));
        Some(())
    }
}
