//! Sends each branch to the version of its target that fits what is known.

use harden_cfg::Exit;
use harden_elf::Vaddr;
use harden_runtime::mask;
use iced_x86::{Code, ConditionCode, Mnemonic};

use super::assembly::Aim;
use super::context::Context;
use super::emitter::relative;
use super::lower::Way;
use super::registers::{ANY, R11, wide};
use super::source::Call;
use super::versions::{Task, Versions};

impl Versions<'_> {
    fn local_index(&self, target: Vaddr) -> Option<usize> {
        let routine = self.emitter.routine;
        (routine.index_of(target))
            .filter(|&index| routine.steps[index].starts_block || routine.scatters)
    }

    pub fn jump(&mut self, context: Context, target: Vaddr) -> Option<()> {
        let Some(index) = self.local_index(target) else {
            self.emitter.give_back_all()?;
            return self.emitter.leave_for(target);
        };
        let (_, label) = self.approach(index, context)?;
        self.emitter.code.jump(Aim::Label(label));
        Some(())
    }

    /// Where a conditional branch goes, with nothing borrowed on either side.
    fn aim(&mut self, context: Context, target: Vaddr) -> Option<Aim> {
        if let Some(index) = self.local_index(target) {
            return Some(Aim::Label(self.approach(index, context)?.1));
        }
        self.emitter.give_back_all()?;
        Some(match self.emitter.source.call(target) {
            Call::Copy(entry) if self.emitter.source.has_copy(entry) => Aim::Copy(entry),
            _ => Aim::Label(self.defer(self.emitter.index, Task::Branch(context, target))),
        })
    }

    /// Returns whether the next instruction follows.
    pub fn branch(&mut self, way: Way, context: Context) -> Option<bool> {
        let step = self.emitter.step();
        let instruction = &step.instruction;
        match step.exit? {
            Exit::FallThrough => return None,
            Exit::Jump(target) => self.jump(context, target)?,
            Exit::Conditional(target) => {
                let is_short_only =
                    instruction.is_jcx_short() || instruction.is_loop() || instruction.is_loopcc();
                (is_short_only || instruction.is_jcc_short_or_near()).then_some(())?;
                let aim = self.aim(context, target)?;
                match is_short_only {
                    true => self.emitter.code.jump_like(instruction.code(), aim)?,
                    false => self.emitter.code.jump_if(instruction.condition_code(), aim),
                }
                self.emitter.note_moves(step.written, None);
                return Some(true);
            }
            Exit::Call { returns } => {
                self.emitter.lower_call(way)?;
                if returns {
                    return Some(true);
                }
                self.emitter.stop(mask::STOP_JUMP)?;
            }
            Exit::Return | Exit::Trap => {
                // Any other word there is masked, and would be an original address.
                let is_return = instruction.mnemonic() == Mnemonic::Ret;
                (step.exit == Some(Exit::Trap)
                    || (is_return && step.heights.rsp.is_none_or(|height| height >= 0)))
                .then_some(())?;
                self.emitter.give_back_all()?;
                self.emitter.code.put(instruction)?;
                // A debugger or a handler may go on from a breakpoint.
                return Some(instruction.mnemonic() == Mnemonic::Int3);
            }
            Exit::Table | Exit::Indirect | Exit::Slot(_) => self.jump_indirectly(way, context)?,
        }
        Some(false)
    }

    fn jump_indirectly(&mut self, way: Way, context: Context) -> Option<()> {
        let (step, routine) = (self.emitter.step(), self.emitter.routine);
        let table = self.emitter.source.cfg.jump_table_for(step.at());
        let mut targets: Vec<Vaddr> = match table {
            Some(table) => table.targets.clone(),
            None if routine.scatters && step.exit == Some(Exit::Indirect) => {
                routine.steps.iter().map(|step| step.at()).collect()
            }
            None => {
                let target = self.emitter.load_target(R11, way)?;
                self.emitter.aim_with(target)?;
                return self.emitter.jump_through_runtime();
            }
        };
        targets.sort_unstable();
        targets.dedup();
        let (holder, candidate) = (
            self.emitter.take_general(ANY)?,
            self.emitter.take_general(ANY)?,
        );
        let target = self.emitter.load_target(holder, way)?;
        self.emitter.ran();
        self.emitter.save_flags(ANY)?;
        let elsewhere = self.emitter.code.label();
        self.search(
            &targets,
            (target, candidate),
            context,
            Aim::Label(elsewhere),
        )?;
        self.emitter.code.bind(elsewhere);
        if table.is_some() || step.heights.rsp.is_some_and(|height| height != 0) {
            return self.emitter.stop(mask::STOP_JUMP);
        }
        // It is a tail call after all, so r11 is free, and the runtime knows what it may lead to.
        self.emitter.borrowed.flags = None;
        self.emitter.aim_with(target)?;
        self.emitter.jump_through_runtime()
    }

    /// Compares the original address in a register with each that it may be, by halves.
    fn search(
        &mut self,
        targets: &[Vaddr],
        (target, candidate): (u32, u32),
        context: Context,
        elsewhere: Aim,
    ) -> Option<()> {
        let (below, rest) = targets.split_at(targets.len() / 2);
        let Some((&middle, above)) = rest.split_first() else {
            self.emitter.code.jump(elsewhere);
            return Some(());
        };
        let found = self.defer(self.emitter.index, Task::Branch(context, middle));
        emit!(
            self.emitter,
            Code::Lea_r64_m,
            wide(candidate),
            relative(middle)
        );
        emit!(
            self.emitter,
            Code::Cmp_rm64_r64,
            wide(target),
            wide(candidate)
        );
        self.emitter
            .code
            .jump_if(ConditionCode::e, Aim::Label(found));
        if below.is_empty() || above.is_empty() {
            return self.search(
                if above.is_empty() { below } else { above },
                (target, candidate),
                context,
                elsewhere,
            );
        }
        let is_above = self.emitter.code.label();
        self.emitter
            .code
            .jump_if(ConditionCode::a, Aim::Label(is_above));
        self.search(below, (target, candidate), context, elsewhere)?;
        self.emitter.code.bind(is_above);
        self.search(above, (target, candidate), context, elsewhere)
    }
}
