//! Gates around runs of instructions. They change only PKRU: the stack and the registers stay.
//!
//! The instruction at each end moves to a stub, where it gets this before or after it, once for each
//! level at which the domain is closed. A callback may run at any of them.
//!
//! ```text
//!     mov  rax, [links.level_offset]
//!     cmp  byte fs:[rax], level
//!     jne  1f
//!     xor  ecx, ecx
//!     rdpkru
//!     and  eax, [links.other_bits]
//!     or   eax, [links.state]         ; the domain's to open, the level's own to close
//!     wrpkru
//!     and  eax, [links.key_bits]
//!     cmp  eax, [links.state]
//!     je   1f
//!     ud2
//! 1:
//! ```
//!
//! If the output may run without keys, all after the `jne` is `call [links.setter]`.

use anyhow::{Result, anyhow};
use harden_analysis::plan::{Moment, Run};
use harden_analysis::shown;
use harden_analysis::violations::Domain;
use harden_cfg::Cfg;
use harden_elf::{Image, Vaddr};
use harden_runtime::{
    LEVEL_CONNECTION, LEVEL_LONG_TERM, LINK_KEY_BITS, LINK_LEVEL_OFFSET, LINK_OTHER_BITS,
    LINK_SETTERS, LINK_STATES,
};
use iced_x86::Register;

use super::stubs::relative;
use crate::gadgets::{Changes, RULES};
use crate::mover::{Mover, Stub};

const WRPKRU: [u8; 3] = [0x0f, 0x01, 0xef];
/// From the end of the `jne` to the end of the listing.
const SKIPPED: u8 = 36;
const CALL_SIZE: u8 = 6;

#[derive(Clone, Copy)]
struct Links {
    start: Vaddr,
    falls_back: bool,
}

type Line<'a> = (&'a [u8], Option<u64>);

fn emit_change(stub: &mut Stub, links: Links, level: u8, wanted: u8) -> Option<()> {
    let state = Some(LINK_STATES + 4 * u64::from(wanted));
    let skipped = if links.falls_back { CALL_SIZE } else { SKIPPED };
    let test: [Line; 3] = [
        (&[0x48, 0x8b, 0x05], Some(LINK_LEVEL_OFFSET)),
        (&[0x64, 0x80, 0x38, level], None),
        (&[0x75, skipped], None),
    ];
    let call: &[Line] = &[(&[0xff, 0x15], Some(LINK_SETTERS + 8 * u64::from(wanted)))];
    let inline: &[Line] = &[
        (&[0x31, 0xc9], None),
        (&[0x0f, 0x01, 0xee], None),
        (&[0x23, 0x05], Some(LINK_OTHER_BITS)),
        (&[0x0b, 0x05], state),
        (&WRPKRU, None),
        (&[0x23, 0x05], Some(LINK_KEY_BITS)),
        (&[0x3b, 0x05], state),
        (&[0x74, 0x02], None),
        (&[0x0f, 0x0b], None),
    ];
    let change = if links.falls_back { call } else { inline };
    for &(opcode, link) in test.iter().chain(change) {
        let bytes = match link {
            Some(offset) => relative(stub.end(), opcode, links.start + offset).ok()?,
            None => opcode.to_vec(),
        };
        stub.emit_unchecked(&bytes);
    }
    Some(())
}

/// One run may end where the next starts, so closing comes first.
fn emit_moment(stub: &mut Stub, runs: &[Run], links: Links, moment: Moment) -> Option<()> {
    let level_of = |run: &Run| match run.domain {
        Domain::Connection => LEVEL_CONNECTION,
        Domain::LongTerm => LEVEL_LONG_TERM,
    };
    let closing = runs.iter().filter(|run| run.closes.contains(&moment));
    let closes = (0..closing.map(level_of).max().unwrap_or(0)).map(|level| (level, level));
    let opening = runs.iter().filter(|run| run.opens == moment);
    let open = opening.map(level_of).max().unwrap_or(0);
    let changes: Vec<_> = closes.chain((0..open).map(|level| (level, open))).collect();
    if changes.is_empty() {
        return Some(());
    }
    let spill = stub.spill(&[Register::None, Register::RAX, Register::RCX, Register::RDX])?;
    for (level, wanted) in changes {
        emit_change(stub, links, level, wanted)?;
    }
    stub.restore(spill)
}

/// Returns the new file, and the address of each WRPKRU that it was given.
pub fn add(
    image: &Image,
    runs: &[Run],
    start: Vaddr,
    falls_back: bool,
) -> Result<(Vec<u8>, Vec<Vaddr>)> {
    let links = Links { start, falls_back };
    let cfg = Cfg::recover(image)?;
    let base = Changes::next_stub_base(image)?;
    let before = |stub: &mut Stub, at| emit_moment(stub, runs, links, Moment::Before(at));
    let after = |stub: &mut Stub, at| emit_moment(stub, runs, links, Moment::After(at));
    let mut mover = Mover::new(image, &cfg, RULES, base, Vec::new());
    mover.insert(&before, &after);
    let moments = runs
        .iter()
        .flat_map(|run| run.closes.iter().chain([&run.opens]));
    for at in moments.map(|moment| moment.instruction()) {
        if mover.is_patched(at..at + 1) {
            continue;
        }
        mover.relocate_at(at).ok_or_else(|| {
            anyhow!(
                "{}: there is no room for a gate at {at}; take the accesses near it out of the log",
                shown(image.path())
            )
        })?;
    }
    let changes = Changes::of_mover(mover, base);
    let gates = changes.stubs.iter().flat_map(|stub| {
        let starts = stub.instruction_starts();
        starts.filter(|&at| stub.bytes()[(at - stub.start()) as usize..].starts_with(&WRPKRU))
    });
    Ok((changes.write(image)?, gates.collect()))
}
