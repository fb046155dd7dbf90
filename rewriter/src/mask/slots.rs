//! Gives a function's spare vector registers to its mask generator and to its hottest stack slots,
//! which then never reach memory.
//!
//! Only a leaf can do that, since a callee may use any vector register.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use harden_cfg::{Exit, Function};
use harden_runtime::mask::Generator;
use iced_x86::{Mnemonic, Register};

use super::address::Place;
use super::forms::takes_any_place;
use super::registers::{HELPER_VECTORS, members};
use super::routine::Routine;
use super::source::{Call, Source};
use super::step::Step;

/// Left for the values that replacements work on.
const TEMPORARIES: usize = 4;
/// How many accesses one in a loop counts as.
const LOOP_WEIGHT: usize = 8;

pub struct Slots {
    /// By distance from the return address.
    registers: BTreeMap<i64, u32>,
    pub generator: Option<u32>,
    /// Some store to the frame still goes to memory.
    pub writes_frame: bool,
}

struct Use {
    height: Option<i64>,
    size: usize,
    writes: bool,
    is_push_or_pop: bool,
    is_movable: bool,
}

fn uses_in(step: &Step) -> impl Iterator<Item = Use> + use<> {
    let instruction = &step.instruction;
    let is_frame =
        |base| base == Register::RSP || (base == Register::RBP && step.heights.rbp.is_some());
    let explicit = step
        .memory
        .filter(|_| is_frame(instruction.memory_base()))
        .map(|memory| Use {
            height: step.height_of(instruction),
            size: memory.size,
            writes: memory.writes,
            is_push_or_pop: false,
            is_movable: takes_any_place(instruction, memory) && memory.size <= 16,
        });
    let word = match instruction.mnemonic() {
        Mnemonic::Push | Mnemonic::Pushfq => {
            Some((step.heights.rsp.map(|height| height - 8), true))
        }
        Mnemonic::Pop | Mnemonic::Popfq => Some((step.heights.rsp, false)),
        Mnemonic::Leave => Some((step.heights.rbp, false)),
        _ => None,
    };
    let implicit = word.map(|(height, writes)| Use {
        height,
        size: 8,
        writes,
        is_push_or_pop: true,
        // After a fault, an unwinder needs the caller's frame pointer.
        is_movable: instruction.op0_register().is_gpr64()
            && instruction.op0_register() != Register::RBP,
    });
    explicit.into_iter().chain(implicit)
}

/// Whether no other code runs on the function's frame.
fn is_closed(source: &Source, function: &Function, routine: &Routine) -> bool {
    let leaves_cleanly = |target| match source.call(target) {
        Call::Copy(entry) => source.cfg.is_callable(entry),
        _ => true,
    };
    let mut exits = function.blocks.iter().flat_map(|block| {
        let step = routine
            .index_of(block.last())
            .map(|index| &routine.steps[index]);
        let outside = source
            .cfg
            .successors(block)
            .filter(|&at| !function.contains(at));
        outside.map(move |target| (step, target))
    });
    // Any other callee may take arguments from the frame, or throw and need the saved registers.
    let mut calls = routine.steps.iter().filter(|step| step.is_call());
    function.callable
        && calls.all(|call| source.reports_smashed_stack(call.at()))
        && !routine.scatters
        && !routine
            .steps
            .iter()
            .skip(1)
            .any(|step| source.entries.contains(&step.at()))
        && exits.all(|(step, target)| {
            step.is_some_and(|step| step.heights.rsp == Some(0)) && leaves_cleanly(target)
        })
}

/// The slots that may live in registers, the hottest first.
fn candidates(routine: &Routine) -> Vec<i64> {
    let mut in_loop = vec![false; routine.steps.len()];
    for (index, step) in routine.steps.iter().enumerate() {
        for &head in step.successors.iter().filter(|&&head| head <= index) {
            in_loop[head..=index].fill(true);
        }
    }
    let mut is_exposed = routine.lets_frame_escape();
    let mut slots = BTreeMap::<i64, (Vec<Use>, usize)>::new();
    for (step, in_loop) in routine.steps.iter().zip(in_loop) {
        for one in uses_in(step) {
            let Some(height) = one.height else {
                is_exposed = true;
                continue;
            };
            let (uses, weight) = slots.entry(height).or_default();
            uses.push(one);
            *weight += if in_loop { LOOP_WEIGHT } else { 1 };
        }
    }
    let leaves = |step: &&Step| {
        step.successors.is_empty() && !step.is_call() && step.exit != Some(Exit::Trap)
    };
    let exits = routine.steps.iter().filter(leaves).count();
    let (mut found, mut reached) = (Vec::new(), i64::MIN);
    for (&height, (uses, weight)) in &slots {
        let size = uses.iter().map(|one| one.size).max().unwrap_or(0);
        let end = height + size as i64;
        let is_alone = reached <= height
            && slots
                .range(height + 1..end.max(height + 1))
                .next()
                .is_none();
        reached = reached.max(end);
        // No pointer leads to a saved register, if each way out pops it.
        let is_private = !is_exposed
            || (uses.iter().all(|one| one.is_push_or_pop)
                && uses.iter().filter(|one| !one.writes).count() >= exits.max(1));
        if end <= 0
            && is_alone
            && is_private
            && uses
                .iter()
                .all(|one| one.is_movable && (one.size == size || !one.writes))
        {
            found.push((Reverse(*weight), height));
        }
    }
    found.sort_unstable();
    found.into_iter().map(|(_, height)| height).collect()
}

impl Slots {
    /// From now on the routine counts the slots' registers as its own.
    pub fn assign(
        source: &Source,
        function: &Function,
        routine: &mut Routine,
        generator: Generator,
    ) -> Self {
        let spare = routine.spare_vectors();
        let order = members(spare & !HELPER_VECTORS)
            .rev()
            .chain(members(spare & HELPER_VECTORS));
        let mut spare = order.take(
            (spare.count_ones() as usize)
                .saturating_sub(TEMPORARIES)
                .max(1),
        );
        let has_room = routine.spare_vectors().count_ones() > 1;
        let generator = spare
            .next()
            .filter(|_| generator == Generator::Aes && has_room);
        let registers: BTreeMap<i64, u32> = match is_closed(source, function, routine) {
            true => candidates(routine).into_iter().zip(spare).collect(),
            false => BTreeMap::new(),
        };
        let mut uses = routine.steps.iter().flat_map(uses_in);
        let writes_frame = registers.is_empty()
            || uses.any(|one| {
                one.writes
                    && one
                        .height
                        .is_none_or(|height| !registers.contains_key(&height))
            });
        let all: u32 = registers.values().map(|register| 1 << register).sum();
        for step in &mut routine.steps {
            let named = uses_in(step).filter_map(|one| registers.get(&one.height?));
            step.vectors |= named.fold(0, |set, register| set | 1 << register);
            step.before.xmm |= all;
            step.after.xmm |= all;
        }
        Self {
            registers,
            generator,
            writes_frame,
        }
    }

    pub fn place_at(&self, height: Option<i64>) -> Option<Place> {
        self.registers.get(&height?).copied().map(Place::Register)
    }
}
