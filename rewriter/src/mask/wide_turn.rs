//! Makes eight turns of a byte loop in one, whenever that many are left, the store is aligned, and
//! no load would have met one of its bytes.

use iced_x86::{Code, ConditionCode, Instruction, Register};

use harden_elf::Vaddr;

use super::address::Address;
use super::alignment::Low;
use super::assembly::{Aim, Label};
use super::byte_loop::{ByteLoop, Limit};
use super::context::{Context, Probe};
use super::emitter::based;
use super::facts::constant;
use super::lower::Way;
use super::registers::{ANY, MOVE, general, number, sized, wide};
use super::step::Step;
use super::versions::Versions;

const TURNS: i32 = 8;

impl ByteLoop {
    fn accesses<'a>(&'a self, steps: &'a [Step]) -> impl Iterator<Item = usize> {
        (self.moves.iter().map(|found| found.0)).filter(|&index| steps[index].memory.is_some())
    }

    /// The address of an access, in the registers as they are when a turn starts.
    fn first_address(&self, steps: &[Step], index: usize) -> Address {
        let address = Address::of(&steps[index].instruction);
        let earlier = self.strides.iter().filter(|&&stride| stride < index);
        address.plus(
            earlier
                .filter(|&&stride| steps[stride].written & address.registers() != 0)
                .count() as i64,
        )
    }
}

impl Versions<'_> {
    /// At the head of such a loop, writes the wide turn. The code that follows is the narrow one.
    pub fn try_wide_turn(&mut self, context: &mut Context) -> Option<()> {
        let (steps, head) = (&self.emitter.routine.steps, self.emitter.index);
        let found =
            (steps[head].starts_block && !context.is_compact).then(|| ByteLoop::find(steps, head));
        let Some(found) = found.flatten() else {
            return Some(());
        };
        let mut ways = Vec::new();
        for index in found.accesses(steps) {
            ways.push(loop {
                match self.emitter.decide(&steps[index], context, &self.effort) {
                    Ok(way) => break way,
                    Err(probe @ (Probe::Kind(Some(_)) | Probe::Threads)) => {
                        *context = self.probe(probe, *context)?
                    }
                    Err(_) => return Some(()),
                }
            });
        }
        if ways.iter().all(|&way| way == Way::Plain) || context.access != Default::default() {
            return Some(());
        }
        let narrow = self.emitter.code.label();
        self.require_room(&found, narrow)?;
        let borrowed = self.emitter.borrowed.clone();
        self.turn(&found, ways, *context)?;
        self.emitter.code.bind(narrow);
        self.emitter.borrowed = borrowed;
        self.note_origin(head);
        self.emitter.begin(head)
    }

    fn require_room(&mut self, found: &ByteLoop, narrow: Label) -> Option<()> {
        let (emitter, narrow) = (&mut self.emitter, Aim::Label(narrow));
        let steps = &emitter.routine.steps;
        let named = steps[emitter.index..found.branch]
            .iter()
            .fold(0, |set, step| set | step.general);
        let needed = named & u32::from(emitter.step().before.general);
        emitter.give_back(needed, 0)?;
        let (store, other) = (
            emitter.take_general(ANY & !needed)?,
            emitter.take_general(ANY & !needed)?,
        );
        let left = match found.limit {
            Limit::Counter(test) => steps[test].instruction.op0_register(),
            Limit::Compare(test, own) => {
                let compare = &steps[test].instruction;
                let counter = compare.op_register(own);
                let (size, mut onward) = (counter.size(), steps[found.branch].instruction);
                let left = general(other, size);
                onward.negate_condition_code();
                emitter.code.put(compare)?;
                emitter.code.jump_if(onward.condition_code(), narrow);
                match constant(compare) {
                    Some(limit) => emit!(emitter, Code::Mov_r64_imm64, wide(other), limit),
                    None => emit!(
                        emitter,
                        sized(MOVE, size),
                        left,
                        compare.op_register(1 - own)
                    ),
                }
                emit!(
                    emitter,
                    if size == 4 {
                        Code::Sub_r32_rm32
                    } else {
                        Code::Sub_r64_rm64
                    },
                    left,
                    counter
                );
                left
            }
        };
        emit!(
            emitter,
            if left.is_gpr32() {
                Code::Cmp_rm32_imm8
            } else {
                Code::Cmp_rm64_imm8
            },
            left,
            TURNS
        );
        emitter.code.jump_if(ConditionCode::b, narrow);
        emitter.load_alias(store, found.first_address(steps, found.store))?;
        emit!(emitter, Code::Test_rm8_imm8, general(store, 1), TURNS - 1);
        emitter.code.jump_if(ConditionCode::ne, narrow);
        for index in found.accesses(steps).filter(|&index| index != found.store) {
            emitter.load_alias(other, found.first_address(steps, index).plus(TURNS.into()))?;
            emit!(emitter, Code::Sub_r64_rm64, wide(other), wide(store));
            emit!(emitter, Code::Dec_rm64, wide(other));
            emit!(emitter, Code::Cmp_rm64_imm8, wide(other), TURNS - 1);
            emitter.code.jump_if(ConditionCode::b, narrow);
        }
        Some(())
    }

    fn turn(&mut self, found: &ByteLoop, ways: Vec<Way>, mut context: Context) -> Option<()> {
        let (steps, head) = (&self.emitter.routine.steps, self.emitter.index);
        let mut ways = ways.into_iter();
        let (Limit::Counter(test) | Limit::Compare(test, _)) = found.limit;
        for (index, step) in steps.iter().enumerate().take(found.branch).skip(head) {
            step.advance(
                &mut context.facts,
                self.emitter.source.has_fixed_addresses(),
            );
            self.note_origin(index);
            self.emitter.begin(index)?;
            match found.moves.iter().find(|found| found.0 == index) {
                Some((_, wide)) if step.memory.is_some() => self.access_word(wide, ways.next()?)?,
                Some((_, wide)) => self.emitter.code.put(wide)?,
                None if index == test => {}
                None => self.emitter.code.put(&step.instruction)?,
            }
            self.emitter.note_moves(step.written, None);
        }
        self.emitter.give_back_all()?;
        let mut skip = |register: Register, by: i32| {
            let code = if register.is_gpr32() {
                Code::Lea_r32_m
            } else {
                Code::Lea_r64_m
            };
            emit!(
                self.emitter,
                code,
                register,
                based(wide(number(register)), by.into())
            );
            Some(())
        };
        for &stride in &found.strides {
            skip(steps[stride].instruction.op0_register(), TURNS - 1)?;
        }
        if let Limit::Counter(_) = found.limit {
            skip(steps[test].instruction.op0_register(), 1 - TURNS)?;
        }
        self.emitter.code.put(&steps[test].instruction)?;
        self.emitter.begin(found.branch)?;
        self.branch(Way::Plain, context)?;
        self.jump(context, Vaddr(steps[found.branch].instruction.next_ip()))
    }

    fn access_word(&mut self, wide: &Instruction, way: Way) -> Option<()> {
        let mut memory = self.emitter.step().memory?;
        memory.size = TURNS as usize;
        let way = match way {
            Way::Inline(_) if memory.writes => Way::Inline(Low::exactly(0)),
            other => other,
        };
        match self.emitter.locate(way)? {
            (_, Some(place)) => self.emitter.lower_access(wide, memory, place),
            (_, None) => self.emitter.code.put(wide),
        }
    }
}
