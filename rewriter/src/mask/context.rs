//! What one version of a function's code takes for granted, and what it must still find out.

use harden_elf::Vaddr;
use iced_x86::Register;

use super::alignment::Low;
use super::effort::Effort;
use super::emitter::Emitter;
use super::facts::{Facts, Kind, Pointer, Value};
use super::lower::{Way, is_locked};
use super::shares::alignment_bits;
use super::stack::is_return_address;
use super::step::Step;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Threads {
    /// One, if any pointer is known to be an alias.
    Unknown,
    One,
    Many,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Context {
    pub facts: Facts,
    /// What tests have shown of the current instruction's address, if no register keeps that.
    pub access: Value,
    pub threads: Threads,
    /// This version remembers no test, and leaves each pointer's shares to the runtime.
    pub is_compact: bool,
}

/// A test of a pointer register, or else of the whole address.
#[derive(Clone, Copy)]
pub enum Probe {
    Kind(Option<u32>),
    Alignment(Option<u32>, u8),
    Threads,
}

impl Context {
    pub fn at(step: &Step, is_compact: bool) -> Self {
        Self {
            facts: step.facts,
            access: Value::default(),
            threads: Threads::Unknown,
            is_compact,
        }
    }

    pub fn learning(mut self, register: Option<u32>, change: impl Fn(&mut Value)) -> Self {
        match register.filter(|_| !self.is_compact) {
            Some(register) => change(&mut self.facts.values[register as usize]),
            None => change(&mut self.access),
        }
        self
    }

    /// Forgets what no later access asks for, so that more paths can share a version.
    pub fn pruned(self, step: &Step) -> Self {
        let mut pruned = Self {
            facts: step.facts,
            ..self
        };
        if self.is_compact {
            return pruned;
        }
        for (register, (kept, known)) in pruned
            .facts
            .values
            .iter_mut()
            .zip(self.facts.values)
            .enumerate()
        {
            if step.wanted >> register & 1 == 0
                || matches!(known.kind, Kind::Unknown | Kind::Offset)
            {
                continue;
            }
            kept.kind = known.kind;
            let needs_alignment =
                step.stored_through >> register & 1 != 0 || self.threads == Threads::Many;
            if needs_alignment && known.kind != Kind::Plain {
                *kept = known;
            }
        }
        pruned
    }

    pub fn is_of_kind(&self, other: &Self) -> bool {
        self.is_compact == other.is_compact
            && (self.threads == Threads::Many) == (other.threads == Threads::Many)
    }

    pub fn knows_threads(&self) -> bool {
        self.threads != Threads::Unknown
            || self
                .facts
                .values
                .iter()
                .any(|value| value.kind == Kind::Masked)
    }

    pub fn implies(&self, other: &Self) -> bool {
        self.is_of_kind(other)
            && self.access == other.access
            && (self.threads == other.threads || other.threads == Threads::Unknown)
            && (self.facts.values.iter().zip(other.facts.values))
                .all(|(own, other)| own.implies(other))
    }

    pub fn count_known(&self) -> usize {
        let weigh = |value: &Value| {
            2 * usize::from(value.kind != Kind::Unknown) + usize::from(value.low.bits > 0)
        };
        self.facts.values.iter().map(weigh).sum::<usize>()
            + usize::from(self.threads == Threads::One)
    }
}

impl Emitter<'_> {
    /// How the operand of `step` is reached, or the test that must come first.
    pub fn decide(&self, step: &Step, context: &Context, effort: &Effort) -> Result<Way, Probe> {
        let instruction = &step.instruction;
        let Some(memory) = step.memory else {
            return Ok(Way::Plain);
        };
        let height = step.height_of(instruction);
        if matches!(instruction.segment_prefix(), Register::FS | Register::GS)
            || is_return_address(height)
        {
            return Ok(Way::Plain);
        }
        let is_variable = instruction.memory_base() == Register::RIP
            && self
                .settings
                .variable_at(Vaddr(instruction.memory_displacement64()))
                .is_some();
        let register = match context
            .facts
            .pointer(instruction, self.source.has_fixed_addresses())
        {
            Pointer::Register(register) => Some(register),
            // Each element has an address of its own, and faults if that is an alias.
            Pointer::Sum if instruction.is_vsib() => return Ok(Way::Plain),
            Pointer::Plain if !is_variable => return Ok(Way::Plain),
            _ => None,
        };
        let value = register.map_or(Value::default(), |register| {
            context.facts.values[register as usize]
        });
        let kind = if context.access.kind == Kind::Unknown {
            value.kind
        } else {
            context.access.kind
        };
        let low = context.facts.low_of_address(instruction);
        let may_be_shared =
            is_variable || (kind == Kind::Frame && (effort.shares_frame || is_locked(instruction)));
        match kind {
            _ if self.slots.place_at(height).is_some() => return Ok(Way::Inline(low)),
            Kind::Shared => return Ok(Way::Shared),
            _ if may_be_shared && (context.is_compact || context.threads == Threads::Many) => {
                return Ok(Way::Shared);
            }
            _ if may_be_shared && !context.knows_threads() => return Err(Probe::Threads),
            Kind::Frame | Kind::Masked => {}
            _ if is_variable => {}
            Kind::Plain => return Ok(Way::Plain),
            Kind::Unknown | Kind::Offset => return Err(Probe::Kind(register)),
        }
        let bits = alignment_bits(memory.size.max(1));
        let has_rivals = kind == Kind::Masked && context.threads == Threads::Many;
        if has_rivals && (bits < Low::WORD_BITS || !effort.is_private(step)) {
            return Ok(Way::Shared);
        }
        let low = if context.access.low.bits > low.bits {
            context.access.low
        } else {
            low
        };
        let is_settled =
            low.bits >= bits || low.zeros() < low.bits || value.is_odd || context.access.is_odd;
        if !(memory.writes || has_rivals) || is_settled || instruction.is_vsib() {
            let is_whole = low.zeros() == Low::WORD_BITS;
            return Ok(if has_rivals && !is_whole {
                Way::Shared
            } else {
                Way::Inline(low)
            });
        }
        let tells_all = |&register: &u32| {
            let mut facts = context.facts;
            facts.values[register as usize].low = Low::aligned(bits);
            value.low.value == 0 && facts.low_of_address(instruction).zeros() >= bits
        };
        Err(Probe::Alignment(register.filter(tells_all), bits))
    }
}
