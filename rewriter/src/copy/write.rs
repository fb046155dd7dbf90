//! Writes the copy of one function, with whatever a pass adds to it.

use anyhow::{Context, Result};
use harden_cfg::{Block, Exit, Function};
use harden_elf::Vaddr;
use iced_x86::{Instruction, Mnemonic, OpKind};

use super::assembly::{Aim, Assembly, Label, Shifts};
use super::originals::Originals;

/// What a pass adds. Blocks and their instructions are given by number, and `None` means that
/// something cannot be encoded.
pub trait Instrument {
    fn code(&mut self) -> &mut Assembly;

    /// Adds a block's head, which runs on the ways into it that do not skip it.
    fn head(&mut self, _block: usize) -> Option<()> {
        Some(())
    }

    fn skips_head(&self, _from: usize, _to: usize) -> bool {
        false
    }

    fn before(&mut self, _block: usize, _instruction: usize) -> Option<()> {
        Some(())
    }

    fn after_call(&mut self, _return_address: Vaddr) {}

    /// Adds code after the function, which gets no unwind entry.
    fn tail(&mut self) -> Option<()> {
        Some(())
    }
}

/// Adds nothing.
impl Instrument for Assembly {
    fn code(&mut self) -> &mut Assembly {
        self
    }
}

struct Writer<'a, I> {
    originals: &'a Originals<'a>,
    function: &'a Function,
    out: &'a mut I,
    /// For each block: its start, and the place after its head.
    labels: Vec<[Label; 2]>,
}

impl<I: Instrument> Writer<'_, I> {
    fn aim(&self, from: usize, target: Vaddr) -> Aim {
        let (blocks, Originals { cfg, slots, .. }) = (&self.function.blocks, self.originals);
        match blocks.binary_search_by_key(&target, |block| block.start) {
            Ok(to) => Aim::Label(self.labels[to][usize::from(self.out.skips_head(from, to))]),
            Err(_) if self.originals.copied.contains(&target) => Aim::Copy(target),
            Err(_) => (slots.guard_for(cfg, target)).unwrap_or(Aim::File(target)),
        }
    }

    fn instruction(&mut self, block: usize, instruction: &Instruction) -> Option<()> {
        let Originals {
            image,
            tables,
            slots,
            ..
        } = self.originals;
        if instruction.op0_kind() == OpKind::NearBranch64 {
            let aim = self.aim(block, Vaddr(instruction.near_branch64()));
            let code = self.out.code();
            if let (Aim::File(_), Some(shorter)) = (aim, slots.bypass(instruction)) {
                code.put(&shorter)?;
            } else if instruction.is_call_near() {
                code.call(aim);
            } else if instruction.is_jmp_short_or_near() {
                code.jump(aim);
            } else if instruction.is_jcc_short_or_near() {
                code.jump_if(instruction.condition_code(), aim);
            } else {
                code.jump_like(instruction.code(), aim)?;
            }
        } else if let Some(changed) = tables.redirect(instruction) {
            self.out.code().put(&changed)?;
        } else if instruction.is_ip_rel_memory_operand() {
            self.out.code().put(instruction)?;
        } else if instruction.mnemonic() != Mnemonic::Nop {
            let bytes = image.read(Vaddr(instruction.ip()), instruction.len())?;
            self.out.code().put_bytes(bytes);
        }
        Some(())
    }

    fn block(&mut self, index: usize, block: &Block) -> Option<()> {
        let [start, after_head] = self.labels[index];
        let code = self.out.code();
        code.bind(start);
        code.enter(block.start);
        code.set_frame(block.start, 0);
        self.out.head(index)?;
        self.out.code().bind(after_head);
        let mut last = Mnemonic::INVALID;
        for (number, instruction) in block.instructions(self.originals.image).enumerate() {
            self.out.code().set_frame(Vaddr(instruction.ip()), 0);
            self.out.before(index, number)?;
            self.instruction(index, &instruction)?;
            last = instruction.mnemonic();
        }
        let goes_on = match block.exit {
            Exit::Call { .. } => {
                self.out.after_call(block.end);
                true
            }
            // A debugger or a handler may go on from a breakpoint.
            Exit::Trap => last == Mnemonic::Int3,
            exit => matches!(exit, Exit::FallThrough | Exit::Conditional(_)),
        };
        let next = self.function.blocks.get(index + 1);
        if goes_on && next.is_none_or(|next| next.start != block.end) {
            let aim = self.aim(index, block.end);
            self.out.code().jump(aim);
        }
        Some(())
    }

    fn all(mut self) -> Option<Shifts> {
        (self.originals.slots).put_guard(self.out.code(), self.function.entry)?;
        for (index, block) in self.function.blocks.iter().enumerate() {
            self.block(index, block)?;
        }
        self.out.code().end_frames();
        self.out.tail()?;
        Some(self.out.code().shorten())
    }
}

/// The result corrects the offsets that `out` has noted.
pub fn function(
    originals: &Originals,
    function: &Function,
    out: &mut impl Instrument,
) -> Result<Shifts> {
    let code = out.code();
    let labels = Vec::from_iter(function.blocks.iter().map(|_| [code.label(), code.label()]));
    let writer = Writer {
        originals,
        function,
        out,
        labels,
    };
    writer.all().with_context(|| {
        let entry = function.entry;
        format!("the function at {entry} has an instruction that cannot be encoded elsewhere")
    })
}
