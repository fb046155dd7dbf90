//! Writes a function's masked copy, in several versions.
//!
//! Nothing tells in advance whether a pointer is an alias, and a test at each access would cost more
//! than the masks. So the first access through a register tests it, and the code *forks*: each arm is
//! written for what it has learnt, on through branches and loops, until a call. Arms join again
//! where they know the same. A loop thus ends up in a version with no test at all.
//!
//! Each function also has a *compact* version. It is the only one of cold code, and the one that most
//! functions run once the process has threads.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use harden_elf::Vaddr;
use harden_runtime::mask;

use super::assembly::{Aim, Label, Origin};
use super::context::{Context, Threads};
use super::effort::Effort;
use super::emitter::Emitter;
use super::facts::{Kind, Value};
use super::forks::Test;
use super::lower::Way;
use super::masks::Mask;
use super::registers::members;
use super::scratch::Borrowed;

/// Arms may join at least this often, or each fork in a long block would copy all the rest of it.
const LONGEST_STRETCH: usize = 96;

#[derive(Clone, Copy)]
pub enum Task {
    Version(Context),
    /// The other arm of a fork, which may fork again at once.
    Arm(Context, Option<(Test, Context)>),
    /// A branch from the current instruction, whose registers are still borrowed.
    Branch(Context, Vaddr),
}

struct Pending {
    label: Label,
    index: usize,
    task: Task,
    borrowed: Borrowed,
}

pub struct Versions<'a> {
    pub emitter: Emitter<'a>,
    pub effort: Effort<'a>,
    known: Vec<Vec<(Context, Label)>>,
    tasks: Vec<Option<Pending>>,
    /// By line of descent and then by address, so that each version keeps the original's layout.
    queue: BinaryHeap<Reverse<(usize, usize, usize)>>,
    line: usize,
    /// The instructions that are left to the runtime.
    pub unmasked: BTreeSet<usize>,
}

impl<'a> Versions<'a> {
    pub fn write(emitter: Emitter<'a>, effort: Effort<'a>) -> Option<Self> {
        let steps = &emitter.routine.steps;
        let mut this = Self {
            emitter,
            effort,
            known: vec![Vec::new(); steps.len()],
            tasks: Vec::new(),
            queue: BinaryHeap::new(),
            line: 0,
            unmasked: BTreeSet::new(),
        };
        let is_entry = |index: &usize| {
            let (step, source) = (&steps[*index], this.emitter.source);
            step.is_entry
                && (*index == 0
                    || source.entries.contains(&step.at())
                    || !source.known_labels.contains(&step.at()))
        };
        let entries: Vec<usize> = (0..steps.len()).filter(is_entry).collect();
        for index in entries {
            (this.emitter.borrowed, this.line) = (Borrowed::default(), this.tasks.len());
            this.emitter.code.enter(steps[index].at());
            this.note_origin(index);
            this.follow(
                index,
                Context::at(&steps[index], effort.versions == 0),
                true,
            )?;
            while let Some(Reverse((line, _, task))) = this.queue.pop() {
                (this.emitter.code.len() <= effort.most_bytes).then_some(())?;
                this.line = line;
                this.resume(task)?;
            }
        }
        Some(this)
    }

    pub fn note_origin(&mut self, index: usize) {
        let step = &self.emitter.routine.steps[index];
        self.emitter.code.note(Origin {
            offset: self.emitter.code.len(),
            original: step.at(),
            describes_frame: true,
            depth: 0,
            is_listed: step.starts_block || step.exit.is_some() || step.touches_memory(),
        });
    }

    pub fn defer(&mut self, index: usize, task: Task) -> Label {
        let label = self.emitter.code.label();
        let line = match task {
            Task::Version(_) => self.line,
            _ => self.tasks.len() + 1,
        };
        self.queue.push(Reverse((line, index, self.tasks.len())));
        let borrowed = self.emitter.borrowed.clone();
        self.tasks.push(Some(Pending {
            label,
            index,
            task,
            borrowed,
        }));
        label
    }

    fn resume(&mut self, task: usize) -> Option<()> {
        let Pending {
            label,
            index,
            task,
            borrowed,
        } = self.tasks[task].take()?;
        if self.emitter.code.offset_of(label).is_some() {
            return Some(());
        }
        self.emitter.code.bind(label);
        self.note_origin(index);
        self.emitter.borrowed = borrowed;
        self.emitter.index = index;
        match task {
            Task::Version(context) => {
                self.assume(index, &context);
                self.follow(index, context, false)
            }
            Task::Arm(context, second) => {
                if let Some((test, other)) = second {
                    self.fork(test, Task::Arm(other, None))?;
                }
                self.emitter.restore_flags()?;
                self.follow(index, context, context.is_compact)
            }
            Task::Branch(context, target) => {
                self.emitter.give_back_all()?;
                self.jump(context, target)
            }
        }
    }

    /// The register that has a sequence of masks wherever this version is entered.
    fn expected_generator(&self, index: usize, context: &Context) -> Option<u32> {
        let (step, slots) = (&self.emitter.routine.steps[index], self.emitter.slots);
        let is_masked = |register| {
            matches!(
                context.facts.values[register as usize].kind,
                Kind::Masked | Kind::Frame
            )
        };
        let stores = (step.writes_frame_soon && slots.writes_frame)
            || members(step.stored_through).any(is_masked);
        slots.generator.filter(|_| stores)
    }

    fn assume(&mut self, index: usize, context: &Context) {
        self.emitter.borrowed = Borrowed::default();
        self.emitter.borrowed.mask = self.expected_generator(index, context).map(Mask::spent);
    }

    /// Gets ready to enter the best version at `index`, and returns that. This changes no flag.
    pub fn approach(&mut self, index: usize, context: Context) -> Option<(Context, Label)> {
        let step = &self.emitter.routine.steps[index];
        let mut context = context.pruned(step);
        let known = &self.known[index];
        let is_new = known.iter().all(|(other, _)| *other != context);
        if is_new
            && !context.is_compact
            && known
                .iter()
                .filter(|(other, _)| other.is_of_kind(&context))
                .count()
                >= self.effort.versions
        {
            let usable = known
                .iter()
                .map(|version| version.0)
                .filter(|other| context.implies(other));
            let least = Context {
                facts: step.facts,
                ..context
            };
            context = usable.max_by_key(Context::count_known).unwrap_or(least);
        }
        self.emitter.give_back_all()?;
        if let Some(register) = self.expected_generator(index, &context)
            && self.emitter.mask_registers().1 != 1 << register
        {
            self.emitter.start_sequence(register)?;
        }
        if let Some(&found) = self.known[index]
            .iter()
            .find(|(other, _)| *other == context)
        {
            return Some(found);
        }
        let label = self.defer(index, Task::Version(context));
        self.known[index].push((context, label));
        Some((context, label))
    }

    /// Writes straight on from `index`, until the code ends or comes to a version that is written.
    fn follow(&mut self, mut index: usize, mut context: Context, mut may_join: bool) -> Option<()> {
        let steps = &self.emitter.routine.steps;
        loop {
            let step = &steps[index];
            if may_join {
                let label;
                (context, label) = self.approach(index, context)?;
                if self.emitter.code.offset_of(label).is_some() {
                    self.emitter.code.jump(Aim::Label(label));
                    return Some(());
                }
                self.emitter.code.bind(label);
                self.assume(index, &context);
            }
            self.note_origin(index);
            self.emitter.begin(index)?;
            self.try_wide_turn(&mut context)?;
            let way = loop {
                match self.emitter.decide(step, &context, &self.effort) {
                    Ok(way) => break way,
                    Err(probe) => context = self.probe(probe, context)?,
                }
            };
            let before = context;
            let goes_on = self.replace(way, &mut context)?;
            context.access = Value::default();
            let Some(next) = steps
                .get(index + 1)
                .filter(|next| goes_on && next.at().0 == step.instruction.next_ip())
            else {
                return if goes_on {
                    self.jump(context, Vaddr(step.instruction.next_ip()))
                } else {
                    Some(())
                };
            };
            index += 1;
            let is_learnt = |(register, value): (usize, &Value)| {
                value.kind != step.facts.values[register].kind
                    && (step.wanted & !next.wanted) >> register & 1 != 0
            };
            may_join = next.starts_block
                || index.is_multiple_of(LONGEST_STRETCH)
                || self.emitter.routine.scatters
                || before.facts.values.iter().enumerate().any(is_learnt)
                || before.access != Value::default()
                || self.emitter.decide(next, &context, &self.effort).is_err();
        }
    }

    /// Returns whether the next instruction follows.
    fn replace(&mut self, way: Way, context: &mut Context) -> Option<bool> {
        let (step, emitter) = (self.emitter.step(), &mut self.emitter);
        step.advance(&mut context.facts, emitter.source.has_fixed_addresses());
        if step.is_call() {
            context.threads = Threads::Unknown;
        }
        let (start, borrowed) = (emitter.code.len(), emitter.borrowed.clone());
        let rewind = |emitter: &mut Emitter| {
            emitter.code.truncate(start);
            emitter.borrowed = borrowed.clone();
            emitter.begin(emitter.index)
        };
        let written = match step.is_branch() {
            true => self.branch(
                way,
                Context {
                    access: Value::default(),
                    ..*context
                },
            ),
            false => self.emitter.lower(way).map(|()| true),
        };
        if written.is_some() {
            return written;
        }
        self.unmasked.insert(self.emitter.index);
        rewind(&mut self.emitter)?;
        if !step.is_branch() && self.emitter.leave_to_runtime().is_some() {
            return Some(true);
        }
        rewind(&mut self.emitter)?;
        self.emitter.stop(mask::STOP_INSTRUCTION).map(|()| false)
    }
}
