//! Which runs of instructions may be replaced by a jump: those that nothing enters in the middle.

use std::collections::HashSet;
use std::ops::Range;

use harden_cfg::{Cfg, Exit, Function};
use harden_elf::{Image, Vaddr};
use iced_x86::{ConditionCode, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::{JUMP_LEN, Mover, decode, instructions_over, span};

/// How far a short jump reaches, less the room for what stands there.
const SHORT_REACH: u64 = 118;

impl Mover<'_> {
    /// The smallest windows of at least `len` bytes that hold `instruction`.
    pub(super) fn windows_around(
        &self,
        instruction: &Instruction,
        len: u64,
    ) -> Vec<Vec<Instruction>> {
        let at = Vaddr(instruction.ip());
        if !self.is_movable(instruction) {
            return Vec::new();
        }
        if instruction.len() as u64 >= len {
            return vec![vec![*instruction]];
        }
        let Some(labels) = self
            .cfg
            .function_containing(at)
            .and_then(|f| self.labels(f))
        else {
            return Vec::new();
        };
        let starts = (at.0.saturating_sub(len + 14)..=at.0).rev().map(Vaddr);
        starts
            .filter_map(|start| self.window_from(start, len, Some(at), &labels))
            .collect()
    }

    /// Places for a long jump within a short one of `site`, each with the window to move for it.
    pub(super) fn hops_near(&self, site: &Range<Vaddr>) -> Vec<(Vaddr, Vec<Instruction>)> {
        let near = site.start.0.saturating_sub(SHORT_REACH)..(site.start + SHORT_REACH).0;
        let is_padding = |hop: &Vaddr| (0..JUMP_LEN).all(|byte| self.cfg.is_padding(*hop + byte));
        let mut hops: Vec<_> = near
            .clone()
            .map(Vaddr)
            .filter(is_padding)
            .map(|hop| (hop, Vec::new()))
            .collect();

        let mut functions: Vec<_> = near
            .clone()
            .filter_map(|at| self.cfg.function_containing(Vaddr(at)))
            .collect();
        functions.dedup_by_key(|function| function.entry);
        for function in functions {
            let Some(labels) = self.labels(function) else {
                // A computed jump may land in this function's padding too.
                hops.retain(|(hop, _)| *hop + JUMP_LEN <= function.entry || *hop >= function.end);
                continue;
            };
            let starts = near
                .clone()
                .map(Vaddr)
                .filter(|&start| function.contains(start));
            for donor in
                starts.filter_map(|start| self.window_from(start, 2 * JUMP_LEN, None, &labels))
            {
                let freed = span(&donor);
                if freed.end <= site.start || freed.start >= site.end {
                    hops.push((freed.start + JUMP_LEN, donor));
                }
            }
        }
        hops
    }

    fn window_from(
        &self,
        start: Vaddr,
        len: u64,
        holding: Option<Vaddr>,
        labels: &HashSet<Vaddr>,
    ) -> Option<Vec<Instruction>> {
        let function = self.cfg.function_containing(holding.unwrap_or(start))?;
        let (mut window, mut next) = (Vec::new(), start);
        while next - start < len || holding.is_some_and(|holding| next <= holding) {
            let continues = window
                .last()
                .is_none_or(|last| falls_through(last) && !labels.contains(&next));
            let pinned = Some(next) != holding && self.pinned.iter().any(|pin| pin.contains(&next));
            if !continues || pinned || !self.cfg.is_instruction(next) || !function.contains(next) {
                return None;
            }
            window
                .push(decode(self.image, next).filter(|instruction| self.is_movable(instruction))?);
            next = span(&window).end;
        }
        holding
            .is_none_or(|holding| window.iter().any(|i| i.ip() == holding.0))
            .then_some(window)
    }

    /// Every address in `function` that control can jump to. `None` when they are not all known.
    fn labels(&self, function: &Function) -> Option<HashSet<Vaddr>> {
        let cfg = self.cfg;
        // A `.cold` part is also entered through the tables of the function that it belongs to.
        let owners = if function.callable {
            Vec::new()
        } else {
            cfg.callers(function.entry)
        };
        let mut related = owners
            .into_iter()
            .filter_map(|entry| cfg.function_at(entry))
            .chain([function]);
        let gap = cfg.data_in_code_after(function.entry);
        let has_gaps = gap.is_some_and(|data| data.start < function.end);
        if has_gaps || related.any(|function| has_computed_jump(self.image, cfg, function)) {
            return None;
        }
        let mut labels = HashSet::new();
        for block in &function.blocks {
            labels.extend(block.entered_indirectly.then_some(block.start));
            if let Exit::Jump(target) | Exit::Conditional(target) = block.exit {
                labels.insert(target);
            }
        }
        labels.extend(self.branch_targets.range(function.entry..function.end));
        Some(labels)
    }

    fn is_movable(&self, instruction: &Instruction) -> bool {
        let bytes = Vaddr(instruction.ip())..Vaddr(instruction.next_ip());
        // Calls and system calls expose their address, and `endbr64` marks its own.
        let position_free = match instruction.flow_control() {
            FlowControl::Next => {
                !matches!(instruction.mnemonic(), Mnemonic::Endbr64 | Mnemonic::Hlt)
            }
            FlowControl::ConditionalBranch => instruction.is_jcc_short_or_near(),
            FlowControl::UnconditionalBranch
            | FlowControl::IndirectBranch
            | FlowControl::Return => true,
            FlowControl::IndirectCall => self.moving_calls.binary_search(&bytes.start).is_ok(),
            _ => false,
        };
        position_free
            && !(self.cfg.is_go_code(bytes.start) && may_fault(instruction))
            && !self.is_patched(bytes.clone())
            && instructions_over(self.image, self.cfg, bytes).len() == 1
    }
}

/// Go turns a fault into a panic only at an address that is in its tables.
fn may_fault(instruction: &Instruction) -> bool {
    let through_pointer = instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && !matches!(instruction.memory_base(), Register::RIP | Register::RSP)
        && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop);
    through_pointer
        || instruction.is_string_instruction()
        || matches!(instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv)
}

pub(super) fn falls_through(instruction: &Instruction) -> bool {
    matches!(
        instruction.flow_control(),
        FlowControl::Next | FlowControl::ConditionalBranch
    )
}

/// Whether the function jumps to an address that it calculates in a way that is not understood.
///
/// A jump through a plain pointer is harmless: whatever made the pointer marks its target.
pub(crate) fn has_computed_jump(image: &Image, cfg: &Cfg, function: &Function) -> bool {
    function
        .blocks
        .iter()
        .filter(|block| block.exit == Exit::Indirect)
        .any(|block| {
            let lead_in = Vaddr(block.last().0.saturating_sub(64)).max(function.entry)..block.end;
            let mut instructions = instructions_over(image, cfg, lead_in).into_iter().rev();
            // The target is the value of one of these.
            let mut sources = Vec::from_iter(instructions.next().map(|jump| jump.op0_register()));
            for instruction in instructions {
                let register = instruction.op0_register().full_register();
                if register == Register::None || !sources.contains(&register) {
                    continue;
                }
                let copied = instruction.op1_register().full_register();
                match instruction.mnemonic() {
                    Mnemonic::Cmp
                    | Mnemonic::Test
                    | Mnemonic::Push
                    | Mnemonic::Call
                    | Mnemonic::Jmp => continue,
                    Mnemonic::Lea if instruction.memory_base() != Register::RIP => return true,
                    Mnemonic::Mov | Mnemonic::Pop | Mnemonic::Lea => {
                        sources.retain(|&source| source != register);
                    }
                    // Only a conditional move has a condition and a whole register.
                    _ if instruction.condition_code() != ConditionCode::None
                        && instruction.op_count() == 2 => {}
                    _ => return true,
                }
                sources.push(copied);
            }
            false
        })
}
