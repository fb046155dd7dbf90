//! The registers and stack slots at one instruction.

use std::collections::BTreeMap;

use harden_elf::Vaddr;

use super::value::{Node, Value};
use crate::plan::registers::{ARGUMENTS, RSP};

/// Keeps the frame of code that was entered who knows how apart from any caller's arguments.
const UNKNOWN_DEPTH: i64 = -1 << 20;

#[derive(Clone, PartialEq, Eq)]
pub struct State {
    pub registers: [Value; 16],
    /// By offset from the stack pointer at the entry, which is negative.
    pub slots: BTreeMap<i32, Value>,
    /// Registers that were written and not read since, as a call's arguments are.
    pub unread: u16,
    /// Registers that were not written since the last call, and so are no arguments.
    pub stale: u16,
}

impl State {
    pub fn at(start: Vaddr, is_entry: bool) -> Self {
        let start = start.0 as u32;
        let mut registers = [Value::of(Node::Number(start)); 16];
        registers[RSP] = Value::of(Node::Stack).moved(if is_entry { 0 } else { UNKNOWN_DEPTH });
        for (register, number) in ARGUMENTS.into_iter().zip(0..).filter(|_| is_entry) {
            registers[register] = Value::of(Node::Argument(start, number));
        }
        Self {
            registers,
            slots: BTreeMap::new(),
            unread: 0,
            stale: 0,
        }
    }

    pub fn set(&mut self, register: usize, value: Value) {
        self.registers[register] = value;
        self.unread |= 1 << register;
        self.stale &= !(1 << register);
    }

    /// A location is a register's number or a slot's offset.
    pub fn get(&self, location: i32) -> Option<Value> {
        match usize::try_from(location) {
            Ok(register) => self.registers.get(register).copied(),
            Err(_) => self.slots.get(&location).copied(),
        }
    }

    pub fn locations_mut(&mut self) -> impl Iterator<Item = (i32, &mut Value)> {
        let slots = self.slots.iter_mut().map(|(&at, value)| (at, value));
        (0..).zip(&mut self.registers).chain(slots)
    }

    /// Joins all but the values. A slot that only one way fills keeps that value.
    pub fn meet(&mut self, other: &Self) {
        self.unread &= other.unread;
        self.stale |= other.stale;
        for (&at, &value) in &other.slots {
            self.slots.entry(at).or_insert(value);
        }
    }
}
