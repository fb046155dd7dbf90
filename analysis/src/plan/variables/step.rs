//! What one instruction does to the unknowns.

use std::collections::HashSet;

use harden_cfg::{Block, Cfg};
use harden_elf::Vaddr;
use iced_x86::{
    ConstantOffsets, Decoder, DecoderOptions, Instruction, InstructionInfoFactory, Mnemonic,
    OpAccess, OpKind, Register,
};

use super::graph::{Graph, Use};
use super::layout::Layout;
use super::state::State;
use super::value::{Node, Value};
use crate::plan::registers::{RAX, RBP, RCX, RDI, RSI, RSP};

/// Sets an aligned frame apart from what was pushed before.
const REALIGNMENT: i64 = -1 << 16;

pub struct Machine<'a> {
    pub layout: &'a Layout<'a>,
    pub cfg: &'a Cfg,
    pub graph: &'a mut Graph,
    pub function: u32,
    pub with_thread_locals: bool,
    pub is_recording: bool,
    pub state: State,
    pub instruction: Instruction,
    pub fields: ConstantOffsets,
    /// The address of the instruction's memory operand.
    pub address: Value,
    pub stored: Vec<(i32, Value)>,
    pub loaded: HashSet<i32>,
    comparisons: Vec<(Value, Value)>,
    info: InstructionInfoFactory,
}

pub fn number_of(register: Register) -> Option<usize> {
    register.is_gpr().then(|| register.full_register().number())
}

impl<'a> Machine<'a> {
    pub fn new(
        layout: &'a Layout<'a>,
        cfg: &'a Cfg,
        graph: &'a mut Graph,
        function: Vaddr,
        with_thread_locals: bool,
    ) -> Self {
        Self {
            layout,
            cfg,
            graph,
            function: function.0 as u32,
            with_thread_locals,
            is_recording: false,
            state: State::at(function, false),
            instruction: Instruction::default(),
            fields: ConstantOffsets::default(),
            address: Value::constant(0),
            stored: Vec::new(),
            loaded: HashSet::new(),
            comparisons: Vec::new(),
            info: InstructionInfoFactory::new(),
        }
    }

    pub fn start_recording(&mut self) {
        self.is_recording = true;
    }

    /// Gives counters their limits, and gives up on slots that only other code can read.
    pub fn finish(&mut self) {
        for (slot, value) in std::mem::take(&mut self.stored) {
            if !self.loaded.contains(&slot) {
                self.graph.add(value, Use::Lost(None));
            }
        }
        for (first, second) in std::mem::take(&mut self.comparisons) {
            for (counter, other) in [(first, second), (second, first)] {
                let join = (counter.as_node()).and_then(|node| self.graph.joins.get_mut(&node));
                if let Some(join) = join.filter(|join| join.step.is_some()) {
                    join.limit.get_or_insert(other);
                }
            }
        }
    }

    pub fn at(&self) -> Vaddr {
        Vaddr(self.instruction.ip())
    }

    pub fn number(&self) -> Value {
        Value::of(Node::Number(self.instruction.ip32()))
    }

    pub fn note(&mut self, value: Value, what: Use) {
        if self.is_recording {
            self.graph.add(value, what);
        }
    }

    pub fn run(&mut self, block: &Block, state: State) -> State {
        self.state = state;
        let bytes = (self.layout.image).read(block.start, (block.end - block.start) as usize);
        let bytes = bytes.unwrap_or_default();
        let mut decoder = Decoder::with_ip(64, bytes, block.start.0, DecoderOptions::NONE);
        while decoder.can_decode() {
            decoder.decode_out(&mut self.instruction);
            self.fields = decoder.get_constant_offsets(&self.instruction);
            if self.instruction.mnemonic() != Mnemonic::Nop {
                self.find_address();
                self.step();
            }
        }
        self.leave(block);
        std::mem::replace(&mut self.state, State::at(block.end, false))
    }

    /// A value that is any one of these.
    pub fn either(&mut self, values: &[Value]) -> Value {
        let node = Node::Made(self.instruction.ip32());
        for &value in values {
            self.note(value, Use::Flow(node));
        }
        Value::of(node)
    }

    /// Somewhere near a value, by an unknown distance.
    fn near(&self, value: Value) -> Value {
        value.plus(self.number(), 1).unwrap_or(value)
    }

    pub fn sum(&mut self, first: Value, second: Value, factor: i64) -> Value {
        if let Some(sum) = first.plus(second, factor) {
            return self.with_thread_local(sum);
        }
        // With too many terms, only what may be the pointer is kept, and one that is subtracted.
        let scaled = second
            .terms()
            .map(|(node, own)| (node, i64::from(own).saturating_mul(factor)));
        let terms: Vec<_> = first
            .terms()
            .map(|own| (own.0, own.1.into()))
            .chain(scaled)
            .collect();
        let with = |factor| {
            terms
                .iter()
                .filter(move |own| own.1 == factor)
                .map(|own| own.0)
        };
        let subtracted = with(-1).find(|node| !matches!(node, Node::Number(_)));
        let rest = subtracted.and_then(|node| self.number().plus(Value::of(node), -1));
        let rest = rest.unwrap_or(self.number());
        if with(1).any(|node| node == Node::Thread) {
            self.graph.obscure.extend(with(1));
        }
        let parts: Vec<_> = with(1)
            .filter_map(|node| rest.plus(Value::of(node), 1))
            .collect();
        self.either(&parts)
    }

    fn compare(&mut self, first: Value, second: Value) {
        if self.is_recording {
            self.comparisons.push((first, second));
        }
        if first.as_constant().is_none() && second.as_constant().is_none() {
            self.note(first, Use::Compared(self.at(), false));
            self.note(second, Use::Compared(self.at(), true));
        }
    }

    fn push(&mut self, value: Value) {
        self.state.registers[RSP] = self.state.registers[RSP].moved(-8);
        self.store(self.state.registers[RSP], 8, value);
    }

    fn pop(&mut self) -> Value {
        let top = self.state.registers[RSP];
        self.state.registers[RSP] = top.moved(8);
        let value = top.as_slot().and_then(|at| self.state.slots.remove(&at));
        value.unwrap_or(self.number())
    }

    fn step(&mut self) {
        use Mnemonic::*;
        let instruction = self.instruction;
        let zero = Value::constant(0);
        let is_idiom = instruction.op0_kind() == OpKind::Register
            && instruction.op1_kind() == OpKind::Register
            && instruction.op0_register() == instruction.op1_register();
        let result = match instruction.mnemonic() {
            _ if instruction.is_string_instruction() => return self.repeat(),
            Call | Jmp => return self.read_target(),
            Mov | Movsxd => self.read(1),
            Lea => self.address,
            Cdqe => return,
            Xor | Sub if is_idiom => zero,
            Add => {
                let (first, second) = (self.read(0), self.read(1));
                self.sum(first, second, 1)
            }
            Sub => {
                let (first, second) = (self.read(0), self.read(1));
                self.compare(first, second);
                match second.bases().any(|base| matches!(base, Node::Taken(_))) {
                    true => self.number(),
                    false => self.sum(first, second, -1),
                }
            }
            Inc => self.read(0).moved(1),
            Dec => self.read(0).moved(-1),
            Neg => zero.plus(self.read(0), -1).unwrap_or(self.number()),
            Not => zero
                .moved(-1)
                .plus(self.read(0), -1)
                .unwrap_or(self.number()),
            Shl | Imul if instruction.op_count() > 1 => {
                let last = instruction.op_count() - 1;
                let (value, by) = (self.read(last - 1), self.read(last).as_constant());
                let is_shift = instruction.mnemonic() == Shl;
                let factor = by.map(|by| if is_shift { 1 << (by & 63) } else { by });
                let product = factor.and_then(|factor| zero.plus(value, factor));
                product.unwrap_or(self.number())
            }
            And | Or => match (self.read(0), self.read(1).as_constant()) {
                (value, _) if value.has(Node::Stack) => value.moved(REALIGNMENT),
                (_, Some(0..)) if instruction.mnemonic() == And => self.number(),
                (value, _) if value.is_difference() => {
                    self.note(value, Use::Lost(None));
                    self.number()
                }
                (value, _) => self.near(value),
            },
            Cmp => {
                let (first, second) = (self.read(0), self.read(1));
                return self.compare(first, second);
            }
            Cmova | Cmovae | Cmovb | Cmovbe | Cmove | Cmovg | Cmovge | Cmovl | Cmovle | Cmovne
            | Cmovno | Cmovnp | Cmovns | Cmovo | Cmovp | Cmovs => {
                let values = [self.read(0), self.read(1)];
                self.either(&values)
            }
            Xchg => {
                let (first, second) = (self.read(0), self.read(1));
                self.write(1, first);
                second
            }
            Push => {
                let value = self.read(0);
                return self.push(value);
            }
            Pop => self.pop(),
            Leave => {
                self.state.registers[RSP] = self.state.registers[RBP];
                self.state.registers[RBP] = self.pop();
                return;
            }
            Syscall => return self.system_call(),
            _ => return self.other(),
        };
        self.write(0, result);
    }

    fn read_target(&mut self) {
        if matches!(
            self.instruction.op0_kind(),
            OpKind::Register | OpKind::Memory
        ) {
            self.read(0);
        }
    }

    fn repeat(&mut self) {
        let instruction = self.instruction;
        let count = match instruction.has_rep_prefix() || instruction.has_repne_prefix() {
            true => self.state.registers[RCX],
            false => Value::constant(1),
        };
        let size = Value::constant(0).plus(count, instruction.memory_size().size() as i64);
        let size = size
            .filter(|size| size.offset >= 0)
            .unwrap_or(self.number());
        for (kind, register) in [(OpKind::MemoryESRDI, RDI), (OpKind::MemorySegRSI, RSI)] {
            if instruction.op_kinds().any(|own| own == kind) {
                let start = self.state.registers[register];
                self.note(start, Use::Access(self.at(), size));
                self.state.registers[register] = self.sum(start, size, 1);
                self.state.stale |= 1 << register;
            }
        }
        if count != Value::constant(1) {
            self.state.registers[RCX] = self.number();
        }
        if instruction.op0_register().is_gpr() && instruction.op1_kind() == OpKind::MemorySegRSI {
            self.state.registers[RAX] = self.number();
        }
    }

    /// Its results are no pointers, unless it puts one in a vector or exchanges it with memory.
    fn other(&mut self) {
        use Mnemonic::*;
        let instruction = self.instruction;
        let keeps = matches!(
            instruction.mnemonic(),
            Movq | Vmovq | Pinsrq | Vpinsrq | Vpbroadcastq | Cmpxchg | Xadd | Movnti | Adc | Sbb
        );
        let info = self.info.info(&instruction);
        let writes = |access| !matches!(access, OpAccess::Read | OpAccess::CondRead);
        let stores = (info.used_memory().iter()).any(|memory| writes(memory.access()));
        let registers = info.used_registers().iter();
        let written = registers.filter(|used| writes(used.access()));
        let written = written.filter_map(|used| number_of(used.register()));
        let written = written.fold(0u16, |mask, register| mask | 1 << register);
        for (operand, kind) in (0..).zip(instruction.op_kinds()) {
            let is_source = kind == OpKind::Register && (operand > 0 || written == 0);
            if kind == OpKind::Memory && stores {
                self.write(operand, self.number());
            } else if kind == OpKind::Memory || is_source {
                let value = self.read(operand);
                if keeps {
                    self.note(value, Use::Lost(None));
                }
            }
        }
        for register in (0..16).filter(|&own| own != RSP && written >> own & 1 != 0) {
            self.state.set(register, self.number());
        }
    }
}
