//! Moves a window of instructions to a stub, and leaves a jump in its place.

use std::ops::Range;

use harden_cfg::Exit;
use harden_elf::Vaddr;
use iced_x86::{Code, Instruction, OpKind, Register};

use super::stub::{Place, Stub};
use super::{
    INT3, JUMP, JUMP_LEN, MAX_SHIFT, Mover, displacement, instructions_over, lower, span, window,
};

impl Mover<'_> {
    /// Moves `instruction` to a stub, with as few of its neighbours as make room for the jump.
    pub fn relocate(&mut self, instruction: &Instruction) -> Option<()> {
        let mut windows = self.windows_around(instruction, JUMP_LEN).into_iter();
        windows
            .find_map(|window| self.relocate_window(&window))
            .or_else(|| {
                let mut windows = self.windows_around(instruction, 2).into_iter();
                windows.find_map(|window| self.relocate_by_hop(&window))
            })
    }

    /// Likewise for the instruction that has the byte at an address.
    pub fn relocate_at(&mut self, at: Vaddr) -> Option<()> {
        let instruction = instructions_over(self.image, self.cfg, at..at + 1).pop()?;
        self.relocate(&instruction)
    }

    fn relocate_window(&mut self, window: &[Instruction]) -> Option<()> {
        let site = span(window);
        let dead = self.dead_registers(window);
        (0..MAX_SHIFT).find_map(|shift| {
            let stub = self.build(window, &dead, self.next_stub + shift)?;
            let jump = padded(jump(site.start, stub.start())?, &site);
            self.commit(vec![(site.start, jump)], vec![stub])
        })
    }

    /// A window too short for a long jump takes a short one, to a long one nearby. That stands in
    /// padding, or in the room that moving a longer window frees.
    fn relocate_by_hop(&mut self, window: &[Instruction]) -> Option<()> {
        let site = span(window);
        // Go may stop a goroutine at any address of its own, and a hop has the wrong frame size.
        if self.cfg.is_go_code(site.start) {
            return None;
        }
        let dead = self.dead_registers(window);
        self.hops_near(&site).into_iter().find_map(|(hop, donor)| {
            let short = i8::try_from((hop - (site.start + 2)) as i64).ok()?;
            let donor_dead = self.dead_registers(&donor);
            (0..MAX_SHIFT).find_map(|shift| {
                let mut stubs = vec![self.build(window, &dead, self.next_stub + shift)?];
                let mut patches = vec![(site.start, padded(vec![0xeb, short as u8], &site))];
                let onward = jump(hop, stubs[0].start())?;
                if donor.is_empty() {
                    patches.push((hop, onward));
                } else {
                    let freed = span(&donor);
                    stubs.push(self.build(&donor, &donor_dead, stubs[0].end() + 1)?);
                    let jumps = [jump(freed.start, stubs[1].start())?, onward].concat();
                    patches.push((freed.start, padded(jumps, &freed)));
                }
                self.commit(patches, stubs)?;
                self.fillers.extend(donor.is_empty().then_some(hop));
                Some(())
            })
        })
    }

    fn build(&self, window: &[Instruction], dead: &[Vec<Register>], start: Vaddr) -> Option<Stub> {
        let site = span(window);
        let mut stub = self.stub_at(start, site.start);
        for (instruction, dead) in window.iter().zip(dead) {
            let at = Vaddr(instruction.ip());
            stub.describe(Place::before(at));
            (self.before)(&mut stub, at)?;
            if !(self.replacement)(&mut stub, instruction)?
                && !(self.rules.substitute)(&mut stub, instruction)?
            {
                stub.emit_equivalent(instruction, self.image.read(at, instruction.len())?, dead)?;
            }
            if instruction.is_call_near_indirect() {
                stub.note_call();
            }
            stub.describe(Place::before(Vaddr(instruction.next_ip())));
            (self.after)(&mut stub, at)?;
        }
        if window::falls_through(window.last()?) || stub.has_call() {
            stub.describe(Place::before(site.end));
            stub.emit(Instruction::with_branch(Code::Jmp_rel32_64, site.end.0).ok()?)?;
        }
        Some(stub)
    }

    /// For each instruction, the registers that its replacement may use without saving them.
    fn dead_registers(&self, window: &[Instruction]) -> Vec<Vec<Register>> {
        let at = |instruction: &Instruction| Vaddr(instruction.ip());
        let has_operand_to_split =
            |i: &Instruction| i.op_kinds().any(|kind| kind != OpKind::Register);
        // Liveness has no edges for exceptions that a faulting instruction throws.
        let liveness = window
            .iter()
            .find(|i| has_operand_to_split(i) && !self.cfg.unwind().has_exception_table(at(i)))
            .and_then(|instruction| self.cfg.function_containing(at(instruction)))
            // The verifier proves a register dead by following the code, and reads no jump tables.
            .filter(|function| function.blocks.iter().all(|b| b.exit != Exit::Table))
            .map(|function| self.cfg.liveness(self.image, function));
        let dead_at = |instruction| {
            let live = liveness
                .as_ref()
                .map(|liveness| liveness.before(at(instruction)));
            lower::SCRATCH
                .into_iter()
                .filter(|&r| live.is_some_and(|live| !live.contains(r)))
                .collect()
        };
        window.iter().map(dead_at).collect()
    }
}

fn jump(from: Vaddr, to: Vaddr) -> Option<Vec<u8>> {
    Some([&[JUMP][..], &displacement(from + JUMP_LEN, to)?].concat())
}

fn padded(mut bytes: Vec<u8>, site: &Range<Vaddr>) -> Vec<u8> {
    bytes.resize((site.end - site.start) as usize, INT3);
    bytes
}
