//! Proves that what now runs from an address does what the original instructions did.
//!
//! Both are run on unknown values. The replacement may jump anywhere, save registers below the red
//! zone, and spoil one that nothing reads again; all else must agree. No rule of the rewriter's is
//! repeated here, so a wrong rule cannot vouch for itself.

use std::ops::Range;

use super::liveness;
use super::loaded::Loaded;
use super::machine::{self, Effect, FLAGS, NAMES, RSP, State};
use super::operation::{Flow, Operation, Place};
use super::plan::{LINK_BRANCH, Membership};
use super::record::{Edit, MovedData, Original};
use super::shapes::{GATED_BRANCHES, INSETS};
use super::template;
use super::value::{Unknown, Unknowns, Value};
use crate::xed::{self, Instruction};

/// Far more than any stub has. It ends a replacement that loops.
const MOST_STEPS: usize = 1024;
/// Far more than any window has. It bounds the work that a damaged record can cause.
const MOST_ORIGINAL_BYTES: usize = 256;

pub struct Proof {
    /// How many the original has.
    pub instructions: usize,
    /// The instructions that stand for them.
    pub replacement: Vec<Range<u64>>,
}

/// A way out of the original. The target is unknown for a return or an indirect branch.
struct Exit {
    target: Option<u64>,
    state: State,
}

/// What the original does.
struct Expected {
    /// The taken side of each conditional branch, and then the end.
    exits: Vec<Exit>,
    effects: Vec<Effect>,
    /// The values that rsp has, each with the number of effects before it.
    stack_tops: Vec<(usize, Value)>,
}

/// One path through the replacement.
#[derive(Clone)]
struct Path {
    state: State,
    /// The address and value of each register that it has saved for itself.
    saved: Vec<(Value, Value)>,
}

struct Prover<'a> {
    file: &'a Loaded<'a>,
    edit: &'a Edit,
    expected: &'a Expected,
    red_zone: u64,
    unknowns: Unknowns,
    replacement: Vec<Range<u64>>,
}

pub fn prove(
    file: &Loaded,
    edit: &Edit,
    original: &Original,
    red_zone: u64,
) -> Result<Proof, String> {
    let bytes = &original.bytes[..original.bytes.len().min(MOST_ORIGINAL_BYTES)];
    let window: Vec<_> = xed::sweep(bytes, original.at).collect();
    let mut unknowns = Unknowns::default();
    let initial = State::initial(&mut unknowns);
    let expected = Expected::of(&window, &edit.data, initial.clone(), &mut unknowns)
        .filter(|_| window.last().map(Instruction::end) == Some(original.end()))
        .ok_or("the recorded original is not a run of instructions")?;
    let mut prover = Prover {
        file,
        edit,
        expected: &expected,
        red_zone,
        unknowns,
        replacement: Vec::new(),
    };
    let path = Path {
        state: initial,
        saved: Vec::new(),
    };
    prover
        .follow(path, original.at, &expected.exits)
        .map_err(|cause| {
            let listing: Vec<_> = window.iter().map(Instruction::to_string).collect();
            format!("the replacement of `{}` {cause}", listing.join("; "))
        })?;
    Ok(Proof {
        instructions: window.len(),
        replacement: prover.replacement,
    })
}

impl Expected {
    fn of(
        window: &[Instruction],
        moved: &[MovedData],
        mut state: State,
        unknowns: &mut Unknowns,
    ) -> Option<Self> {
        let (mut exits, mut stack_tops, mut next) = (Vec::new(), Vec::new(), None);
        for (index, instruction) in window.iter().enumerate() {
            let mut operation = Operation::of(instruction);
            point_at_copies(&mut operation, moved);
            stack_tops.push((state.effects.len(), state.registers[RSP].clone()));
            // A real WRPKRU is neutralised, so it must have no effect.
            if operation.mnemonic != "WRPKRU" {
                state.step(&operation, unknowns);
            }
            next = Some(operation.end);
            match operation.flow {
                Flow::Next => {}
                Flow::Conditional => exits.push(Exit {
                    target: operation.target,
                    state: state.clone(),
                }),
                _ if index + 1 < window.len() => return None,
                _ => next = operation.target,
            }
        }
        let effects = state.effects.clone();
        exits.push(Exit {
            target: next,
            state,
        });
        Some(Self {
            exits,
            effects,
            stack_tops,
        })
    }
}

fn point_at_copies(operation: &mut Operation, moved: &[MovedData]) {
    for operand in &mut operation.operands {
        if let Place::Memory(address) = &mut operand.place {
            let at = address.displacement;
            let holder = moved.iter().find(|data| data.region.contains(&at));
            let holder = holder.or_else(|| moved.iter().find(|data| data.region.end == at));
            address.displacement = at.wrapping_add(holder.map_or(0, MovedData::shift));
        }
    }
}

impl Prover<'_> {
    /// Runs to the last of `exits`, and through the others by conditional branches.
    fn follow(&mut self, mut path: Path, mut at: u64, mut exits: &[Exit]) -> Result<(), String> {
        while self.replacement.len() < MOST_STEPS {
            if let [exit] = exits
                && exit.target == Some(at)
                && exit.state.effects.len() == path.state.effects.len()
                && !self.replacement.is_empty()
            {
                return self.compare(&path.state, exit);
            }
            let (instruction, operation) = self.advance(&mut path, at)?;
            let stray = || format!("has `{instruction}` at {at:#x}, which does something else");
            if !self.expected.effects.starts_with(&path.state.effects) {
                return Err(stray());
            }
            at = match (operation.flow, operation.target, exits) {
                (Flow::Next, ..) => operation.end,
                (Flow::Conditional, Some(target), [_, _, ..]) => {
                    self.follow(path.clone(), target, &exits[..1])?;
                    exits = &exits[1..];
                    operation.end
                }
                (Flow::Jump | Flow::Call, Some(target), _) => target,
                (_, None, [exit]) if exit.target.is_none() => {
                    return match path.state.effects == exit.state.effects {
                        true => self.compare(&path.state, exit),
                        false => Err(stray()),
                    };
                }
                _ => return Err(stray()),
            };
        }
        Err("never gets back".into())
    }

    /// Runs one instruction, or several that count as one.
    fn advance(&mut self, path: &mut Path, at: u64) -> Result<(Instruction, Operation), String> {
        let instruction = (self.file.instruction(at))
            .ok_or_else(|| format!("leads to {at:#x}, where there is no instruction"))?;
        let mut operation = Operation::of(&instruction);
        let mut end = None;
        if let Some(gated) = self.gated_branch(at) {
            (operation, end) = (gated.0, Some(gated.1));
            path.state.step(&operation, &mut self.unknowns);
        } else if let Some(end) = self.run_inset(&mut path.state, at) {
            (operation.flow, operation.end) = (Flow::Next, end);
        } else {
            self.fold_inverted_push(&mut operation);
            if !self.save(path, &operation)? && !restore(path, &operation) {
                path.state.step(&operation, &mut self.unknowns);
            }
        }
        // A signal handler may overwrite what lies below rsp.
        let top = &path.state.registers[RSP];
        (path.saved).retain(|(slot, _)| slot.above(top).is_some_and(|bytes| bytes >= 0));
        self.replacement.push(at..end.unwrap_or(operation.end));
        Ok((instruction, operation))
    }

    /// The branch that it counts as, and where it ends.
    fn gated_branch(&self, at: u64) -> Option<(Operation, u64)> {
        let found =
            (GATED_BRANCHES.iter()).find_map(|shape| template::matches(self.file, at, shape))?;
        let links = Membership::of(self.file).ok()??.image?.1;
        let load = found
            .wrapped
            .as_ref()
            .filter(|_| found.get("branch") == links.checked_add(LINK_BRANCH))?;
        let mut after = xed::sweep(self.file.rest(load.end()), load.end());
        let mut branch = Operation::of(&after.find(|next| next.mnemonic() != "NOP")?);
        branch.operands[0].place = Operation::of(load).place(1)?;
        branch.end = found.get("back").unwrap_or(found.end);
        Some((branch, found.end))
    }

    fn run_inset(&mut self, state: &mut State, at: u64) -> Option<u64> {
        let (inset, found) = (INSETS.iter())
            .find_map(|inset| Some((inset, template::matches(self.file, at, inset.code)?)))?;
        if let Some(wrapped) = &found.wrapped {
            state.step(&Operation::of(wrapped), &mut self.unknowns);
        }
        for (register, name) in state.registers.iter_mut().zip(NAMES) {
            if inset.clobbers.contains(&name) {
                *register = self.unknowns.value(Unknown::Clobbered);
            }
        }
        Some(found.end)
    }

    /// `push x; not [rsp]` is a push of the inverse.
    fn fold_inverted_push(&self, operation: &mut Operation) {
        if let ("PUSH", 64, Some(Place::Immediate(value))) =
            (operation.mnemonic, operation.bits, operation.place(0))
            && let Some(found) =
                template::matches(self.file, operation.end, &["?nop", "not qword ptr [rsp]"])
        {
            operation.operands[0].place = Place::Immediate(!value);
            operation.end = found.end;
        }
    }

    /// Takes a push that the original does not have as the replacement's own.
    fn save(&mut self, path: &mut Path, operation: &Operation) -> Result<bool, String> {
        let Some(value) = path.state.pushed(operation, &mut self.unknowns) else {
            return Ok(false);
        };
        let (top, done) = (path.state.registers[RSP].clone(), path.state.effects.len());
        let slot = top.offset(-8);
        if self.expected.effects.get(done) == Some(&Effect::push(&slot, &value)) {
            return Ok(false);
        }
        let is_clear = |(effects, original): &(usize, Value)| {
            *effects == done && original.above(&top) >= Some(self.red_zone as i64)
        };
        if !self.expected.stack_tops.iter().any(is_clear) {
            return Err("pushes onto a part of the stack that may be in use".into());
        }
        path.state.registers[RSP] = slot.clone();
        path.saved.push((slot, value));
        Ok(true)
    }

    fn compare(&self, state: &State, exit: &Exit) -> Result<(), String> {
        let is_dead = |register| {
            let originals = self.edit.code.iter().map(|(original, _)| original);
            !matches!(register, RSP | FLAGS)
                && (exit.target)
                    .is_some_and(|at| liveness::is_dead(self.file, originals, register, at))
        };
        let differs = |&n: &usize| state.registers[n] != exit.state.registers[n] && !is_dead(n);
        match (0..NAMES.len()).find(differs) {
            Some(register) => Err(format!("leaves another value in {}", NAMES[register])),
            None => Ok(()),
        }
    }
}

fn restore(path: &mut Path, operation: &Operation) -> bool {
    let registers = &mut path.state.registers;
    let Some(register) = machine::popped(operation) else {
        return false;
    };
    let Some((slot, value)) = path.saved.pop_if(|(slot, _)| *slot == registers[RSP]) else {
        return false;
    };
    registers[RSP] = slot.offset(8);
    registers[register] = value;
    true
}
