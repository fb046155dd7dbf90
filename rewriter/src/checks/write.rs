//! Writes the copy of one function.

use harden_cfg::{Block, Cfg, Exit, Function};
use harden_elf::{Image, Vaddr};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic};

use super::choose::{self, Check, Chosen};
use super::emit::{self, Emitter};
use super::steps::{self, Step};
use super::{Source, Summary};
use crate::copy::assembly::{Aim, Assembly, Label};

/// How far a check may move up in its block, to where more is free.
const FURTHEST_MOVE: usize = 48;

/// What goes with a copy's code; see [`Emitter`].
pub struct Written {
    pub frames: Vec<(usize, Vaddr, i32)>,
    pub listed: Vec<(usize, Vaddr)>,
    /// The slow paths come after it.
    pub body_len: usize,
}

/// Go's runtime knows its code by address, a transaction's abort is a branch of no known kind, and a
/// call to the next instruction only reads its own address.
pub fn can_copy(image: &Image, cfg: &Cfg, function: &Function) -> bool {
    let is_bound = |i: Instruction| {
        i.mnemonic() == Mnemonic::Xbegin
            || i.is_invalid()
            || (i.is_call_near()
                && i.near_branch64() == i.next_ip()
                && function.contains(Vaddr(i.next_ip())))
    };
    let mut instructions = function
        .blocks
        .iter()
        .flat_map(|block| block.instructions(image));
    !function.blocks.is_empty() && !cfg.is_go_code(function.entry) && !instructions.any(is_bound)
}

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

struct Writer<'a> {
    source: &'a Source<'a>,
    function: &'a Function,
    chosen: &'a [Chosen],
    out: Emitter,
    /// For each block: its start, and the place after its hoisted checks.
    labels: Vec<[Label; 2]>,
}

impl Writer<'_> {
    fn aim(&self, from: usize, target: Vaddr) -> Aim {
        match self
            .function
            .blocks
            .binary_search_by_key(&target, |block| block.start)
        {
            Ok(to) => {
                Aim::Label(self.labels[to][usize::from(self.chosen[to].repeating.contains(&from))])
            }
            Err(_) if self.source.copied.contains(&target) => Aim::Copy(target),
            Err(_) => Aim::File(target),
        }
    }

    fn instruction(&mut self, block: usize, instruction: &Instruction) -> Option<()> {
        let aim = || self.aim(block, Vaddr(instruction.near_branch64()));
        if instruction.is_call_near() {
            let aim = aim();
            self.out.code.call(aim);
        } else if instruction.is_jmp_short_or_near() {
            let aim = aim();
            self.out.code.jump(aim);
        } else if instruction.is_jcc_short_or_near() {
            let aim = aim();
            self.out.code.jump_if(instruction.condition_code(), aim);
        } else if instruction.is_jcx_short() || instruction.is_loop() || instruction.is_loopcc() {
            let aim = aim();
            self.out.code.jump_like(instruction.code(), aim)?;
        } else if let Some(changed) = self.source.tables.redirect(instruction) {
            self.out.code.put(&changed)?;
        } else if instruction.is_ip_rel_memory_operand() {
            self.out.code.put(instruction)?;
        } else if instruction.mnemonic() != Mnemonic::Nop {
            let bytes = self
                .source
                .image
                .read(Vaddr(instruction.ip()), instruction.len())?;
            self.out.code.put_bytes(bytes);
        }
        Some(())
    }

    fn block(&mut self, index: usize, block: &Block, steps: &[Step]) -> Option<()> {
        let (chosen, address) = (&self.chosen[index], |step: usize| {
            Vaddr(steps[step].instruction.ip())
        });
        self.out.code.bind(self.labels[index][0]);
        self.out.code.enter(block.start);
        self.out.set_frame(block.start, 0);
        for check in &chosen.hoisted {
            (self.out).check(
                &check.access,
                steps[0].live,
                block.start,
                address(check.named),
            )?;
        }
        self.out.code.bind(self.labels[index][1]);
        let mut placed = Vec::from_iter(chosen.checks.iter().map(|c| (place_of(c, steps), c)));
        placed.sort_by_key(|(place, _)| std::cmp::Reverse(*place));
        for (number, step) in steps.iter().enumerate() {
            self.out.set_frame(address(number), 0);
            while let Some((_, check)) = placed.pop_if(|(place, _)| *place == number) {
                (self.out).check(
                    &check.access,
                    step.live,
                    address(number),
                    address(check.named),
                )?;
            }
            if !step.accesses.is_empty()
                || step.is_uncheckable
                || step.instruction.is_ip_rel_memory_operand()
                || number == 0
            {
                self.out.list(address(number));
            }
            self.instruction(index, &step.instruction)?;
        }
        let goes_on = match block.exit {
            Exit::Call { .. } => {
                self.out.list(block.end);
                true
            }
            // A debugger or a handler may go on from a breakpoint.
            Exit::Trap => steps.last()?.instruction.mnemonic() == Mnemonic::Int3,
            exit => matches!(exit, Exit::FallThrough | Exit::Conditional(_)),
        };
        let is_next = self
            .function
            .blocks
            .get(index + 1)
            .is_some_and(|next| next.start == block.end);
        if goes_on && !is_next {
            let aim = self.aim(index, block.end);
            self.out.code.jump(aim);
        }
        Some(())
    }
}

/// `None` if an instruction cannot be encoded at another address.
pub fn function(
    source: &Source,
    function: &Function,
    summary: &mut Summary,
) -> Option<(Assembly, Written)> {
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
    let mut out = Emitter::new(source.scope);
    let labels = chosen
        .iter()
        .map(|_| [out.code.label(), out.code.label()])
        .collect();
    let mut writer = Writer {
        source,
        function,
        chosen: &chosen,
        out,
        labels,
    };
    for (index, (block, steps)) in function.blocks.iter().zip(&steps).enumerate() {
        writer.block(index, block, steps)?;
    }
    let mut out = writer.out;
    let body_len = out.code.len();
    out.add_slow_paths()?;
    out.frames.retain(|frame| frame.0 < body_len);
    Some((
        out.code,
        Written {
            frames: out.frames,
            listed: out.listed,
            body_len,
        },
    ))
}
