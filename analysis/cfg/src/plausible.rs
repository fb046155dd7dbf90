//! Tells code from data where no unwind entry, symbol or branch vouches for the bytes.

use std::collections::HashMap;
use std::ops::Range;

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use crate::code::{exit_of, target_of};
use crate::explore::Explorer;
use crate::{Exit, Target};

/// Decodes, but only data would: no compiler or assembly author puts it in a user program.
fn is_odd(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let zero_fill = instruction.mnemonic() == Add
        && instruction.len() == 2
        && instruction.memory_base() == Register::RAX
        && instruction.op1_register() == Register::AL;
    instruction.is_invalid()
        || zero_fill
        || (instruction.is_privileged() && instruction.mnemonic() != Hlt)
        || instruction.is_call_far_indirect()
        || instruction.is_jmp_far_indirect()
        || instruction.op0_register().is_segment_register()
        || instruction.op1_register().is_segment_register()
        || (instruction.mnemonic() == Ret && instruction.op_count() != 0)
        || matches!(
            instruction.mnemonic(),
            Retf | Iret | Iretd | Iretq | Int | Int1 | Enter | Xlatb
        )
}

impl Explorer<'_> {
    fn may_branch_to(&self, target: u64) -> bool {
        self.layout.text.contains(target)
            && (self.found.starts.get(target) || !self.found.covered.get(target))
    }

    /// Whether `range`, inside a described function, is instructions from end to end.
    pub fn decodes_cleanly(&self, range: Range<u64>) -> bool {
        self.layout
            .text
            .decode_range(range)
            .into_iter()
            .all(|instruction| {
                !is_odd(&instruction)
                    && (instruction.op0_kind() != OpKind::NearBranch64
                        || self.may_branch_to(instruction.near_branch64()))
            })
    }

    /// Whether the straight line from `address` reaches a branch or known code.
    pub fn continues_as_code(&self, address: u64) -> bool {
        for instruction in self.layout.text.decode(address) {
            if self.found.starts.get(instruction.ip()) {
                return true;
            }
            if !self.is_fresh_code(&instruction) {
                return false;
            }
            if exit_of(&instruction) != Exit::FallThrough {
                return instruction.op0_kind() != OpKind::NearBranch64
                    || self.may_branch_to(instruction.near_branch64());
            }
        }
        false
    }

    fn is_fresh_code(&self, instruction: &Instruction) -> bool {
        let bytes = instruction.ip()..instruction.next_ip();
        !is_odd(instruction)
            && self.found.covered.next_set(bytes.clone()).is_none()
            && self.found.accessed.next_set(bytes).is_none()
    }

    /// Whether every path from `entry` is ordinary code that leaves the stack as it found it.
    pub fn looks_like_function(&self, entry: u64) -> bool {
        let mut seen = HashMap::new();
        let mut pending = vec![(entry, Some(0))];
        while let Some((start, mut depth)) = pending.pop() {
            let mut decoder = self.layout.text.decode(start);
            loop {
                let at = decoder.ip();
                if seen.contains_key(&at) || (at == start && self.found.starts.get(at)) {
                    break;
                }
                let instruction = decoder.decode();
                if !self.is_fresh_code(&instruction) {
                    return false;
                }
                seen.insert(at, instruction.next_ip());
                let exit = exit_of(&instruction);
                if let (Target::Direct(target), true) =
                    (target_of(&instruction), exit != Exit::FallThrough)
                    && !self.may_branch_to(target.0)
                {
                    return false;
                }
                match exit {
                    Exit::FallThrough => depth = depth_after(&instruction, depth),
                    Exit::Conditional(target) => pending.push((target.0, depth)),
                    Exit::Call { .. } => {
                        let next = instruction.next_ip();
                        let returns = !self.layout.is_named_non_returning(target_of(&instruction));
                        pending.extend(
                            (returns && self.continues_as_code(next)).then_some((next, None)),
                        );
                        break;
                    }
                    Exit::Jump(target) => {
                        pending.push((target.0, depth));
                        break;
                    }
                    Exit::Return if depth.is_some_and(|depth| depth != 0) => return false,
                    Exit::Trap if instruction.mnemonic() != Mnemonic::Ud2 && seen.len() < 4 => {
                        return false;
                    }
                    _ => break,
                }
            }
        }
        let overlaps = |(&at, &end): (&u64, &u64)| (at + 1..end).any(|a| seen.contains_key(&a));
        !seen.iter().any(overlaps) && (seen.len() > 1 || self.is_padded(seen.get(&entry).copied()))
    }

    /// One instruction proves little, unless a function's alignment or more code follows it.
    fn is_padded(&self, end: Option<u64>) -> bool {
        end.is_some_and(|end| {
            let next = self.layout.text.decode(end).decode();
            self.found.starts.get(end)
                || !self.layout.text.contains(end)
                || matches!(next.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
        })
    }

    /// Whether the code that follows the address load at `at` reads or writes through it.
    pub fn is_dereferenced(&self, at: u64) -> bool {
        let mut decoder = self.layout.text.decode(at);
        let register = decoder.decode().op0_register().full_register();
        for instruction in decoder.iter().take(32) {
            let addresses =
                [instruction.memory_base(), instruction.memory_index()].contains(&register);
            if addresses && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop) {
                return true;
            }
            let replaced = instruction.op0_register().full_register() == register && !addresses;
            if replaced
                || !matches!(
                    exit_of(&instruction),
                    Exit::FallThrough | Exit::Conditional(_)
                )
            {
                break;
            }
        }
        false
    }
}

/// Bytes pushed since the entry, while that is known.
fn depth_after(instruction: &Instruction, depth: Option<i64>) -> Option<i64> {
    let by_constant = matches!(
        instruction.op1_kind(),
        OpKind::Immediate8to64 | OpKind::Immediate32to64
    );
    match (instruction.mnemonic(), instruction.op0_register()) {
        (Mnemonic::Sub, Register::RSP) if by_constant => {
            Some(depth? + instruction.immediate(1) as i64)
        }
        (Mnemonic::Add, Register::RSP) if by_constant => {
            Some(depth? - instruction.immediate(1) as i64)
        }
        (Mnemonic::Leave, _) | (_, Register::RSP) => None,
        _ => Some(depth? - i64::from(instruction.stack_pointer_increment())),
    }
}
