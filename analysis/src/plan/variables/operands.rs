//! Reads and writes operands, and notes each constant in them that names data.

use iced_x86::{Mnemonic, OpKind, Register};

use super::Field;
use super::graph::{Origin, Use, cell};
use super::layout::{MOST_BIAS, Proof, THREAD};
use super::step::{Machine, number_of};
use super::value::{Node, Value};

impl Machine<'_> {
    fn origin(&self, is_immediate: bool, target: i64, proof: Proof) -> Option<(u32, Origin)> {
        let (offset, size) = match is_immediate {
            true => (self.fields.immediate_offset(), self.fields.immediate_size()),
            false => (
                self.fields.displacement_offset(),
                self.fields.displacement_size(),
            ),
        };
        let field = Field {
            instruction: self.at(),
            offset: offset as u8,
            size: size as u8,
        };
        let origin = Origin {
            target,
            field: Some(field),
            function: self.function,
            direct: None,
            proof,
        };
        // A linker fills in no shorter field.
        (size >= 4).then_some((field.at().0 as u32, origin))
    }

    fn taken(&mut self, origin: Option<(u32, Origin)>) -> Option<Value> {
        let (place, origin) = origin?;
        self.graph.origins.insert(place, origin);
        Some(Value::of(Node::Taken(place)))
    }

    /// A displacement or an immediate that is added to `rest`.
    fn constant(&mut self, is_immediate: bool, number: i64, rest: Value) -> Value {
        let (layout, plain) = (self.layout, Value::constant(number));
        if rest.has(Node::Stack) {
            return plain;
        }
        if !layout.image.is_position_independent() && number < THREAD / 2 && layout.is_near(number)
        {
            let origin = self.origin(is_immediate, number, Proof::Likely);
            return self.taken(origin).unwrap_or(plain);
        }
        if !self.with_thread_locals || rest.bases().any(|base| matches!(base, Node::Taken(_))) {
            return plain;
        }
        let depth = layout.image.tls_depth().min(u32::MAX.into()) as i64;
        // Only a block's end has the offset 0, which no compiler would spell in four bytes.
        let is_offset = (-depth - MOST_BIAS..0).contains(&number)
            || number == 0 && (!is_immediate || self.instruction.mnemonic() == Mnemonic::Add);
        let origin =
            is_offset.then(|| self.origin(is_immediate, THREAD + depth + number, Proof::Certain));
        let Some((place, origin)) = origin.flatten() else {
            return plain;
        };
        self.graph.offsets.insert(place, origin);
        Value::of(Node::Offset(place))
    }

    /// Turns the sum of the thread pointer and an offset into a variable's address.
    pub fn with_thread_local(&mut self, value: Value) -> Value {
        let offset = value.bases().find_map(|base| match base {
            Node::Offset(place) => Some(place),
            _ => None,
        });
        let Some(place) = offset.filter(|_| value.has(Node::Thread)) else {
            if self.is_recording && value.has(Node::Thread) {
                self.graph.obscure.extend(value.bases());
            }
            return value;
        };
        let rest = value.without(Node::Thread).without(Node::Offset(place));
        let taken = self.taken(
            self.graph
                .offsets
                .get(&place)
                .map(|&origin| (place, origin)),
        );
        taken.and_then(|taken| rest.plus(taken, 1)).unwrap_or(value)
    }

    fn register(&mut self, register: Register) -> Value {
        match number_of(register) {
            None if register == Register::None => Value::constant(0),
            Some(number) => {
                self.state.unread &= !(1 << number);
                let value = self.state.registers[number];
                if register.size() >= 4 {
                    value
                } else {
                    self.number()
                }
            }
            None => self.number(),
        }
    }

    fn has_plain_address(&self) -> bool {
        let instruction = &self.instruction;
        matches!(instruction.memory_base(), Register::None | Register::RIP)
            && instruction.memory_index() == Register::None
    }

    fn is_thread_pointer(&self) -> bool {
        self.instruction.memory_segment() == Register::FS
            && self.has_plain_address()
            && self.instruction.memory_displacement64() == 0
    }

    pub fn find_address(&mut self) {
        let instruction = self.instruction;
        if !instruction.op_kinds().any(|kind| kind == OpKind::Memory) {
            return;
        }
        let number = instruction.memory_displacement64() as i64;
        self.address = if self.is_thread_pointer() {
            self.number()
        } else if instruction.is_ip_rel_memory_operand() {
            let is_data = self.layout.is_near(number) || self.layout.is_in_got(number);
            let origin = self
                .origin(false, number, Proof::Certain)
                .filter(|_| is_data);
            self.taken(origin).unwrap_or(self.number())
        } else {
            let base = self.register(instruction.memory_base());
            let index = self.register(instruction.memory_index());
            let mut rest = self.sum(base, index, instruction.memory_index_scale().into());
            if instruction.memory_segment() == Register::FS {
                rest = self.sum(rest, Value::of(Node::Thread), 1);
            }
            // With 32-bit registers, the displacement is not sign-extended.
            let is_short =
                instruction.memory_base().is_gpr32() || instruction.memory_index().is_gpr32();
            let number = if is_short {
                i64::from(number as i32)
            } else {
                number
            };
            let displacement = self.constant(false, number, rest);
            self.sum(displacement, rest, 1)
        };
        if instruction.mnemonic() == Mnemonic::Lea {
            return;
        }
        let size = instruction.memory_size().size().max(1) as i64;
        match self.address.as_node() {
            Some(Node::Taken(place)) if self.has_plain_address() => {
                if let Some(origin) = self.graph.origins.get_mut(&place) {
                    (origin.direct, origin.proof) = (Some(size), Proof::Certain);
                }
            }
            _ => self.note(self.address, Use::Access(self.at(), Value::constant(size))),
        }
    }

    /// The address, if it is a constant.
    fn fixed(&self, address: Value) -> Option<i64> {
        let Node::Taken(place) = address.as_node()? else {
            return None;
        };
        Some(
            self.graph
                .origins
                .get(&place)?
                .target
                .wrapping_add(address.offset),
        )
    }

    fn load(&mut self) -> Value {
        let (address, size) = (self.address, self.instruction.memory_size().size());
        if self.is_thread_pointer() {
            return Value::of(Node::Thread);
        }
        if let Some(slot) = address.as_slot() {
            self.loaded.insert(slot);
            let value = self
                .state
                .slots
                .get(&slot)
                .filter(|_| size == 4 || size == 8);
            return value.copied().unwrap_or(self.number());
        }
        match self.fixed(address) {
            _ if size != 8 => self.number(),
            Some(at) => {
                if self.is_recording && self.layout.is_in_got(at) {
                    let reader = self.at();
                    self.graph.slot_readers.entry(at).or_default().push(reader);
                }
                self.either(&[Value::of(cell(at))])
            }
            None => self.either(&[Value::of(Node::Field(address.offset as i32))]),
        }
    }

    pub fn store(&mut self, address: Value, size: usize, value: Value) {
        if let Some(slot @ ..0) = address.as_slot() {
            let covered = slot..slot.saturating_add(size as i32);
            self.state.slots.retain(|at, _| !covered.contains(at));
            if size == 4 || size == 8 {
                self.state.slots.insert(slot, value);
                self.stored
                    .extend(self.is_recording.then_some((slot, value)));
            }
            return;
        }
        match self.fixed(address) {
            _ if size != 8 => {}
            Some(at) => self.note(value, Use::Flow(cell(at))),
            None => self.note(value, Use::Lost(Some(address.offset as i32))),
        }
    }

    pub fn read(&mut self, operand: u32) -> Value {
        use Mnemonic::*;
        let instruction = self.instruction;
        let number = match (
            instruction.op_kind(operand),
            instruction.try_immediate(operand),
        ) {
            (OpKind::Register, _) => return self.register(instruction.op_register(operand)),
            (OpKind::Memory, _) => return self.load(),
            (OpKind::Immediate32 | OpKind::Immediate8to32, Ok(number)) => i64::from(number as i32),
            (_, Ok(number)) => number as i64,
            _ => return self.number(),
        };
        let first = number_of(instruction.op0_register()).map(|own| self.state.registers[own]);
        let zero = Value::constant(0);
        match instruction.mnemonic() {
            Mov | Push | Cmp => self.constant(true, number, zero),
            Add | Sub => self.constant(true, number, first.unwrap_or(zero)),
            _ => Value::constant(number),
        }
    }

    pub fn write(&mut self, operand: u32, value: Value) {
        let register = self.instruction.op_register(operand);
        match (self.instruction.op_kind(operand), number_of(register)) {
            (OpKind::Memory, _) => {
                self.store(self.address, self.instruction.memory_size().size(), value);
            }
            (_, Some(number)) if register.size() >= 4 => self.state.set(number, value),
            (_, Some(number)) => self.state.set(number, self.number()),
            _ => {}
        }
    }
}
