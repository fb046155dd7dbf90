//! What each instruction does to the pointers in registers and stack slots.

use std::collections::{BTreeMap, BTreeSet};

use harden_elf::{Image, Vaddr};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::state::State;
use super::value::{Frame, Value};
use crate::plan::registers::{RBP, RSP, SYSTEM_CALL_ARGUMENTS};

/// Keeps the slots of a realigned or growing frame apart from those above.
const UNKNOWN_GAP: i64 = -(1 << 24);

/// What is known of an instruction that makes a [`Value`], other than a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Address(u64),
    /// It loads this word of the file's data.
    Global(u64),
    /// It adds to the thread pointer.
    ThreadLocal,
}

/// What a function's instructions do, other than its calls.
#[derive(Default)]
pub struct Notes {
    /// Instructions that touch memory through a pointer, other than its own frame.
    pub accesses: Vec<(Vaddr, Value)>,
    pub sources: BTreeMap<u64, Source>,
    /// Pointers stored outside the frame, with the word of the file's data if they go to one.
    pub stores: Vec<(Option<u64>, Value)>,
    /// If loads are named: the sources to which more than a constant is added.
    pub advanced: BTreeSet<u64>,
    pub instruction_count: usize,
    pub makes_system_call: bool,
    pub reads_return_address: bool,
}

pub struct Machine<'a> {
    image: &'a Image,
    info: InstructionInfoFactory,
    notes: Notes,
    is_recording: bool,
    /// Each load from outside the frame makes a value of its own.
    names_loads: bool,
    /// Slots from here up may be written through a pointer that other code was given.
    lowest_escaped: i64,
}

impl<'a> Machine<'a> {
    pub fn new(image: &'a Image) -> Self {
        Self {
            image,
            info: InstructionInfoFactory::new(),
            notes: Notes::default(),
            is_recording: false,
            names_loads: false,
            lowest_escaped: 0,
        }
    }

    pub fn naming_loads(mut self) -> Self {
        self.names_loads = true;
        self
    }

    pub fn start_recording(&mut self) {
        self.is_recording = true;
    }

    pub fn finish(self) -> Notes {
        self.notes
    }

    /// Other code may store pointers through this one.
    pub fn escape(&mut self, pointer: Value) {
        match pointer.frame {
            Frame::At(offset) => self.lowest_escaped = self.lowest_escaped.min(offset),
            Frame::Somewhere => self.lowest_escaped = i64::MIN,
            Frame::Outside => {}
        }
    }

    fn source(&mut self, instruction: &Instruction, source: Source) -> Value {
        self.notes.sources.insert(instruction.ip(), source);
        Value::made_by(instruction.ip())
    }

    fn is_absolute(&self, number: u64) -> bool {
        let holds =
            |s: &harden_elf::Segment| s.is_load() && (s.vaddr.0..s.end().0).contains(&number);
        !self.image.is_position_independent() && self.image.segments().iter().any(holds)
    }

    /// An offset that is added to a known address leads nowhere else, whatever it came from.
    fn sum(&mut self, one: Value, other: Value) -> Value {
        if self.names_loads {
            self.notes.advanced.extend(one.or(other).sources());
        }
        let is_known = |value: &Value| {
            let is_address = |at| matches!(self.notes.sources.get(&at), Some(Source::Address(_)));
            !value.is_number()
                && !value.loaded
                && value.arguments == 0
                && value.sources().all(is_address)
        };
        let known = [one, other].into_iter().find(is_known);
        known.unwrap_or(one.or(other)).moved(None)
    }

    fn address(&mut self, instruction: &Instruction, state: &State) -> Value {
        let distance = instruction.memory_displacement64();
        if instruction.is_ip_rel_memory_operand() || self.is_absolute(distance) {
            return self.source(instruction, Source::Address(distance));
        }
        let base = state
            .get(instruction.memory_base())
            .moved(Some(distance as i64));
        match (instruction.memory_index(), instruction.memory_index_scale()) {
            _ if base.thread => self.source(instruction, Source::ThreadLocal),
            (Register::None, _) => base,
            (index, 1) => self.sum(base, state.get(index)),
            _ => base.moved(None),
        }
    }

    fn global(&self, instruction: &Instruction) -> Option<u64> {
        let is_plain = instruction.memory_base() == Register::None
            && instruction.memory_index() == Register::None
            && self.is_absolute(instruction.memory_displacement64());
        (is_plain || instruction.is_ip_rel_memory_operand())
            .then(|| instruction.memory_displacement64())
    }

    fn load(&mut self, from: Value, state: &State) -> Value {
        let Frame::At(offset) = from.frame else {
            return Value::loaded();
        };
        self.notes.reads_return_address |= offset == 0;
        match state.slots.get(&offset) {
            _ if from != Value::in_frame(from.frame) => Value::loaded(),
            Some(&known) => known,
            None if offset >= self.lowest_escaped => Value::loaded(),
            None => Value::default(),
        }
    }

    /// Other code has run, and may have stored pointers in the slots that it can reach.
    pub fn share_slots(&self, state: &mut State) {
        let shared = state.slots.range_mut(self.lowest_escaped..);
        shared.for_each(|(_, value)| value.loaded = true);
    }

    fn store(&mut self, to: Value, global: Option<u64>, value: Value, state: &mut State) {
        match to.frame {
            Frame::At(offset) => drop(state.slots.insert(offset, value)),
            _ if value.is_number() => {}
            _ => {
                self.escape(value);
                (self.notes.stores).extend(self.is_recording.then_some((global, value)));
            }
        }
    }

    fn read(&mut self, instruction: &Instruction, operand: u32, state: &State) -> Value {
        match instruction.op_kind(operand) {
            OpKind::Register => state.get(instruction.op_register(operand)),
            OpKind::Memory if instruction.memory_size().size() != 8 => Value::default(),
            OpKind::Memory if instruction.memory_segment() == Register::FS => {
                match instruction.memory_displacement64() {
                    0 if instruction.memory_base() == Register::None => Value::thread(),
                    _ => Value::loaded(),
                }
            }
            OpKind::Memory => match self.global(instruction) {
                Some(word) => self.source(instruction, Source::Global(word)),
                None => {
                    let from = self.address(instruction, state);
                    match self.names_loads && !from.is_frame() {
                        true => Value::made_by(instruction.ip()),
                        false => self.load(from, state),
                    }
                }
            },
            _ => match instruction.try_immediate(operand) {
                Ok(number) if self.is_absolute(number) => {
                    self.source(instruction, Source::Address(number))
                }
                _ => Value::default(),
            },
        }
    }

    fn write(&mut self, instruction: &Instruction, operand: u32, value: Value, state: &mut State) {
        if instruction.op_kind(operand) == OpKind::Memory {
            let global = self.global(instruction);
            let to = self.address(instruction, state);
            if to == state.registers[RSP] {
                state.stack(value);
            }
            return self.store(to, global, value, state);
        }
        let register = instruction.op_register(operand).full_register();
        if register.is_gpr64() {
            state.registers[register.number()] = value;
        }
    }

    fn note_accesses(&mut self, instruction: &Instruction, state: &State) {
        self.notes.instruction_count += 1;
        let mut pointers = Vec::new();
        if instruction.mnemonic() == Mnemonic::Syscall {
            self.notes.makes_system_call = true;
            pointers.extend(SYSTEM_CALL_ARGUMENTS.map(|register| state.registers[register]));
        } else if instruction.is_string_instruction() {
            let used = self.info.info(instruction).used_memory().iter();
            pointers.extend(used.map(|memory| state.get(memory.base())));
        } else if instruction.op_kinds().any(|kind| kind == OpKind::Memory)
            && !self.info.info(instruction).used_memory().is_empty()
            && self.global(instruction).is_none()
        {
            pointers.push(self.address(instruction, state));
        }
        let pointer = pointers.into_iter().reduce(Value::or);
        let outside = pointer.filter(|p| p.is_number() || *p != Value::in_frame(p.frame));
        (self.notes.accesses).extend(outside.map(|pointer| (Vaddr(instruction.ip()), pointer)));
    }

    fn calculate(&mut self, instruction: &Instruction, state: &State) -> Value {
        let (old, other) = (
            self.read(instruction, 0, state),
            self.read(instruction, 1, state),
        );
        let constant = instruction
            .try_immediate(1)
            .ok()
            .map(|number| number as i64);
        let is_stack = instruction.op0_register() == Register::RSP;
        match (instruction.mnemonic(), constant) {
            (Mnemonic::Add, _) if old.thread || other.thread => {
                self.source(instruction, Source::ThreadLocal)
            }
            (Mnemonic::Add, Some(_)) if other.is_number() => old.moved(constant),
            (Mnemonic::Sub, Some(by)) => old.moved(Some(by.wrapping_neg())),
            _ if is_stack => old.moved(Some(UNKNOWN_GAP)),
            (Mnemonic::Add, _) => self.sum(old, other),
            (Mnemonic::Sub, _) if old.moved(None) == other.moved(None) => Value::default(),
            // A mask that keeps only low bits leaves a remainder, not a pointer.
            (Mnemonic::And, Some(0..)) => Value::default(),
            _ => old.moved(None),
        }
    }

    fn pop(&mut self, state: &mut State) -> Value {
        let value = self.load(state.registers[RSP], state);
        state.registers[RSP] = state.registers[RSP].moved(Some(8));
        value
    }

    pub fn step(&mut self, instruction: &Instruction, state: &mut State) {
        use Mnemonic::*;
        if self.is_recording {
            self.note_accesses(instruction, state);
        }
        if instruction.op0_register().full_register() == Register::RAX {
            state.counts_vectors = matches!(instruction.try_immediate(1), Ok(1..=8));
        }
        let is_wide = match instruction.op0_kind() {
            OpKind::Memory => instruction.memory_size().size() == 8,
            _ => instruction.op0_register().is_gpr64(),
        };
        let value = match instruction.mnemonic() {
            Call | Ret => return,
            Push => {
                let value = self.read(instruction, 0, state);
                let is_saved = matches!(instruction.op0_register().number(), 3 | 5 | 12..)
                    && value.is_number()
                    && matches!(state.registers[RSP].frame, Frame::At(-40..));
                if !is_saved {
                    state.stack(value);
                }
                state.registers[RSP] = state.registers[RSP].moved(Some(-8));
                return self.store(state.registers[RSP], None, value, state);
            }
            Pop => self.pop(state),
            Leave => {
                state.registers[RSP] = state.registers[RBP];
                state.registers[RBP] = self.pop(state);
                return;
            }
            Mov if is_wide || instruction.try_immediate(1).is_ok() => {
                self.read(instruction, 1, state)
            }
            Lea if is_wide => self.address(instruction, state),
            Add | Sub | And | Or if is_wide => self.calculate(instruction, state),
            Inc | Dec if is_wide => self.read(instruction, 0, state).moved(None),
            Xchg if is_wide => {
                let (old, other) = (
                    self.read(instruction, 0, state),
                    self.read(instruction, 1, state),
                );
                self.write(instruction, 1, old, state);
                other
            }
            Cmova | Cmovae | Cmovb | Cmovbe | Cmove | Cmovg | Cmovge | Cmovl | Cmovle | Cmovne
            | Cmovns | Cmovs
                if is_wide =>
            {
                self.read(instruction, 0, state)
                    .or(self.read(instruction, 1, state))
            }
            Movq | Vmovq | Pextrq | Vpextrq | Movhps | Movlps if is_wide => Value::loaded(),
            _ => return self.clobber(instruction, state),
        };
        self.write(instruction, 0, value, state);
    }

    fn clobber(&mut self, instruction: &Instruction, state: &mut State) {
        // Compilers store pairs of pointers from vector registers.
        if instruction.op1_register().is_xmm() && instruction.op0_kind() == OpKind::Memory {
            let to = self.address(instruction, state);
            for half in [0, 8]
                .into_iter()
                .filter(|_| matches!(to.frame, Frame::At(_)))
            {
                self.store(to.moved(Some(half)), None, Value::loaded(), state);
            }
        }
        for index in [0, 1] {
            if index < instruction.op_count() && instruction.op0_register().is_xmm() {
                self.escape(state.get(instruction.op_register(index)));
            }
        }
        if instruction.is_string_instruction() {
            return;
        }
        for used in self.info.info(instruction).used_registers() {
            let register = used.register().full_register();
            let is_written = !matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
            if is_written && register.is_gpr64() && register != Register::RSP {
                state.registers[register.number()] = Value::default();
            }
        }
    }
}
