//! Derives the unwind entry of moved code from that of the place it came from.

use std::collections::BTreeMap;
use std::ops::Range;

use gimli::write::{Address, CallFrameInstruction, Expression};
use gimli::{CfaRule, Pointer, Register, RegisterRule, UnwindContext, UnwindExpression, X86_64};

use super::unwind::{PC_RELATIVE, empty_fde, function_entry_cie};
use super::{Editor, Outcome, refuse};
use crate::frames::Frame;
use crate::{Error, Vaddr};

/// The instructions that set up one row of an unwind table.
struct Row {
    cfa: CallFrameInstruction,
    registers: BTreeMap<Register, CallFrameInstruction>,
    arguments_size: u32,
}

impl Editor<'_> {
    /// Whether one of the input's FDEs covers an address.
    pub fn has_unwind(&self, address: Vaddr) -> bool {
        self.original_frame(address).is_some()
    }

    fn original_frame(&self, address: Vaddr) -> Option<Frame<'_>> {
        self.frame_index.as_ref()?.frame_at(self.image, address)
    }

    /// Describes `code`, which holds instructions moved out of the input.
    ///
    /// `origins` pairs new addresses, rising from `code.start`, with old ones: from each new address
    /// on, the frame is as it was at the old. Exceptions pass through the code without running its
    /// handlers, unless `lsda` gives a handler table made for the new addresses.
    pub fn add_moved_unwind(
        &mut self,
        code: Range<Vaddr>,
        origins: &[(Vaddr, Vaddr)],
        lsda: Option<Vaddr>,
    ) -> Result<(), Error> {
        let (cie, fde) = self.attempt(|editor| {
            let (mut cie, mut fde) = (function_entry_cie(), empty_fde(&code)?);
            let in_order = origins.is_sorted_by_key(|origin| origin.0)
                && origins.iter().all(|origin| code.contains(&origin.0));
            if !in_order || origins.first().map(|origin| origin.0) != Some(code.start) {
                return refuse(format!(
                    "the origins of the code at {} do not rise from its start",
                    code.start
                ));
            }
            let mut previous = None;
            for &(new, old) in origins {
                let Some((frame, row)) = editor
                    .original_frame(old)
                    .and_then(|frame| Row::at(&frame, old).map(|row| (frame, row)))
                else {
                    return refuse(format!(
                        "the code at {old} has no unwind entry that can be moved"
                    ));
                };
                for instruction in row.changes_from(previous.as_ref()) {
                    fde.add_instruction((new - code.start) as u32, instruction);
                }
                if previous.replace(row).is_none() {
                    cie.signal_trampoline = frame.entry.is_signal_trampoline();
                    if let Some(lsda) = lsda {
                        cie.personality = Some(personality(&frame)?);
                        cie.lsda_encoding = Some(PC_RELATIVE);
                        fde.lsda = Some(Address::Constant(lsda.0));
                    }
                }
            }
            Ok((cie, fde))
        })?;
        self.add_unwind(cie, fde)
    }
}

fn personality(frame: &Frame) -> Outcome<(gimli::DwEhPe, Address)> {
    match frame.entry.personality() {
        Some(Pointer::Direct(routine)) => Ok((PC_RELATIVE, Address::Constant(routine))),
        Some(Pointer::Indirect(slot)) => Ok((
            PC_RELATIVE | gimli::DW_EH_PE_indirect,
            Address::Constant(slot),
        )),
        None => refuse(format!(
            "the code at {:#x} has no personality routine to read an LSDA",
            frame.entry.initial_address()
        )),
    }
}

impl Row {
    fn at(frame: &Frame, address: Vaddr) -> Option<Self> {
        use CallFrameInstruction as Set;
        let mut context = UnwindContext::new();
        let row = frame
            .entry
            .unwind_info_for_address(&frame.section, &frame.bases, &mut context, address.0)
            .ok()?;
        let small = |offset: i64| i32::try_from(offset).ok();
        let cfa = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Set::Cfa(*register, small(*offset)?),
            CfaRule::Expression(expression) => Set::CfaExpression(copy(frame, expression)?),
        };
        // gimli lists no rule for an undefined return address, which is what ends a backtrace.
        let mut registers = BTreeMap::from([(X86_64::RA, Set::Undefined(X86_64::RA))]);
        for &(register, ref rule) in row.registers() {
            let instruction = match rule {
                RegisterRule::Undefined => Set::Undefined(register),
                RegisterRule::SameValue => Set::SameValue(register),
                RegisterRule::Offset(offset) => Set::Offset(register, small(*offset)?),
                RegisterRule::ValOffset(offset) => Set::ValOffset(register, small(*offset)?),
                RegisterRule::Register(other) => Set::Register(register, *other),
                RegisterRule::Expression(expression) => {
                    Set::Expression(register, copy(frame, expression)?)
                }
                RegisterRule::ValExpression(expression) => {
                    Set::ValExpression(register, copy(frame, expression)?)
                }
                _ => return None,
            };
            registers.insert(register, instruction);
        }
        Some(Self {
            cfa,
            registers,
            arguments_size: row.saved_args_size().try_into().ok()?,
        })
    }

    fn changes_from(&self, previous: Option<&Self>) -> Vec<CallFrameInstruction> {
        let mut changes = Vec::new();
        if previous.is_none_or(|previous| previous.cfa != self.cfa) {
            changes.push(self.cfa.clone());
        }
        if previous.map_or(0, |previous| previous.arguments_size) != self.arguments_size {
            changes.push(CallFrameInstruction::ArgsSize(self.arguments_size));
        }
        let none = BTreeMap::new();
        let before = previous.map_or(&none, |previous| &previous.registers);
        let dropped = before
            .keys()
            .filter(|register| !self.registers.contains_key(register));
        changes.extend(dropped.map(|&register| CallFrameInstruction::Restore(register)));
        let changed = self
            .registers
            .iter()
            .filter(|&(register, rule)| before.get(register) != Some(rule));
        changes.extend(changed.map(|(_, rule)| rule.clone()));
        changes
    }
}

/// `None` for an expression that reads the instruction pointer, as the PLT's does.
fn copy(frame: &Frame, expression: &UnwindExpression<usize>) -> Option<Expression> {
    let expression = expression.get(&frame.section).ok()?;
    let mut operations = expression.operations(frame.entry.cie().encoding());
    while let Some(operation) = operations.next().ok()? {
        if matches!(
            operation,
            gimli::Operation::RegisterOffset {
                register: X86_64::RA,
                ..
            }
        ) {
            return None;
        }
    }
    Some(Expression::raw(expression.0.to_vec()))
}
