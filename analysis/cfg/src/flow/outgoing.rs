//! Which words at the top of the stack have been written, and so may be arguments of the next call.

use std::collections::HashSet;

use harden_elf::Vaddr;
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::registers::{CALLEE_SAVED, R10_R11, RAX, RSP};
use super::scan::{Scan, Sign};
use super::{Heights, Registers};

pub(super) const WORD: i64 = 8;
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
    /// The start of the word that it is in.
    pub fn word(self) -> Place {
        Place {
            offset: self.offset & -WORD,
            ..self
        }
    }

    pub fn plus(self, distance: i64) -> Place {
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
    pub fn count(&self, signs: &HashSet<Sign>) -> u8 {
        let mut count = 0;
        for (index, &word) in self.words.iter().enumerate() {
            let place = self.top.plus(index as i64 * WORD);
            let is_variable = signs.contains(&Sign::Variable(place))
                || (index > 0 && signs.contains(&Sign::SavedTop(place)));
            if index - count > LONGEST_GAP || (word != Word::Pushed && is_variable) {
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
        changed: u16,
        scan: &mut Scan,
        info: &mut InstructionInfoFactory,
    ) {
        scan.set_top(self.top);
        self.access(instruction, scan, info);
        scan.run(instruction, changed);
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
            let Some(base) = scan.place_in(used.base()) else {
                continue;
            };
            let is_indexed = used.index() != Register::None;
            let place = base.plus(used.displacement() as i64);
            // An index may have a bias, so that the displacement lies outside the array.
            if is_indexed && place != self.top {
                continue;
            }
            match used.access() {
                OpAccess::Read | OpAccess::CondRead => scan.note_read(place),
                OpAccess::Write | OpAccess::CondWrite
                    if is_copy || !instruction.is_string_instruction() =>
                {
                    let bytes = scan.bytes(instruction).filter(|_| !is_indexed);
                    self.write(place, bytes.unwrap_or(i64::MAX), Word::Stored);
                    scan.note_store_through(used.base());
                }
                _ => {}
            }
        }
    }
}
