//! Sends an allocator call through a stub that tells the runtime which heap it is for.
//!
//! ```text
//! stub:   mov  r11, [links.level_offset]
//!         mov  byte fs:[r11 + 1], verdict
//!         push rbp
//!         mov  fs:[r11 + site_frame], rsp     ; only if the runtime may walk the stack from here
//!         call wrapper
//!         pop  rbp
//!         mov  r11, [links.level_offset]
//!         mov  byte fs:[r11 + 1], 0           ; the wrapper may not have allocated
//!         ret
//! ```

use std::collections::BTreeMap;

use anyhow::Result;
use gimli::write::{Address, CallFrameInstruction, FrameDescriptionEntry};
use harden_analysis::plan::{Answer, Verdict};
use harden_elf::{Access, Editor, Vaddr, function_entry_cie};
use harden_runtime::{
    LINK_LEVEL_OFFSET, THREAD_SITE_FRAME, VERDICT_CONNECTION, VERDICT_EITHER, VERDICT_ORDINARY,
};

use super::stubs::relative;

const STUB_SIZE: u64 = 64;

fn write_stub(
    editor: &mut Editor,
    at: Vaddr,
    links: Vaddr,
    callee: Vaddr,
    answer: Answer,
) -> Result<()> {
    let set_verdict = |verdict| [0x64, 0x41, 0xc6, 0x43, 0x01, verdict];
    let find_thread = |at| relative(at, &[0x4c, 0x8b, 0x1d], links + LINK_LEVEL_OFFSET);
    let mut code = find_thread(at)?;
    code.extend(set_verdict(match answer {
        Answer::Ordinary => VERDICT_ORDINARY,
        Answer::Connection => VERDICT_CONNECTION,
        Answer::Either => VERDICT_EITHER,
    }));
    code.push(0x55);
    let pushed = code.len() as u32;
    if answer == Answer::Either {
        code.extend([0x64, 0x49, 0x89, 0x63, THREAD_SITE_FRAME]);
    }
    code.extend(relative(at + code.len() as u64, &[0xe8], callee)?);
    code.push(0x5d);
    let popped = code.len() as u32;
    code.extend(find_thread(at + popped.into())?);
    code.extend(set_verdict(0));
    code.push(0xc3);
    editor.patch(at, &code)?;

    let mut unwind = FrameDescriptionEntry::new(Address::Constant(at.0), code.len() as u32);
    unwind.add_instruction(pushed, CallFrameInstruction::CfaOffset(16));
    unwind.add_instruction(popped, CallFrameInstruction::CfaOffset(8));
    Ok(editor.add_unwind(function_entry_cie(), unwind)?)
}

pub fn apply(editor: &mut Editor, verdicts: &[Verdict], links: Vaddr) -> Result<()> {
    let mut calls: BTreeMap<(Vaddr, Answer), Vec<Vaddr>> = BTreeMap::new();
    for verdict in verdicts {
        calls
            .entry((verdict.callee, verdict.answer))
            .or_default()
            .push(verdict.call);
    }
    if calls.is_empty() {
        return Ok(());
    }
    let size = calls.len() as u64 * STUB_SIZE;
    let mut stub = editor.add_section(".harden.sites", Access::Execute, size, STUB_SIZE)?;
    for ((callee, answer), calls) in calls {
        write_stub(editor, stub, links, callee, answer)?;
        for call in calls {
            editor.patch(call, &relative(call, &[0xe8], stub)?)?;
        }
        stub += STUB_SIZE;
    }
    Ok(())
}
