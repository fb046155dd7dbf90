//! Procedure linkage tables: `.plt`, `.plt.sec` and `.plt.got`, with or without section headers.

use std::ops::Range;

use harden_elf::{Image, Vaddr};
use iced_x86::{Instruction, Mnemonic, Register};

use crate::code::{Text, exit_of};
use crate::{Exit, PltEntry, Unwind};

pub(crate) fn ranges(image: &Image, text: &Text, unwind: &Unwind) -> Vec<Range<u64>> {
    if image.sections().is_empty() {
        let described = unwind.entries.iter().map(|entry| entry.start..entry.end);
        return described
            .filter(|range| looks_like_plt(text, range.clone()))
            .collect();
    }
    let sections = image.sections().iter();
    sections
        .filter(|s| matches!(s.name.as_str(), ".plt" | ".plt.sec" | ".plt.got" | ".iplt"))
        .filter(|s| s.size <= text.tail(s.vaddr.0).len() as u64)
        .map(|s| s.vaddr.0..s.vaddr.0 + s.size)
        .collect()
}

/// A compiled tail call through the GOT is 6 or 10 bytes; PLT entries are padded to 8 or 16.
fn looks_like_plt(text: &Text, range: Range<u64>) -> bool {
    let is_slot_jump = |i: &Instruction| matches!(exit_of(i), Exit::Slot(_));
    let belongs = |i: Instruction| match i.mnemonic() {
        Mnemonic::Push => i.op0_register() == Register::None,
        mnemonic => matches!(mnemonic, Mnemonic::Jmp | Mnemonic::Nop | Mnemonic::Endbr64),
    };
    (range.end - range.start).is_multiple_of(8)
        && text.decode_range(range.clone()).into_iter().all(belongs)
        && text
            .decode_range(range)
            .into_iter()
            .any(|i| is_slot_jump(&i))
}

pub(crate) fn entries(text: &Text, ranges: &[Range<u64>]) -> Vec<PltEntry> {
    let mut entries = Vec::new();
    for range in ranges {
        let mut entry = range.start;
        let mut pushed = false;
        for instruction in text.decode_range(range.clone()) {
            // The jump that follows a push goes to the lazy binder.
            if let (Exit::Slot(slot), false) = (exit_of(&instruction), pushed) {
                let (jump_at, jump_len) = (Vaddr(instruction.ip()), instruction.len() as u8);
                entries.push(PltEntry {
                    entry: Vaddr(entry),
                    jump_at,
                    jump_len,
                    slot,
                });
            }
            pushed = instruction.mnemonic() == Mnemonic::Push;
            // mold's entries load the relocation's index into r11 before they jump.
            if !matches!(instruction.mnemonic(), Mnemonic::Endbr64 | Mnemonic::Mov) {
                entry = instruction.next_ip();
            }
        }
    }
    entries.sort_by_key(|entry| entry.entry);
    entries
}
