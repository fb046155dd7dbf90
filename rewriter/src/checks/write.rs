//! Puts the chosen checks into the copy of one function.

use anyhow::Result;
use harden_cfg::Function;
use harden_elf::Vaddr;
use iced_x86::{CpuidFeature, InstructionInfoFactory};

use super::choose::{self, Check, Chosen};
use super::emit::{self, Emitter, Listed};
use super::steps::{self, Step};
use super::{Source, Summary};
use crate::copy::assembly::Assembly;
use crate::copy::originals::Originals;
use crate::copy::write::{self, Instrument};

/// How far a check may move up in its block, to where more is free.
const FURTHEST_MOVE: usize = 48;

/// The latest of the cheapest steps before which the check's pointer has its value.
fn place_of(check: &Check, steps: &[Step]) -> usize {
    let registers = check.access.pointer.registers();
    let reach = if check.access.element.is_some() {
        0
    } else {
        FURTHEST_MOVE
    };
    let earlier = (0..check.step)
        .rev()
        .take(reach)
        .take_while(|&i| steps[i].written & registers == 0);
    let places = [check.step].into_iter().chain(earlier);
    places
        .min_by_key(|&index| emit::cost(&check.access, steps[index].live))
        .unwrap_or(check.step)
}

struct Checker<'a> {
    steps: &'a [Vec<Step>],
    chosen: &'a [Chosen],
    /// The checks that the current block still needs, each after its place, and the latest first.
    placed: Vec<(usize, &'a Check)>,
    /// The current block has an instruction of that extension.
    has_bmi2: bool,
    out: Emitter,
}

impl Checker<'_> {
    fn check(&mut self, block: usize, place: usize, check: &Check) -> Option<()> {
        let steps = &self.steps[block];
        let places = [place, check.named].map(|step| Vaddr(steps[step].instruction.ip()));
        (self.out).check(&check.access, steps[place].live, places, self.has_bmi2)
    }
}

impl Instrument for Checker<'_> {
    fn code(&mut self) -> &mut Assembly {
        &mut self.out.code
    }

    fn head(&mut self, block: usize) -> Option<()> {
        let (chosen, steps) = (&self.chosen[block], &self.steps[block]);
        let mut features = steps.iter().flat_map(|s| s.instruction.cpuid_features());
        self.has_bmi2 = features.any(|&feature| feature == CpuidFeature::BMI2);
        self.placed = Vec::from_iter(chosen.checks.iter().map(|c| (place_of(c, steps), c)));
        self.placed
            .sort_by_key(|(place, _)| std::cmp::Reverse(*place));
        (chosen.hoisted.iter()).try_for_each(|check| self.check(block, 0, check))
    }

    fn skips_head(&self, from: usize, to: usize) -> bool {
        self.chosen[to].repeating.contains(&from)
    }

    fn before(&mut self, block: usize, number: usize) -> Option<()> {
        while let Some((_, check)) = self.placed.pop_if(|(place, _)| *place == number) {
            self.check(block, number, check)?;
        }
        let step = &self.steps[block][number];
        if !step.accesses.is_empty()
            || step.is_uncheckable
            || step.instruction.is_ip_rel_memory_operand()
            || number == 0
        {
            self.out.list(Vaddr(step.instruction.ip()));
        }
        Some(())
    }

    fn after_call(&mut self, return_address: Vaddr) {
        self.out.list(return_address);
    }

    fn tail(&mut self) -> Option<()> {
        self.out.add_slow_paths()
    }
}

pub fn function(
    source: &Source,
    originals: &Originals,
    function: &Function,
    summary: &mut Summary,
) -> Result<(Assembly, Listed)> {
    let mut factory = InstructionInfoFactory::new();
    let steps = Vec::from_iter(
        function
            .blocks
            .iter()
            .map(|b| steps::of_block(source, b, &mut factory)),
    );
    let chosen = choose::checks(source, function, &steps);
    for step in steps.iter().flatten() {
        summary.accesses += step.accesses.len();
        summary.unchecked_instructions += usize::from(step.is_uncheckable);
    }
    for one in &chosen {
        summary.checks += one.checks.len() + one.hoisted.len();
        summary.hoisted += one.hoisted.len();
    }
    let mut checker = Checker {
        steps: &steps,
        chosen: &chosen,
        placed: Vec::new(),
        has_bmi2: false,
        out: Emitter::new(source.scope),
    };
    let shifts = write::function(originals, function, &mut checker)?;
    let (code, mut listed) = (checker.out.code, checker.out.listed);
    listed
        .iter_mut()
        .for_each(|(offset, _)| shifts.apply(offset));
    Ok((code, listed))
}
