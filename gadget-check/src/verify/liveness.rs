//! Whether a register is overwritten before it is read, on every path from an address.

use std::collections::HashSet;

use super::dynamic::slot_behind;
use super::loaded::Loaded;
use super::operation::{Flow, General, Operation, Place, Register};
use super::record::Original;
use crate::xed::Instruction;

/// The one register that carries nothing into a call to another file.
const R11: usize = 11;

/// Follows the code as it was before `originals` were replaced. Where it cannot, the answer is no.
pub fn is_dead<'a>(
    file: &Loaded,
    originals: impl Iterator<Item = &'a Original> + Clone,
    register: usize,
    from: u64,
) -> bool {
    let fetch = |at| match (originals.clone()).find(|old| (old.at..old.end()).contains(&at)) {
        Some(old) => Instruction::decode(&old.bytes[(at - old.at) as usize..], at),
        None => file.instruction(at),
    };
    let (mut pending, mut seen) = (vec![from], HashSet::new());
    while let Some(at) = pending.pop() {
        if !seen.insert(at) {
            continue;
        }
        let Some(instruction) = fetch(at) else {
            return false;
        };
        let operation = Operation::of(&instruction);
        match (
            use_of(&operation, register),
            operation.flow,
            operation.target,
        ) {
            (Use::Read, ..) => return false,
            (Use::Overwritten, ..) => {}
            (_, Flow::Next, _) => pending.push(operation.end),
            (_, Flow::Conditional, Some(target)) => pending.extend([target, operation.end]),
            (_, Flow::Jump, Some(target)) => pending.push(target),
            (_, Flow::Call, Some(callee)) if register == R11 => {
                if slot_behind(file, callee).is_none() {
                    return false;
                }
            }
            (_, Flow::Call, None) if register == R11 && instruction.rip_target().is_some() => {}
            _ => return false,
        }
    }
    true
}

enum Use {
    Read,
    Overwritten,
    Neither,
}

fn use_of(operation: &Operation, register: usize) -> Use {
    let is_it = |general: General| general.number == register;
    let only_clears = matches!(operation.mnemonic, "XOR" | "SUB")
        && operation.general(0).is_some()
        && operation.general(0) == operation.general(1);
    // A bit scan of zero leaves its destination as it was.
    let may_keep = matches!(operation.mnemonic, "BSF" | "BSR");
    let mut result = Use::Neither;
    for operand in (operation.operands.iter()).filter(|_| operation.mnemonic != "NOP") {
        match operand.place {
            Place::Memory(address) => {
                let is_index = matches!(address.index, Some(Register::General(i)) if is_it(i));
                if is_index || address.base.is_some_and(is_it) {
                    return Use::Read;
                }
            }
            Place::Register(Register::General(general)) if is_it(general) => {
                if operand.reads && !only_clears {
                    return Use::Read;
                }
                if (operand.always_writes || only_clears) && general.field.bits >= 32 && !may_keep {
                    result = Use::Overwritten;
                }
            }
            _ => {}
        }
    }
    result
}
