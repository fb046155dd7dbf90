//! Chooses the checks of a function.
//!
//! The accesses through one pointer in a block share a check of both ends. A check holds along every
//! path until a call, which may free the object, and none is needed for the stack or a global.

use std::collections::BTreeSet;

use harden_cfg::{Exit, Function};
use iced_x86::Register;

use super::steps::{Access, Change, Pointer, Set, Step, bit};
use super::{Source, loops};

/// Further apart, two accesses may well be to different objects after an overflow.
const WIDEST_CHECK: i64 = 4096;
const MOST_KNOWN: usize = 16;
/// A pointer that moves in a loop would shrink what is known a little in each round.
const VISITS_BEFORE_GIVING_UP: u8 = 3;
/// rbx, rbp and r12 to r15.
const KEPT_BY_CALLS: Set = 0xf028;

#[derive(Clone, Copy)]
pub struct Check {
    /// With the displacements of all that it covers, as they are at `step`.
    pub access: Access,
    /// It must come before this step, and reports name the other one.
    pub step: usize,
    pub named: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Known {
    pointer: Pointer,
    first: i64,
    last: i64,
}

#[derive(Clone, PartialEq, Eq)]
struct State {
    /// The registers that hold no address in the heap.
    plain: Set,
    known: Vec<Known>,
}

pub struct Chosen {
    pub checks: Vec<Check>,
    /// For the first block of a loop: checks for the ways into it, and the blocks that need none.
    pub hoisted: Vec<Check>,
    pub repeating: BTreeSet<usize>,
}

/// Groups the accesses of a block that may lie in the heap.
fn merge(steps: &[Step], mut plain: Set) -> Vec<Check> {
    let mut checks: Vec<Check> = Vec::new();
    // Each check that can take more, and how far its pointer has moved since.
    let mut open: Vec<(usize, i64)> = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        for access in step
            .accesses
            .iter()
            .filter(|a| !a.pointer.is_outside_heap(plain))
        {
            let fits = |&&(check, moved): &&(usize, i64)| {
                let old = checks[check].access;
                (old.pointer, old.may_pass_end) == (access.pointer, access.may_pass_end)
                    && access.element.is_none()
                    && old.last.max(access.last + moved) - old.first.min(access.first + moved)
                        <= WIDEST_CHECK
            };
            let Some(&(check, moved)) = open.iter().find(fits) else {
                open.extend(access.element.is_none().then_some((checks.len(), 0)));
                checks.push(Check {
                    access: *access,
                    step: index,
                    named: index,
                });
                continue;
            };
            let Check {
                access: old, named, ..
            } = &mut checks[check];
            if access.last + moved > old.last {
                (old.last, old.writes, *named) = (access.last + moved, access.writes, index);
            }
            old.first = old.first.min(access.first + moved);
            old.is_field &= access.is_field;
        }
        open.retain_mut(|(check, moved)| {
            let pointer = checks[*check].access.pointer;
            *moved += movement(step, pointer).unwrap_or(i64::from(i32::MAX));
            moved.abs() < WIDEST_CHECK
        });
        plain = plain_after(step, plain);
    }
    checks
}

/// How far a step moves a pointer, if that is known.
fn movement(step: &Step, pointer: Pointer) -> Option<i64> {
    match step.change {
        _ if step.written & pointer.registers() == 0 => Some(0),
        Change::Offset(from, by) if from == step.instruction.op0_register() => {
            Some(pointer.moved_by(from, by))
        }
        _ => None,
    }
}

fn plain_after(step: &Step, plain: Set) -> Set {
    let is_plain = match step.change {
        Change::Offset(from, _) => plain & bit(from) != 0,
        Change::Derived(pointer) => pointer.is_outside_heap(plain),
        Change::Plain => true,
        Change::Other => false,
    };
    let made = if is_plain {
        bit(step.instruction.op0_register())
    } else {
        0
    };
    plain & !step.written | made | bit(Register::RSP)
}

impl State {
    fn covers(&self, access: &Access) -> bool {
        let holds = |k: &Known| {
            k.pointer == access.pointer && k.first <= access.first && access.last <= k.last
        };
        access.element.is_none() && self.known.iter().any(holds)
    }

    fn learn(&mut self, access: &Access) {
        let Access {
            pointer,
            first,
            last,
            ..
        } = *access;
        if access.may_pass_end || access.element.is_some() {
            return;
        }
        let is_near = |k: &&mut Known| {
            k.pointer == pointer && k.last.max(last) - k.first.min(first) <= WIDEST_CHECK
        };
        if let Some(old) = self.known.iter_mut().find(is_near) {
            (old.first, old.last) = (old.first.min(first), old.last.max(last));
        } else if self.known.len() < MOST_KNOWN {
            self.known.push(Known {
                pointer,
                first,
                last,
            });
        }
    }

    fn run(&mut self, step: &Step) {
        let to = step.instruction.op0_register();
        let copy = match step.change {
            Change::Offset(from, by) if from != to => {
                let mut known = self.known.iter();
                let found =
                    known.find(|k| k.pointer.base == from && k.pointer.index == Register::None);
                found.map(|k| Known {
                    pointer: Pointer {
                        base: to,
                        ..k.pointer
                    },
                    first: k.first - by,
                    last: k.last - by,
                })
            }
            _ => None,
        };
        self.known.retain_mut(|known| {
            let moved = movement(step, known.pointer);
            known.first -= moved.unwrap_or(0);
            known.last -= moved.unwrap_or(0);
            moved.is_some()
        });
        self.known
            .extend(copy.filter(|_| self.known.len() < MOST_KNOWN));
        self.plain = plain_after(step, self.plain);
    }

    fn meet(&self, other: &Self, may_shrink: bool) -> Self {
        let shared = |own: &Known| {
            let mut theirs = other.known.iter().filter(|k| k.pointer == own.pointer);
            theirs.find_map(|k| {
                let both = Known {
                    first: k.first.max(own.first),
                    last: k.last.min(own.last),
                    ..*own
                };
                (both.first <= both.last && (may_shrink || both == *own)).then_some(both)
            })
        };
        Self {
            plain: self.plain & other.plain,
            known: self.known.iter().filter_map(shared).collect(),
        }
    }
}

/// Returns the block's checks, and what holds after it.
fn run_block(steps: &[Step], mut state: State, header: Option<&loops::Loop>) -> (Chosen, State) {
    let mut checks = merge(steps, state.plain);
    let is_invariant = |check: &Check| {
        check.access.element.is_none()
            && !check.access.may_pass_end
            && header.is_some_and(|own| check.access.pointer.registers() & own.written == 0)
    };
    checks.retain(|check| !(is_invariant(check) && state.covers(&check.access)));
    let (hoisted, mut checks): (Vec<Check>, Vec<Check>) =
        checks.into_iter().partition(is_invariant);
    hoisted.iter().for_each(|check| state.learn(&check.access));
    let mut kept = Vec::new();
    checks.reverse();
    for (index, step) in steps.iter().enumerate() {
        while let Some(check) = checks.pop_if(|check| check.step == index) {
            if !state.covers(&check.access) {
                state.learn(&check.access);
                kept.push(check);
            }
        }
        state.run(step);
    }
    let repeating = header
        .filter(|_| !hoisted.is_empty())
        .map(|own| own.blocks.clone());
    (
        Chosen {
            checks: kept,
            hoisted,
            repeating: repeating.unwrap_or_default(),
        },
        state,
    )
}

/// For each block.
pub fn checks(source: &Source, function: &Function, steps: &[Vec<Step>]) -> Vec<Chosen> {
    let blocks = &function.blocks;
    let index_of = |at| blocks.binary_search_by_key(&at, |block| block.start).ok();
    let next = |block| Vec::from_iter(source.cfg.successors(block).filter_map(index_of));
    let successors = Vec::from_iter(blocks.iter().map(next));
    let is_entered = |index: usize| {
        let block = &blocks[index];
        index == 0 || block.entered_indirectly || source.entered.contains(&block.start)
    };
    let headers = loops::find(function, &successors, steps, &is_entered);
    let unknown = |index: usize| {
        let heights = source.flow.heights_in_block(source.image, &blocks[index]);
        let has_frame = heights.first().is_some_and(|first| first.rbp.is_some());
        State {
            plain: bit(Register::RSP) | if has_frame { bit(Register::RBP) } else { 0 },
            known: Vec::new(),
        }
    };
    let mut states = Vec::from_iter((0..blocks.len()).map(|i| is_entered(i).then(|| unknown(i))));
    let mut pending = BTreeSet::from_iter((0..blocks.len()).filter(|&index| is_entered(index)));
    let mut visits = vec![0u8; blocks.len()];
    while let Some(index) = pending.pop_first() {
        let Some(state) = states[index].clone() else {
            continue;
        };
        let (_, mut after) = run_block(&steps[index], state, headers.get(&index));
        if matches!(blocks[index].exit, Exit::Call { .. }) {
            after.known.clear();
            after.plain &= KEPT_BY_CALLS | bit(Register::RSP);
        }
        for &to in &successors[index] {
            visits[to] = visits[to].saturating_add(1);
            let may_shrink = visits[to] <= VISITS_BEFORE_GIVING_UP;
            let met = (states[to].as_ref())
                .map_or_else(|| after.clone(), |old| old.meet(&after, may_shrink));
            if states[to].as_ref() != Some(&met) {
                states[to] = Some(met);
                pending.insert(to);
            }
        }
    }
    let chosen = states.into_iter().enumerate().map(|(index, state)| {
        run_block(
            &steps[index],
            state.unwrap_or_else(|| unknown(index)),
            headers.get(&index),
        )
        .0
    });
    chosen.collect()
}
