//! Addresses and numbers in registers, followed through one block.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::outgoing::Place;

#[derive(Clone, Copy)]
enum Value {
    Unknown,
    Number(i64),
    /// With an index into [`Scan::taken`], unless it is rsp itself.
    Address(Place, Option<usize>),
}

/// Why a word of the stack is thought to be the function's own, and no argument.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Sign {
    /// It is read, or its address is taken.
    Variable(Place),
    /// rsp is copied when it points here, but perhaps only to be put back after an `alloca`.
    SavedTop(Place),
}

struct Taken {
    place: Place,
    sign: Sign,
    counts: bool,
}

pub(super) struct Scan {
    values: [Value; 16],
    /// Addresses put in registers. Compilers also do that to store a structure that is an argument,
    /// so one stops counting when it is stored through, until it is handed on again.
    taken: Vec<Taken>,
    read: Vec<Sign>,
    restores_rsp: bool,
}

impl Scan {
    pub fn new(restores_rsp: bool) -> Scan {
        Scan {
            values: [Value::Unknown; 16],
            taken: Vec::new(),
            read: Vec::new(),
            restores_rsp,
        }
    }

    pub fn signs(self) -> impl Iterator<Item = Sign> {
        let taken = self.taken.into_iter().filter(|taken| taken.counts);
        taken.map(|taken| taken.sign).chain(self.read)
    }

    pub fn is_zero(&self, register: Register) -> bool {
        matches!(self.value(register), Value::Number(0))
    }

    pub fn set_top(&mut self, top: Place) {
        self.values[Register::RSP.number()] = Value::Address(top, None);
    }

    pub fn place_in(&self, register: Register) -> Option<Place> {
        match self.value(register) {
            Value::Address(place, _) => Some(place),
            _ => None,
        }
    }

    pub fn note_read(&mut self, place: Place) {
        self.read.push(Sign::Variable(place.word()));
    }

    pub fn note_store_through(&mut self, register: Register) {
        if let Value::Address(_, Some(index)) = self.value(register) {
            self.taken[index].counts = false;
        }
    }

    /// How much an instruction stores, with all its repeats.
    pub fn bytes(&self, instruction: &Instruction) -> Option<i64> {
        let size = instruction.memory_size().size() as i64;
        match (instruction.has_rep_prefix(), self.value(Register::RCX)) {
            (false, _) => Some(size),
            (true, Value::Number(count)) => size.checked_mul(count),
            (true, _) => None,
        }
    }

    /// `changed` has the general registers that the instruction may write.
    pub fn run(&mut self, instruction: &Instruction, changed: u16) {
        let result = self.result(instruction);
        for (number, value) in self.values.iter_mut().enumerate() {
            if changed & 1 << number != 0 {
                *value = Value::Unknown;
            }
        }
        if let Some((register, value)) = result {
            self.values[register.number()] = value;
        }
    }

    fn value(&self, register: Register) -> Value {
        match register.is_gpr64() || register.is_gpr32() {
            true => self.values[register.number()],
            false => Value::Unknown,
        }
    }

    /// The register that gets a value which is worth knowing.
    fn result(&mut self, instruction: &Instruction) -> Option<(Register, Value)> {
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        let constant = instruction
            .try_immediate(1)
            .ok()
            .map(|constant| constant as i64);
        let (register, source, distance) = match instruction.mnemonic() {
            _ if instruction.op1_kind() == OpKind::MemorySegRSI => {
                (Register::RDI, Register::RDI, self.bytes(instruction)?)
            }
            _ if !(first.is_gpr32() || first.is_gpr64()) || first == Register::RSP => return None,
            Mnemonic::Xor if first == second => return Some((first, Value::Number(0))),
            Mnemonic::Mov if constant.is_some() => return Some((first, Value::Number(constant?))),
            Mnemonic::Mov => (first, second, 0),
            Mnemonic::Add => (first, first, constant?),
            Mnemonic::Lea if instruction.memory_index() == Register::None => (
                first,
                instruction.memory_base(),
                instruction.memory_displacement64() as i64,
            ),
            _ => return None,
        };
        let value = match self.value(source) {
            Value::Address(place, taken) => {
                let taken = taken.unwrap_or_else(|| self.take(place, distance));
                self.taken[taken].counts |= self.taken[taken].place == place.plus(distance);
                match register {
                    // What is stored through a frame pointer is a variable.
                    Register::RBP => Value::Unknown,
                    _ => Value::Address(place.plus(distance), Some(taken)),
                }
            }
            Value::Number(number) => Value::Number(number.wrapping_add(distance)),
            Value::Unknown => Value::Unknown,
        };
        Some((register, value))
    }

    fn take(&mut self, top: Place, distance: i64) -> usize {
        let sign = match distance {
            0 if self.restores_rsp => Sign::SavedTop(top),
            // Pointers into byte arrays are often one short of the start.
            _ => Sign::Variable(top.plus(distance).plus(1).word()),
        };
        self.taken.push(Taken {
            place: top.plus(distance),
            sign,
            counts: true,
        });
        self.taken.len() - 1
    }
}
