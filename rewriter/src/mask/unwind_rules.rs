//! Turns the unwind rules of an original into those of its masked copy.
//!
//! An unwinder knows nothing of masks, and takes rsp and the CFA for real addresses. In a copy,
//! every other address on the stack is an alias, and all that is stored there is masked, but for
//! the return address. So an expression is made to compute what the copy itself would see, aliases
//! included, and its result is turned back if it must be real.

use gimli::constants as dw;
use gimli::{EndianSlice, LittleEndian, Operation, Register, X86_64};
use harden_elf::unwinding::{Cfa, Row, Rule};
use harden_runtime::mask::{BASE, DISTANCE};

const ENCODING: gimli::Encoding = gimli::Encoding {
    address_size: 8,
    format: gimli::Format::Dwarf32,
    version: 1,
};
const TO_REAL: i64 = BASE as i64;
const TO_ALIAS: i64 = -TO_REAL;

/// `None` if one of its expressions branches, or is not about the stack.
pub(super) fn masked(row: &Row) -> Option<Row> {
    let cfa = match &row.cfa {
        Cfa::Register(X86_64::RSP, _) => row.cfa.clone(),
        Cfa::Register(base, offset) => {
            let real = i64::from(*offset) + TO_REAL;
            Cfa::Expression(Code::default().register(*base, real).0)
        }
        Cfa::Expression(code) => Cfa::Expression(Code::default().run(code)?.add(TO_REAL).0),
    };
    // No expression gives a value as wide as a vector register, and libgcc restores none.
    let general = row.registers.range(..=X86_64::RA);
    let rules = general.map(|(&register, rule)| Some((register, masked_rule(register, rule)?)));
    Some(Row {
        cfa,
        registers: rules.collect::<Option<_>>()?,
        arguments_size: row.arguments_size,
    })
}

fn masked_rule(register: Register, rule: &Rule) -> Option<Rule> {
    let cfa = Code::default();
    let value = match (register, rule) {
        (X86_64::RA, Rule::AtExpression(code)) => {
            let address = cfa.add(TO_ALIAS).run(code)?.add(TO_REAL);
            return Some(Rule::AtExpression(address.0));
        }
        (X86_64::RA, Rule::AtOffset(_)) | (_, Rule::Undefined | Rule::Same) => {
            return Some(rule.clone());
        }
        (X86_64::RSP, Rule::In(other)) => cfa.seen(*other, 0),
        (_, Rule::In(X86_64::RSP)) => cfa.seen(X86_64::RSP, 0),
        (_, Rule::In(_)) => return Some(rule.clone()),
        (_, Rule::AtOffset(offset)) => cfa.add((*offset).into()).load(),
        (_, Rule::IsOffset(offset)) => cfa.add(i64::from(*offset) + TO_ALIAS),
        (_, Rule::AtExpression(code)) => cfa.add(TO_ALIAS).run(code)?.add(TO_REAL).load(),
        (_, Rule::IsExpression(code)) => cfa.add(TO_ALIAS).run(code)?,
    };
    Some(Rule::IsExpression(match register {
        X86_64::RSP => value.add(TO_REAL).0,
        _ => value.0,
    }))
}

/// A DWARF expression being written.
#[derive(Default)]
struct Code(Vec<u8>);

impl Code {
    fn op(mut self, operation: gimli::DwOp) -> Self {
        self.0.push(operation.0);
        self
    }

    fn unsigned(mut self, number: u64) -> Self {
        // Writing to a vector cannot fail.
        let _ = gimli::leb128::write::unsigned(&mut self.0, number);
        self
    }

    fn signed(mut self, number: i64) -> Self {
        let _ = gimli::leb128::write::signed(&mut self.0, number);
        self
    }

    fn add(self, number: i64) -> Self {
        match number {
            0.. => self.op(dw::DW_OP_plus_uconst).unsigned(number as u64),
            _ => self.op(dw::DW_OP_consts).signed(number).op(dw::DW_OP_plus),
        }
    }

    fn register(self, register: Register, offset: i64) -> Self {
        match register.0 {
            number @ ..32 => self.op(gimli::DwOp(dw::DW_OP_breg0.0 + number as u8)),
            number => self.op(dw::DW_OP_bregx).unsigned(number.into()),
        }
        .signed(offset)
    }

    /// Pushes what the copy would get by reading a register.
    fn seen(self, register: Register, offset: i64) -> Self {
        match register {
            X86_64::RSP => self.register(register, offset.wrapping_add(TO_ALIAS)),
            _ => self.register(register, offset),
        }
    }

    /// Replaces a real address by the masked word there.
    fn load(self) -> Self {
        let data = self.op(dw::DW_OP_dup).op(dw::DW_OP_deref);
        let mask = data.op(dw::DW_OP_swap).add(DISTANCE).op(dw::DW_OP_deref);
        mask.op(dw::DW_OP_xor)
    }

    /// Appends an original's expression, as the copy would compute it.
    fn run(mut self, original: &[u8]) -> Option<Self> {
        let mut rest = EndianSlice::new(original, LittleEndian);
        while !rest.is_empty() {
            let from = rest.slice();
            self = match Operation::parse(&mut rest, ENCODING).ok()? {
                Operation::RegisterOffset {
                    register, offset, ..
                } => self.seen(register, offset),
                Operation::Deref { size: 8, .. } => self.add(TO_REAL).load(),
                Operation::Deref { .. }
                | Operation::Register { .. }
                | Operation::Address { .. }
                | Operation::Bra { .. }
                | Operation::Skip { .. } => return None,
                _ => {
                    self.0.extend(&from[..from.len() - rest.len()]);
                    self
                }
            };
        }
        Some(self)
    }
}
