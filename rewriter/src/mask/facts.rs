//! What is known of the pointers in registers: which memory they lead to, and their alignment.
//!
//! A wrong kind cannot go unnoticed. An alias faults when it is used as it is, and an ordinary
//! address does when the gs base is added to it.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::alignment::Low;
use super::registers::{RAX, RBP, RSP, members, number};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Kind {
    #[default]
    Unknown,
    /// Far too small to be an alias, or the distance between one and other memory.
    Offset,
    Plain,
    /// It points into this thread's stack.
    Frame,
    /// An alias, of which the version knows whether other threads may use it.
    Masked,
    /// An alias that other threads may be using.
    Shared,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Value {
    pub kind: Kind,
    pub low: Low,
    /// A test of its alignment has failed, and is not to be made again.
    pub is_odd: bool,
}

impl Value {
    pub fn of(kind: Kind, low: Low) -> Self {
        Self {
            kind,
            low,
            is_odd: false,
        }
    }

    /// At this distance from a word of the stack.
    pub fn frame(distance: i64) -> Self {
        Self::of(Kind::Frame, Low::exactly(distance as u64))
    }

    fn offset(low: Low) -> Self {
        Self::of(Kind::Offset, low)
    }

    /// Whether all that `other` says holds for this value.
    pub fn implies(self, other: Self) -> bool {
        (other.kind == Kind::Unknown || other.kind == self.kind)
            && self.low.meet(other.low) == other.low
            && (self.is_odd || !other.is_odd)
    }
}

/// Which part of an address tells its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pointer {
    Plain,
    Register(u32),
    /// Only the whole sum does, since compilers also index by the distance between two objects.
    Sum,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Facts {
    pub values: [Value; 16],
    /// The direction flag, where it is known.
    pub is_downward: Option<bool>,
}

/// With fixed addresses, an offset may be the pointer itself, and so may a displacement from here up.
const LOWEST_ADDRESS: i64 = 0x10000;

impl Facts {
    pub fn at_entry(frame_pointer: Option<i64>) -> Self {
        let mut values = [Value::default(); 16];
        values[RSP as usize] = Value::frame(0);
        if let Some(height) = frame_pointer {
            values[RBP as usize] = Value::frame(height);
        }
        Self {
            values,
            is_downward: Some(false),
        }
    }

    pub fn of(&self, register: Register) -> Value {
        match register {
            Register::None => Value::offset(Low::exactly(0)),
            _ if register.is_gpr() => self.values[number(register) as usize],
            _ => Value::offset(Low::default()),
        }
    }

    pub fn meet(&self, other: &Self) -> Self {
        let values = std::array::from_fn(|index| {
            let (a, b) = (self.values[index], other.values[index]);
            let kind = if a.kind == b.kind {
                a.kind
            } else {
                Kind::Unknown
            };
            Value::of(kind, a.low.meet(b.low))
        });
        let is_downward = self
            .is_downward
            .filter(|_| self.is_downward == other.is_downward);
        Self {
            values,
            is_downward,
        }
    }

    pub fn pointer(&self, instruction: &Instruction, has_fixed_addresses: bool) -> Pointer {
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let is_offset = |register| self.of(register).kind == Kind::Offset;
        let is_scaled = instruction.memory_index_scale() > 1;
        if base.is_ip()
            || base.is_gpr32()
            || index.is_gpr32()
            || (is_offset(base) && is_offset(index))
        {
            Pointer::Plain
        } else if has_fixed_addresses
            && self.of(base).kind != Kind::Frame
            && !index.is_vector_register()
            && (instruction.memory_displacement64() as i64 >= LOWEST_ADDRESS
                || (index != Register::None && !is_scaled))
        {
            Pointer::Sum
        } else if !is_offset(base) && (is_offset(index) || is_scaled) {
            Pointer::Register(number(base))
        } else if is_offset(base) && !is_scaled {
            Pointer::Register(number(index))
        } else {
            Pointer::Sum
        }
    }

    pub fn low_of_address(&self, instruction: &Instruction) -> Low {
        let index = self.of(instruction.memory_index()).low;
        let base = match instruction.memory_base() {
            Register::RIP => Low::exactly(0),
            base => self.of(base).low,
        };
        (base.plus(index.shifted(instruction.memory_index_scale().ilog2())))
            .plus(Low::exactly(instruction.memory_displacement64()))
    }

    /// The register whose kind the instruction's first operand takes on.
    pub fn source(&self, instruction: &Instruction, has_fixed_addresses: bool) -> Option<u32> {
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        let is_offset = |register| self.of(register).kind == Kind::Offset;
        let constant = constant(instruction);
        match instruction.mnemonic() {
            _ if !first.is_gpr64() => None,
            Mnemonic::Mov if second.is_gpr64() => Some(number(second)),
            Mnemonic::Lea => match self.pointer(instruction, has_fixed_addresses) {
                Pointer::Register(register) => Some(register),
                _ => None,
            },
            Mnemonic::Inc | Mnemonic::Dec => Some(number(first)),
            Mnemonic::And if constant.is_some_and(|mask| (mask as i64) < 0) => Some(number(first)),
            Mnemonic::Add | Mnemonic::Sub if constant.is_some() => Some(number(first)),
            Mnemonic::Add | Mnemonic::Sub if second.is_gpr64() && is_offset(second) => {
                Some(number(first))
            }
            Mnemonic::Add if second.is_gpr64() && is_offset(first) => Some(number(second)),
            _ => None,
        }
    }

    fn result(&self, instruction: &Instruction, has_fixed_addresses: bool) -> Value {
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        let (old, constant) = (self.of(first), constant(instruction));
        let operand = match constant {
            Some(constant) => Low::exactly(constant),
            None if second.is_gpr32() || second.is_gpr64() => self.of(second).low,
            None => Low::default(),
        };
        let low = match instruction.mnemonic() {
            Mnemonic::Mov | Mnemonic::Movsxd => operand,
            Mnemonic::Xor | Mnemonic::Sub if first == second => Low::exactly(0),
            Mnemonic::Lea if instruction.memory_base().full_register() == first.full_register() => {
                self.low_of_address(instruction).meet(old.low)
            }
            Mnemonic::Lea => self.low_of_address(instruction),
            Mnemonic::Add | Mnemonic::Sub => old.low.stepped_by(operand),
            Mnemonic::And => Low::aligned(old.low.zeros().max(operand.zeros())),
            Mnemonic::Shl => old
                .low
                .shifted(constant.unwrap_or(0) as u32 % 32)
                .meet(Low::aligned(Low::WORD_BITS)),
            _ => Low::default(),
        };
        if let Some(source) = self.source(instruction, has_fixed_addresses) {
            let source = self.values[source as usize];
            return Value {
                kind: source.kind,
                low,
                is_odd: source.is_odd && low == source.low && operand.zeros() == Low::WORD_BITS,
            };
        }
        let is_small = |value: u64| (value as i64).unsigned_abs() <= u32::MAX.into();
        let kind = match instruction.mnemonic() {
            _ if first.is_gpr32() => Kind::Offset,
            Mnemonic::Movzx | Mnemonic::Movsx | Mnemonic::Movsxd => Kind::Offset,
            Mnemonic::Mov | Mnemonic::And if constant.is_some_and(is_small) => Kind::Offset,
            Mnemonic::Shr if constant.is_some_and(|by| by % 64 >= 32) => Kind::Offset,
            Mnemonic::Shl if old.kind == Kind::Offset && constant.is_some_and(|by| by <= 8) => {
                Kind::Offset
            }
            Mnemonic::Neg if old.kind == Kind::Offset => Kind::Offset,
            Mnemonic::Lea if instruction.memory_base() == Register::RIP => Kind::Plain,
            Mnemonic::Lea if self.pointer(instruction, has_fixed_addresses) == Pointer::Plain => {
                Kind::Offset
            }
            _ => Kind::Unknown,
        };
        Value::of(kind, low)
    }

    /// `written` has the general registers that the instruction may change, and `replaces_first`
    /// says that it always changes its first operand.
    pub fn run(
        &mut self,
        instruction: &Instruction,
        written: u32,
        replaces_first: bool,
        has_fixed_addresses: bool,
    ) {
        if matches!(
            instruction.flow_control(),
            FlowControl::Call | FlowControl::IndirectCall
        ) {
            // Assembly passes results in any register.
            self.values = Self::at_entry(None).values;
            return;
        }
        let first = instruction.op0_register();
        let result = (replaces_first && (first.is_gpr32() || first.is_gpr64()))
            .then(|| self.result(instruction, has_fixed_addresses));
        for register in members(written) {
            self.values[register as usize] = Value::default();
        }
        if let Some(result) = result {
            self.values[number(first) as usize] = result;
        }
        match instruction.mnemonic() {
            Mnemonic::Cdqe => self.values[RAX as usize] = Value::offset(Low::default()),
            Mnemonic::Std => self.is_downward = Some(true),
            Mnemonic::Cld => self.is_downward = Some(false),
            _ => {}
        }
        self.values[RSP as usize] = Value::frame(0);
    }
}

/// The second operand, if it is a number.
pub fn constant(instruction: &Instruction) -> Option<u64> {
    (instruction.op_count() == 2 && instruction.op1_kind() != OpKind::Register)
        .then(|| instruction.try_immediate(1).ok())
        .flatten()
}
