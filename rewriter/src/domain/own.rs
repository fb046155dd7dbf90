//! Puts gates in a program's own code. A call is sent through this stub, and a function whose address
//! is taken starts with it:
//!
//! ```text
//!     mov  [rsp - 8], r11
//!     mov  r11, [links.level_offset]
//!     cmp  byte fs:[r11], level
//!     mov  r11, [rsp - 8]
//!     jne  function                   ; the gate has nothing to do at another level
//!     mov  dword [rsp - 16], word
//!     jmp  [links.own_gate]
//! ```
//!
//! Both are places where nothing lies below rsp and the flags are dead. No register changes.
//!
//! A function that starts with a push and a call has no room for a jump, since a call cannot move.
//! That call is sent through the stub instead, which drops the two words before it stores its own.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use harden_analysis::plan::program::{OwnFile, OwnGate};
use harden_analysis::shown;
use harden_cfg::{Branch, BranchKind, Cfg, Target};
use harden_elf::{Access, Editor, Image, Vaddr};
use harden_runtime::tables::{FIRST_GATE, Gate, OwnCall, OwnKind};
use harden_runtime::{
    LEVEL_CONNECTION, LEVEL_LONG_TERM, LEVEL_OUTSIDE, LINK_LEVEL_OFFSET, LINK_OWN_GATE,
    UNLINKED_LEVEL_OFFSET,
};

use super::calls::{THUNK, redirect};
use super::moves::Moves;
use super::stubs::{ENDBR64, relative};
use crate::gadgets::{Changes, RULES};
use crate::mask::Route;
use crate::mover::{Mover, Stub};

const STUB_SIZE: u64 = 64;
/// Where a stub for a call through a slot has its thunk.
const THUNK_OFFSET: u64 = 48;
const LISTING_SIZE: u64 = 42;
/// `lea rsp, [rsp + 16]`.
const RESTART: [u8; 5] = [0x48, 0x8d, 0x64, 0x24, 0x10];
const JNE: u8 = 0x85;
const JA: u8 = 0x87;

/// The instructions of the listing. `function` is `None` for the code that follows it. With
/// `has_copy`, the gate is passed at every level, since it leads to the masked copy.
fn listing(
    start: Vaddr,
    links: Vaddr,
    function: Option<Vaddr>,
    (kind, word): (OwnKind, u32),
    restarts: bool,
    has_copy: bool,
) -> Result<Vec<Vec<u8>>> {
    let (level, condition) = match kind {
        _ if has_copy => (LEVEL_LONG_TERM, JA),
        OwnKind::Opens | OwnKind::Checks => (LEVEL_OUTSIDE, JNE),
        OwnKind::Closes => (LEVEL_CONNECTION, JNE),
        OwnKind::Pool => (LEVEL_LONG_TERM, JA),
    };
    let function = function.unwrap_or(start + LISTING_SIZE);
    let restart = if restarts { &RESTART[..] } else { &[] };
    let last = start + 36 + restart.len() as u64;
    Ok(vec![
        vec![0x4c, 0x89, 0x5c, 0x24, 0xf8],
        relative(start + 5, &[0x4c, 0x8b, 0x1d], links + LINK_LEVEL_OFFSET)?,
        vec![0x64, 0x41, 0x80, 0x3b, level],
        vec![0x4c, 0x8b, 0x5c, 0x24, 0xf8],
        relative(start + 22, &[0x0f, condition], function)?,
        restart.to_vec(),
        [[0xc7, 0x44, 0x24, 0xf0], word.to_le_bytes()].concat(),
        relative(last, &[0xff, 0x25], links + LINK_OWN_GATE)?,
    ])
}

fn add_to_table(
    table: &mut Vec<Gate>,
    image: usize,
    function: Vaddr,
    call: OwnCall,
) -> Result<u32> {
    let word = call.word(FIRST_GATE + u32::try_from(table.len())?);
    table.push(Gate {
        image,
        address: function.0,
        many_arguments: call.has_many_arguments(),
        wide_result: call.keeps_vectors,
        pair_result: true,
        is_own: true,
        ..Gate::default()
    });
    word.context("it needs more gates than the runtime has numbers for; --exclude some files")
}

fn past_landing_pad(image: &Image, entry: Vaddr) -> Vaddr {
    match image.read(entry, ENDBR64.len()) {
        Some(bytes) if bytes == ENDBR64 => entry + ENDBR64.len() as u64,
        _ => entry,
    }
}

/// The call that follows a one-byte push at the start of a function.
fn first_call(image: &Image, cfg: &Cfg, entry: Vaddr) -> Option<Branch> {
    let push = past_landing_pad(image, entry);
    let call = cfg
        .branch_at(push + 1)
        .filter(|call| call.kind == BranchKind::Call)?;
    let is_push = matches!(image.read(push, 1)?, [0x50..=0x57]);
    (is_push && call.target != Target::Unknown).then_some(*call)
}

/// Makes the stubs of the `gates` on calls, and leaves those on entries to `moves`.
pub fn add_to_calls(
    editor: &mut Editor,
    (image, file): (&Image, &OwnFile),
    gates: &[&OwnGate],
    is_masked: bool,
    table: &mut Vec<Gate>,
    moves: &mut Moves,
) -> Result<()> {
    let (links, cfg) = (moves.links, &file.cfg);
    editor.patch(
        links + LINK_LEVEL_OFFSET,
        &UNLINKED_LEVEL_OFFSET.to_le_bytes(),
    )?;
    let mut branches = BTreeMap::new();
    for gate in gates {
        let at = gate.at.address();
        match (gate.branch, first_call(image, cfg, at)) {
            (Some(branch), _) => {
                branches.entry(at).or_insert((branch, gate, None));
            }
            (None, Some(call)) => {
                branches.insert(call.at, (call, gate, Some(at)));
            }
            (None, None) => {
                let word = add_to_table(table, gate.at.member() + 1, at, gate.call)?;
                moves.entries.insert(at, word);
                moves.stubs.gated.push(at);
            }
        }
    }
    let mut shared = BTreeMap::<_, Vec<_>>::new();
    for (branch, gate, entry) in branches.into_values() {
        let callee = match (cfg.slot_of(branch.target), branch.target) {
            (Some(slot), _) => (slot, true),
            (None, Target::Direct(function)) => (function, false),
            _ => continue,
        };
        let key = (gate.at.member() + 1, callee, gate.call, entry);
        shared.entry(key).or_default().push(branch);
    }
    if shared.is_empty() {
        return Ok(());
    }
    let size = shared.len() as u64 * STUB_SIZE;
    let mut stub = editor.add_section(".harden.own", Access::Execute, size, STUB_SIZE)?;
    editor.add_leaf_unwind(stub..stub + size)?;
    moves.stubs.code.push(stub..stub + size);
    for ((number, (mut function, is_slot), call, entry), branches) in shared {
        let route = match call.kind {
            OwnKind::Closes | OwnKind::Pool => Route::Gate {
                function: (!is_slot).then_some(function),
                keeps: !is_slot && !file.follows_the_abi.contains(&function),
                takes_vectors: call.kind == OwnKind::Pool || call.passes_vectors,
            },
            _ if is_slot => Route::Slot(function),
            _ => Route::Function {
                entry: function,
                level: 0,
            },
        };
        moves.stubs.routes.insert(stub, route);
        moves
            .stubs
            .gated
            .extend(entry.into_iter().chain((!is_slot).then_some(function)));
        if is_slot {
            let thunk = stub + THUNK_OFFSET;
            editor.patch(thunk, &relative(thunk, &THUNK, function)?)?;
            function = thunk;
        }
        let word = add_to_table(table, number, entry.unwrap_or(function), call)?;
        editor.patch(
            stub,
            &listing(
                stub,
                links,
                Some(function),
                (call.kind, word),
                entry.is_some(),
                entry.is_some() && is_masked,
            )?
            .concat(),
        )?;
        for branch in &branches {
            redirect(editor, image, branch, stub)?;
        }
        stub += STUB_SIZE;
    }
    Ok(())
}

/// Moves the first instructions of each function to a stub, after the listing.
pub fn add_to_entries(
    image: &Image,
    words: &BTreeMap<Vaddr, u32>,
    links: Vaddr,
    is_masked: bool,
) -> Result<Vec<u8>> {
    let words: BTreeMap<Vaddr, u32> = words
        .iter()
        .map(|(at, &word)| (past_landing_pad(image, *at), word))
        .collect();
    let cfg = Cfg::recover(image)?;
    let base = Changes::next_stub_base(image)?;
    let before = |stub: &mut Stub, at| {
        if let Some(&word) = words.get(&at) {
            for instruction in listing(
                stub.end(),
                links,
                None,
                (OwnKind::Opens, word),
                false,
                is_masked,
            )
            .ok()?
            {
                stub.emit_unchecked(&instruction);
            }
        }
        Some(())
    };
    let mut mover = Mover::new(image, &cfg, RULES, base, Vec::new());
    mover.insert(&before, &|_, _| Some(()));
    for &at in words.keys() {
        if mover.is_patched(at..at + 1) {
            continue;
        }
        mover.relocate_at(at).ok_or_else(|| {
            anyhow!(
                "{}: the function at {at} handles secrets, and its first bytes leave no room for a \
                 gate; mark what it handles with --public, or --exclude the file",
                shown(image.path())
            )
        })?;
    }
    Ok(Changes::of_mover(mover, base).write(image)?)
}
