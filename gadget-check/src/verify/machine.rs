//! Runs instructions on unknown values.
//!
//! Only the few that move values between registers are understood. Any other is an *effect*: it is
//! known by its name and its inputs, and its outputs are new unknowns. Two stretches of code do the
//! same if they have the same effects in the same order, and leave the same registers.

use super::operation::{Address, Field, Flow, General, Operand, Operation, Place, Register};
use super::value::{Unknown, Unknowns, Value};

pub const RSP: usize = 4;
/// The flags follow the general registers.
pub const FLAGS: usize = 16;
pub const NAMES: [&str; 17] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15", "flags",
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Input {
    Value(Value),
    /// A register that only effects touch, so that its name says all.
    Register(u32),
    Memory {
        address: Value,
        /// The index register of a gather or scatter, and its scale.
        vector: Option<(u32, u64)>,
        segment: Option<u32>,
        size: u32,
        writes: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Effect {
    mnemonic: &'static str,
    bits: u32,
    controls: [u32; 4],
    inputs: Vec<Input>,
}

impl Effect {
    fn stack(mnemonic: &'static str, inputs: &[&Value]) -> Self {
        Self {
            mnemonic,
            bits: 64,
            controls: [0; 4],
            inputs: inputs.iter().map(|&v| Input::Value(v.clone())).collect(),
        }
    }

    pub fn push(address: &Value, value: &Value) -> Self {
        Self::stack("push", &[address, value])
    }
}

#[derive(Clone)]
pub struct State {
    pub registers: [Value; 17],
    pub effects: Vec<Effect>,
}

impl State {
    pub fn initial(unknowns: &mut Unknowns) -> Self {
        Self {
            registers: std::array::from_fn(|number| unknowns.value(Unknown::Initial(number))),
            effects: Vec::new(),
        }
    }

    pub fn step(&mut self, operation: &Operation, unknowns: &mut Unknowns) {
        if let Some(value) = self.pushed(operation, unknowns) {
            self.push(&value);
        } else if let Some(register) = popped(operation) {
            let top = self.registers[RSP].clone();
            let value = unknowns.value(Unknown::Output(self.effects.len(), 0));
            self.effects.push(Effect::stack("pop", &[&top]));
            self.registers[RSP] = top.offset(8);
            self.registers[register] = value;
        } else if let Some((register, value)) = self.computed(operation, unknowns) {
            self.write(register, &value, unknowns);
        } else if matches!(operation.flow, Flow::Jump | Flow::Call) {
            self.transfer(operation, unknowns);
        } else if operation.mnemonic != "NOP" {
            self.affect(operation, unknowns);
        }
    }

    /// The value that a 64-bit push of a register, a constant or the flags stores.
    pub fn pushed(&self, operation: &Operation, unknowns: &mut Unknowns) -> Option<Value> {
        match operation.mnemonic {
            "PUSHFQ" => Some(self.registers[FLAGS].clone()),
            "PUSH" if operation.bits == 64 => self.source(operation, 0, unknowns),
            _ => None,
        }
    }

    fn push(&mut self, value: &Value) {
        self.registers[RSP] = self.registers[RSP].offset(-8);
        self.effects.push(Effect::push(&self.registers[RSP], value));
    }

    /// A call is a push and a jump, so that it equals a call to a jump.
    fn transfer(&mut self, operation: &Operation, unknowns: &mut Unknowns) {
        let first = operation.operands.first();
        let through = first.filter(|_| operation.target.is_none());
        let input = through.and_then(|operand| self.input(operand, operation.bits, unknowns));
        if operation.flow == Flow::Call {
            self.push(&unknowns.value(Unknown::Bias).offset(operation.end as i64));
        }
        self.effects.extend(input.map(|input| Effect {
            inputs: vec![input],
            ..Effect::stack("jump", &[])
        }));
    }

    fn computed(&self, operation: &Operation, unknowns: &mut Unknowns) -> Option<(General, Value)> {
        let register = operation.general(0)?;
        let constant = self.read(register, unknowns).as_constant();
        let value = match (operation.mnemonic, operation.place(1), register.field.bits) {
            ("MOV", ..) => self.source(operation, 1, unknowns)?,
            ("LEA", Some(Place::Memory(address)), _) => self.address(&address, unknowns),
            ("NOT", ..) => Value::constant(!constant?),
            ("BSWAP", _, bits @ 32..) => Value::constant(constant?.swap_bytes() >> (64 - bits)),
            _ => return None,
        };
        Some((register, value))
    }

    fn affect(&mut self, operation: &Operation, unknowns: &mut Unknowns) {
        let operands = operation.operands.iter();
        let inputs = operands.filter_map(|operand| self.input(operand, operation.bits, unknowns));
        let mut inputs: Vec<_> = inputs.collect();
        // Its forms take their factors in different orders.
        if operation.mnemonic == "IMUL" {
            inputs.sort();
        }
        let written = operation.operands.iter().filter(|operand| operand.writes);
        for (output, operand) in written.enumerate() {
            let value = unknowns.value(Unknown::Output(self.effects.len(), output));
            match operand.place {
                Place::Register(Register::General(own)) => self.write(own, &value, unknowns),
                Place::Register(Register::Flags) => self.registers[FLAGS] = value,
                _ => {}
            }
        }
        self.effects.push(Effect {
            mnemonic: operation.mnemonic,
            bits: operation.bits,
            controls: operation.controls,
            inputs,
        });
    }

    fn input(&self, operand: &Operand, bits: u32, unknowns: &mut Unknowns) -> Option<Input> {
        Some(match operand.place {
            Place::Register(Register::General(_)) if operand.always_writes => return None,
            Place::Register(Register::General(own)) => Input::Value(self.read(own, unknowns)),
            // Few instructions write every flag, so the old ones always count.
            Place::Register(Register::Flags) => Input::Value(self.registers[FLAGS].clone()),
            Place::Register(Register::Other(name)) => Input::Register(name),
            Place::Immediate(value) => {
                Input::Value(unknowns.part(&Value::constant(value), Field::low(bits)))
            }
            Place::Memory(address) => Input::Memory {
                address: self.address(&address, unknowns),
                vector: match address.index {
                    Some(Register::Other(name)) => Some((name, address.scale)),
                    _ => None,
                },
                segment: address.segment,
                size: address.size,
                writes: operand.writes,
            },
        })
    }

    fn source(
        &self,
        operation: &Operation,
        index: usize,
        unknowns: &mut Unknowns,
    ) -> Option<Value> {
        match operation.place(index)? {
            Place::Register(Register::General(register)) => Some(self.read(register, unknowns)),
            Place::Immediate(value) => Some(Value::constant(value)),
            _ => None,
        }
    }

    fn address(&self, address: &Address, unknowns: &mut Unknowns) -> Value {
        let mut sum = Value::constant(address.displacement);
        if address.is_relative {
            sum = sum.plus(&unknowns.value(Unknown::Bias), 1);
        }
        if let Some(base) = address.base {
            sum = sum.plus(&self.read(base, unknowns), 1);
        }
        if let Some(Register::General(index)) = address.index {
            sum = sum.plus(&self.read(index, unknowns), address.scale);
        }
        unknowns.part(&sum, Field::low(address.bits))
    }

    fn read(&self, register: General, unknowns: &mut Unknowns) -> Value {
        unknowns.part(&self.registers[register.number], register.field)
    }

    fn write(&mut self, register: General, value: &Value, unknowns: &mut Unknowns) {
        let whole = &mut self.registers[register.number];
        *whole = unknowns.written(whole, register.field, value);
    }
}

/// The register that a 64-bit pop fills.
pub fn popped(operation: &Operation) -> Option<usize> {
    match operation.mnemonic {
        "POPFQ" => Some(FLAGS),
        "POP" if operation.bits == 64 => Some(operation.general(0)?.number),
        _ => None,
    }
}
