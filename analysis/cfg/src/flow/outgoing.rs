//! Which words at the top of the stack have been written, and so may be arguments of the next call.

use harden_elf::Vaddr;
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::effect::Effect;
use super::registers::{CALLEE_SAVED, R10_R11, RAX, RSP};
use super::{Heights, Registers};

const WORD: i64 = 8;
const WORDS: usize = u8::MAX as usize;
/// Before an argument that is aligned to 64 bytes.
const LONGEST_GAP: usize = 7;

/// An address on the stack. Realigned and variable frames have no height, so it counts from where
/// rsp was at `anchor`: the function's entry, or the last place where track of it was lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub anchor: Vaddr,
    pub offset: i64,
}

impl Place {
    fn plus(self, distance: i64) -> Place {
        Place {
            offset: self.offset.wrapping_add(distance),
            ..self
        }
    }
}

/// Later ones are surer to be arguments.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Word {
    Unwritten,
    Stored,
    Pushed,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Outgoing {
    top: Place,
    /// From rsp upwards.
    words: Vec<Word>,
    /// Registers that hold no argument, and still have the caller's value. A push only saves them.
    untouched: u16,
}

#[derive(Clone, Copy)]
enum Value {
    Unknown,
    Number(i64),
    /// With an index into [`Scan::taken`], unless it is rsp itself.
    Address(Place, Option<usize>),
}

/// What is learnt in the course of one block.
pub(super) struct Scan {
    values: [Value; 16],
    /// Addresses put in registers. Compilers also do that to store a structure that is an argument,
    /// so one is struck out when it is stored through.
    taken: Vec<Option<Place>>,
    read: Vec<Place>,
    /// rsp may be copied only to be put back, which says nothing of the word that it points to.
    saves_rsp: bool,
}

impl Scan {
    pub fn new(saves_rsp: bool) -> Scan {
        Scan {
            values: [Value::Unknown; 16],
            taken: Vec::new(),
            read: Vec::new(),
            saves_rsp,
        }
    }

    /// The words that the block shows to be the function's own variables.
    pub fn variables(self) -> impl Iterator<Item = Place> {
        self.taken.into_iter().flatten().chain(self.read)
    }

    pub fn is_zero(&self, register: Register) -> bool {
        matches!(self.values[register.number()], Value::Number(0))
    }
}

impl Outgoing {
    pub fn at(anchor: Vaddr, is_entry: bool) -> Outgoing {
        let untouched = if is_entry {
            CALLEE_SAVED | RAX | R10_R11
        } else {
            0
        };
        Outgoing {
            top: Place { anchor, offset: 0 },
            words: Vec::new(),
            untouched,
        }
    }

    /// Adds another path to the block at `start`.
    pub fn join(&mut self, other: &Outgoing, start: Vaddr) {
        if self.top != other.top {
            self.top = Place {
                anchor: start,
                offset: 0,
            };
        }
        self.untouched &= other.untouched;
        self.words
            .resize(self.words.len().max(other.words.len()), Word::Unwritten);
        for (word, other) in self.words.iter_mut().zip(&other.words) {
            *word = *other.max(word);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.words.iter().all(|&word| word == Word::Unwritten)
    }

    /// How many words a call from here may pass.
    pub fn count(&self, is_variable: impl Fn(Place) -> bool) -> u8 {
        let mut count = 0;
        for (index, &word) in self.words.iter().enumerate() {
            let place = self.top.plus(index as i64 * WORD);
            if index - count > LONGEST_GAP || (word != Word::Pushed && is_variable(place)) {
                break;
            }
            if word != Word::Unwritten {
                count = index + 1;
            }
        }
        count as u8
    }

    pub fn return_from_call(&mut self, took_words: bool) {
        self.untouched &= CALLEE_SAVED;
        if took_words {
            self.words.clear();
        }
    }

    pub fn run(
        &mut self,
        instruction: &Instruction,
        scan: &mut Scan,
        info: &mut InstructionInfoFactory,
    ) {
        scan.values[Register::RSP.number()] = Value::Address(self.top, None);
        self.access(instruction, scan, info);
        let result = self.result(instruction, scan);
        let changed = Effect::of(instruction, info).makes.general;
        for (number, value) in scan.values.iter_mut().enumerate() {
            if changed & 1 << number != 0 {
                *value = Value::Unknown;
            }
        }
        if let Some((register, value)) = result {
            scan.values[register.full_register().number()] = value;
        }
        if changed & RSP != 0 {
            let here = Heights {
                rsp: Some(0),
                rbp: None,
            };
            self.move_top(
                here.after(instruction, info).rsp,
                Vaddr(instruction.next_ip()),
            );
        }
        let saves = Registers::of(instruction.op0_register()).general & self.untouched & !RSP != 0;
        if instruction.mnemonic() == Mnemonic::Push && !saves {
            self.write(self.top, WORD, Word::Pushed);
        }
        self.untouched &= !changed;
    }

    fn move_top(&mut self, distance: Option<i64>, next: Vaddr) {
        let Some(distance) = distance.filter(|distance| distance % WORD == 0) else {
            self.top = Place {
                anchor: next,
                offset: 0,
            };
            return self.words.clear();
        };
        self.top = self.top.plus(distance);
        let count = (distance / WORD).unsigned_abs().min(WORDS as u64) as usize;
        if distance > 0 {
            self.words.drain(..count.min(self.words.len()));
        } else if !self.words.is_empty() {
            self.words.splice(..0, vec![Word::Unwritten; count]);
            self.words.truncate(WORDS);
        }
    }

    fn write(&mut self, place: Place, bytes: i64, how: Word) {
        let start = place.offset.wrapping_sub(self.top.offset);
        if place.anchor != self.top.anchor || !(0..WORDS as i64 * WORD).contains(&start) {
            return;
        }
        let end = (start.saturating_add(bytes.max(1)) as usize)
            .div_ceil(WORD as usize)
            .min(WORDS);
        self.words
            .resize(self.words.len().max(end), Word::Unwritten);
        self.words[(start / WORD) as usize..end].fill(how);
    }

    fn access(
        &mut self,
        instruction: &Instruction,
        scan: &mut Scan,
        info: &mut InstructionInfoFactory,
    ) {
        let is_explicit = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        if instruction.is_stack_instruction() && !is_explicit {
            return;
        }
        let is_copy = instruction.op1_kind() == OpKind::MemorySegRSI;
        for used in info.info(instruction).used_memory() {
            let Value::Address(base, taken) = scan.value(used.base()) else {
                continue;
            };
            let is_indexed = used.index() != Register::None;
            let place = base.plus(used.displacement() as i64);
            // An index may have a bias, so that the displacement lies outside the array.
            if is_indexed && place != self.top {
                continue;
            }
            match used.access() {
                OpAccess::Read | OpAccess::CondRead => scan.read.push(Place {
                    offset: place.offset & -WORD,
                    ..place
                }),
                OpAccess::Write | OpAccess::CondWrite
                    if is_copy || !instruction.is_string_instruction() =>
                {
                    let bytes = scan.bytes(instruction).filter(|_| !is_indexed);
                    self.write(place, bytes.unwrap_or(i64::MAX), Word::Stored);
                    taken.into_iter().for_each(|index| scan.taken[index] = None);
                }
                _ => {}
            }
        }
    }

    /// The register that gets a value which is worth knowing.
    fn result(&self, instruction: &Instruction, scan: &mut Scan) -> Option<(Register, Value)> {
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        let constant = instruction
            .try_immediate(1)
            .ok()
            .map(|constant| constant as i64);
        let (register, source, distance) = match instruction.mnemonic() {
            _ if instruction.op1_kind() == OpKind::MemorySegRSI => {
                (Register::RDI, Register::RDI, scan.bytes(instruction)?)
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
        let value = match scan.value(source) {
            Value::Address(place, taken) => {
                let place = place.plus(distance);
                let word = Place {
                    offset: place.offset.wrapping_add(WORD - 1) & -WORD,
                    ..place
                };
                let taken = taken.unwrap_or_else(|| {
                    scan.taken
                        .push(Some(word).filter(|_| distance != 0 || !scan.saves_rsp));
                    scan.taken.len() - 1
                });
                match register {
                    // What is stored through a frame pointer is a variable.
                    Register::RBP => Value::Unknown,
                    _ => Value::Address(place, Some(taken)),
                }
            }
            Value::Number(number) => Value::Number(number.wrapping_add(distance)),
            Value::Unknown => Value::Unknown,
        };
        Some((register, value))
    }
}

impl Scan {
    fn value(&self, register: Register) -> Value {
        match register.is_gpr64() || register.is_gpr32() {
            true => self.values[register.number()],
            false => Value::Unknown,
        }
    }

    /// How much an instruction stores, with all its repeats.
    fn bytes(&self, instruction: &Instruction) -> Option<i64> {
        let size = instruction.memory_size().size() as i64;
        match (instruction.has_rep_prefix(), self.value(Register::RCX)) {
            (false, _) => Some(size),
            (true, Value::Number(count)) => size.checked_mul(count),
            (true, _) => None,
        }
    }
}
