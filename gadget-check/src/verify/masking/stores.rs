//! Pairs each store to a data share, which is based on rsp or gs, with one to its mask share.

use xed_sys::XED_REG_GS;

use crate::verify::loaded::{INT3, Loaded};
use crate::verify::operation::{Address, Operation, Place};
use crate::xed::{self, Instruction};

/// How far above a data share its mask share lies.
const DISTANCE: i64 = 0x4000_0800;
/// A store of fewer bytes has too few new bits.
const WORD: u32 = 8;
/// How many instructions a store to a data share may come after the one to its mask share.
const WINDOW: usize = 4;
/// Spilled registers are loaded again before the flags are.
const MOST_RELOADS: usize = 32;
const RSP: usize = 4;

#[derive(Default)]
pub struct Stores {
    /// The last store to a mask share, and how many instructions may still make use of it.
    mask: Option<(Address, usize)>,
    /// This copy has popped a plain word, as a function does that moves its return address.
    has_popped: bool,
}

impl Stores {
    pub fn forget(&mut self) {
        self.mask = None;
    }

    /// For each instruction but the branches, in order.
    pub fn admit(&mut self, instruction: &Instruction, file: &Loaded) -> bool {
        self.mask = (self.mask).and_then(|(mask, left)| Some((mask, left.checked_sub(1)?)));
        match instruction.bytes() {
            [INT3] => self.has_popped = false,
            [0x58..=0x5f] | [0x41, 0x58..=0x5f] => self.has_popped = true,
            _ => {}
        }
        if !instruction.writes_memory() {
            return true;
        }
        let operation = Operation::of(instruction);
        let mut written = operation.operands.iter().filter(|own| own.writes);
        let Some(store) = written.find_map(|own| match own.place {
            Place::Memory(address) if is_share(&address) => Some(address),
            _ => None,
        }) else {
            return true;
        };
        if self.mask.take().is_some_and(|own| masks(&own.0, &store)) {
            return store.size >= WORD;
        }
        // Registers are spilled to mask shares alone.
        if store.displacement as i64 > DISTANCE / 2 {
            self.mask = Some((store, WINDOW));
            return true;
        }
        self.may_be_plain(&operation, file)
    }

    /// The flags, a return address, and a fence, which changes nothing.
    fn may_be_plain(&self, operation: &Operation, file: &Loaded) -> bool {
        match operation.mnemonic {
            "PUSHFQ" => true,
            "PUSH" => self.has_popped,
            "MOV" => {
                let next = xed::sweep(file.rest(operation.end), operation.end);
                let mut next = next.take(MOST_RELOADS).map(|own| own.mnemonic());
                next.find(|own| !own.starts_with('V')) == Some("POPFQ")
            }
            "OR_LOCK" | "ADD_LOCK" | "OR" | "ADD" | "SHL" => {
                matches!(operation.place(1), Some(Place::Immediate(0)))
            }
            _ => false,
        }
    }
}

fn is_share(address: &Address) -> bool {
    address.segment == Some(XED_REG_GS) || address.base.is_some_and(|base| base.number == RSP)
}

fn masks(mask: &Address, data: &Address) -> bool {
    let form = |own: &Address| (own.base, own.index, own.scale, own.segment, own.size);
    form(mask) == form(data) && mask.displacement.wrapping_sub(data.displacement) as i64 == DISTANCE
}
