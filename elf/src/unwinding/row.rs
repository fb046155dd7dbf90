//! One row of an unwind table: how to find the caller's registers at one address.

use std::collections::BTreeMap;

use gimli::write::{CallFrameInstruction as Set, Expression};
use gimli::{CfaRule, Register, RegisterRule, UnwindExpression, UnwindTableRow, X86_64};

use crate::frames::Frame;

/// The canonical frame address, which is the caller's rsp.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cfa {
    Register(Register, i32),
    Expression(Vec<u8>),
}

/// Offsets count from the CFA, and expressions start with it on their stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rule {
    Undefined,
    Same,
    In(Register),
    AtOffset(i32),
    IsOffset(i32),
    AtExpression(Vec<u8>),
    IsExpression(Vec<u8>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub cfa: Cfa,
    /// The return address always has a rule.
    pub registers: BTreeMap<Register, Rule>,
    pub arguments_size: u32,
}

impl Row {
    /// The row at which a backtrace ends.
    pub fn last() -> Self {
        Self {
            cfa: Cfa::Register(X86_64::RSP, 8),
            registers: BTreeMap::from([(X86_64::RA, Rule::Undefined)]),
            arguments_size: 0,
        }
    }

    pub(super) fn of(frame: &Frame, row: &UnwindTableRow<usize>) -> Option<Self> {
        let small = |offset: i64| i32::try_from(offset).ok();
        let cfa = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                Cfa::Register(*register, small(*offset)?)
            }
            CfaRule::Expression(expression) => Cfa::Expression(copy(frame, expression)?),
        };
        // gimli lists no rule for an undefined return address.
        let mut registers = Self::last().registers;
        for (register, rule) in row.registers() {
            let rule = match rule {
                RegisterRule::Undefined => Rule::Undefined,
                RegisterRule::SameValue => Rule::Same,
                RegisterRule::Offset(offset) => Rule::AtOffset(small(*offset)?),
                RegisterRule::ValOffset(offset) => Rule::IsOffset(small(*offset)?),
                RegisterRule::Register(other) => Rule::In(*other),
                RegisterRule::Expression(code) => Rule::AtExpression(copy(frame, code)?),
                RegisterRule::ValExpression(code) => Rule::IsExpression(copy(frame, code)?),
                _ => return None,
            };
            registers.insert(*register, rule);
        }
        Some(Self {
            cfa,
            registers,
            arguments_size: row.saved_args_size().try_into().ok()?,
        })
    }

    /// The instructions that set this row up.
    pub fn changes_from(&self, previous: Option<&Self>) -> Vec<Set> {
        let mut changes = Vec::new();
        if previous.is_none_or(|previous| previous.cfa != self.cfa) {
            changes.push(match &self.cfa {
                Cfa::Register(register, offset) => Set::Cfa(*register, *offset),
                Cfa::Expression(code) => Set::CfaExpression(Expression::raw(code.clone())),
            });
        }
        if previous.map_or(0, |previous| previous.arguments_size) != self.arguments_size {
            changes.push(Set::ArgsSize(self.arguments_size));
        }
        let none = BTreeMap::new();
        let before = previous.map_or(&none, |previous| &previous.registers);
        let dropped = before
            .keys()
            .filter(|register| !self.registers.contains_key(register));
        changes.extend(dropped.map(|&register| Set::Restore(register)));
        let changed = self
            .registers
            .iter()
            .filter(|&(register, rule)| before.get(register) != Some(rule));
        changes.extend(changed.map(|(&register, rule)| rule.instruction(register)));
        changes
    }
}

impl Rule {
    fn instruction(&self, register: Register) -> Set {
        match self {
            Self::Undefined => Set::Undefined(register),
            Self::Same => Set::SameValue(register),
            Self::In(other) => Set::Register(register, *other),
            Self::AtOffset(offset) => Set::Offset(register, *offset),
            Self::IsOffset(offset) => Set::ValOffset(register, *offset),
            Self::AtExpression(code) => Set::Expression(register, Expression::raw(code.clone())),
            Self::IsExpression(code) => Set::ValExpression(register, Expression::raw(code.clone())),
        }
    }
}

/// `None` for an expression that reads the instruction pointer, as the PLT's does.
fn copy(frame: &Frame, expression: &UnwindExpression<usize>) -> Option<Vec<u8>> {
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
    Some(expression.0.to_vec())
}
