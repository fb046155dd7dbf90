//! The pointers in registers and stack slots at one instruction.

use std::collections::BTreeMap;

use iced_x86::Register;

use super::value::{Frame, Value};
use crate::plan::registers::{ARGUMENTS, RSP};

#[derive(Clone, Default)]
pub struct State {
    pub registers: [Value; 16],
    pub slots: BTreeMap<i64, Value>,
    /// For the next call; see [`super::routine::Call`].
    pub stacked: Option<Value>,
    pub counts_vectors: bool,
}

impl State {
    pub fn at_entry() -> Self {
        let mut state = Self::default();
        for (index, register) in ARGUMENTS.into_iter().enumerate() {
            state.registers[register] = Value::argument(index);
        }
        state.registers[RSP] = Value::in_frame(Frame::At(0));
        state
    }

    pub fn unknown() -> Self {
        let mut registers = [Value::loaded(); 16];
        registers[RSP] = Value::in_frame(Frame::Somewhere);
        Self {
            registers,
            ..Self::default()
        }
    }

    /// Returns whether that changed anything.
    pub fn join(&mut self, other: &Self) -> bool {
        let mut changed = false;
        let mut add = |ours: &mut Value, theirs: Value| {
            let joined = ours.or(theirs);
            changed |= std::mem::replace(ours, joined) != joined;
        };
        for (ours, &theirs) in self.registers.iter_mut().zip(&other.registers) {
            add(ours, theirs);
        }
        for (&offset, &theirs) in &other.slots {
            add(self.slots.entry(offset).or_default(), theirs);
        }
        let (was_stacked, counted) = (self.stacked.is_some(), self.counts_vectors);
        if let Some(theirs) = other.stacked {
            add(self.stacked.get_or_insert_default(), theirs);
        }
        self.counts_vectors |= other.counts_vectors;
        changed || (was_stacked, counted) != (self.stacked.is_some(), self.counts_vectors)
    }

    pub fn stack(&mut self, value: Value) {
        self.stacked = Some(self.stacked.unwrap_or_default().or(value));
    }

    pub fn get(&self, register: Register) -> Value {
        match register.is_gpr64() {
            true => self.registers[register.number()],
            false => Value::default(),
        }
    }
}
