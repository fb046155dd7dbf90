//! What a function does with its caller's stack, found by tracking pointers into it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use harden_elf::{Image, Vaddr};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};

use crate::liveness::writes;
use crate::{Block, Cfg, Exit, FrameBase, StackArguments, Target};

const RSP: usize = 4;
const RBP: usize = 5;
const CALLER_SAVED: [usize; 9] = [0, 1, 2, 6, 7, 8, 9, 10, 11];
/// The first argument's offset from rsp at entry.
const ARGUMENTS: i64 = 8;

/// For each register, its offset from rsp at entry. `None` is any value that cannot reach the
/// arguments: not a stack address, or one in the function's own realigned or variable frame.
type Offsets = [Option<i64>; 16];

impl Cfg {
    /// How much of the caller's stack the function at `entry` and its tail callees may use.
    ///
    /// Tail jumps through the PLT to the image's own functions are followed. Imported and
    /// indirect ones add nothing.
    pub fn stack_arguments(&self, image: &Image, entry: Vaddr) -> StackArguments {
        let mut walk = Walk {
            cfg: self,
            image,
            states: HashMap::new(),
            pending: Vec::new(),
            spills: Vec::new(),
            reach: ARGUMENTS,
            info: InstructionInfoFactory::new(),
        };
        let bytes = walk
            .run(entry)
            .and_then(|()| u32::try_from(walk.reach - ARGUMENTS).ok());
        bytes
            .and_then(|bytes| bytes.checked_next_multiple_of(8))
            .map_or(StackArguments::Unbounded, StackArguments::Bytes)
    }

    /// False only for a leaf that accesses no memory but its return address.
    pub fn touches_memory(&self, image: &Image, entry: Vaddr) -> bool {
        let Some(function) = self.function_at(entry) else {
            return true;
        };
        let mut info = InstructionInfoFactory::new();
        function.blocks.iter().any(|block| {
            matches!(
                block.exit,
                Exit::Call { .. } | Exit::Indirect | Exit::Slot(_)
            ) || self
                .successors(block)
                .any(|next| function.block_containing(next).is_none())
                || block
                    .instructions(image)
                    .any(|instruction| match instruction.mnemonic() {
                        Mnemonic::Ret => false,
                        Mnemonic::Syscall | Mnemonic::Sysenter | Mnemonic::Int => true,
                        _ => !info.info(&instruction).used_memory().is_empty(),
                    })
        })
    }
}

/// Every method that returns `None` means "cannot tell".
struct Walk<'a> {
    cfg: &'a Cfg,
    image: &'a Image,
    states: HashMap<Vaddr, Offsets>,
    pending: Vec<&'a Block>,
    /// Where rsp at entry was saved, as (base, displacement), by code that realigns its stack.
    spills: Vec<(Register, u64)>,
    reach: i64,
    info: InstructionInfoFactory,
}

impl<'a> Walk<'a> {
    fn run(&mut self, entry: Vaddr) -> Option<()> {
        let function = self.cfg.function_at(entry)?;
        let mut start = [None; 16];
        start[RSP] = Some(0);
        self.flow_to(entry, start)?;
        self.drain()?;
        // Landing pads have no edge to carry a state, but the unwind tables describe them.
        for block in function
            .blocks
            .iter()
            .filter(|block| block.entered_indirectly)
        {
            if let (false, Some(state)) = (
                self.states.contains_key(&block.start),
                self.described(block.start),
            ) {
                self.flow_to(block.start, state)?;
                self.drain()?;
            }
        }
        Some(())
    }

    fn drain(&mut self) -> Option<()> {
        while let Some(block) = self.pending.pop() {
            let mut state = *self.states.get(&block.start)?;
            for instruction in block.instructions(self.image) {
                self.step(&instruction, &mut state)?;
            }
            for next in self.cfg.successors(block) {
                self.follow(Target::Direct(next), state)?;
            }
            match block.exit {
                Exit::Slot(slot) => self.follow(Target::Slot(slot), state)?,
                Exit::Indirect => {
                    let function = self.cfg.function_containing(block.start)?;
                    for label in function.blocks[1..].iter().filter(|b| b.entered_indirectly) {
                        self.flow_to(label.start, self.described(label.start).unwrap_or(state))?;
                    }
                }
                _ => {}
            }
        }
        Some(())
    }

    fn follow(&mut self, target: Target, state: Offsets) -> Option<()> {
        match self.cfg.resolve(target) {
            Some(address) => self.flow_to(address, state),
            None => Some(()),
        }
    }

    fn described(&self, address: Vaddr) -> Option<Offsets> {
        let rule = self.cfg.unwind.rule_at(address.0)?;
        let mut state = [None; 16];
        state[if rule.base == FrameBase::Rsp {
            RSP
        } else {
            RBP
        }] = Some(ARGUMENTS.checked_sub(rule.cfa_offset)?);
        Some(state)
    }

    fn flow_to(&mut self, address: Vaddr, mut state: Offsets) -> Option<()> {
        let block = self.cfg.block_containing(address)?;
        if let Some(known) = self.states.get(&block.start) {
            let disagree = |register: usize| known[register] != state[register];
            // Depths differ after `alloca`, or after a call that was wrongly thought to return.
            let described = (disagree(RSP) || disagree(RBP))
                .then(|| self.described(address))
                .flatten();
            let framed = known[RBP].is_some() && !disagree(RBP);
            if disagree(RSP)
                && described.is_none()
                && !framed
                && known[RSP].and(state[RSP]).is_some()
            {
                return None;
            }
            for register in 0..16 {
                let agreed = known[register].filter(|_| known[register] == state[register]);
                state[register] = described
                    .and_then(|described| described[register])
                    .or(agreed);
            }
        }
        match self.states.entry(block.start) {
            Entry::Occupied(known) if *known.get() == state => return Some(()),
            entry => entry.insert_entry(state),
        };
        self.pending.push(block);
        Some(())
    }

    fn step(&mut self, instruction: &Instruction, state: &mut Offsets) -> Option<()> {
        let value = |register: Register| {
            register
                .is_gpr64()
                .then(|| state[register.number()])
                .flatten()
        };
        let (mnemonic, destination) = (instruction.mnemonic(), instruction.op0_register());
        let displacement = instruction.memory_displacement64();
        let slot = (instruction.memory_base(), displacement);
        let indexed = instruction.memory_index() != Register::None;
        let address =
            value(instruction.memory_base()).map(|base| base.saturating_add(displacement as i64));
        if let (Some(address), false) = (address, matches!(mnemonic, Mnemonic::Lea | Mnemonic::Nop))
        {
            if indexed && address >= ARGUMENTS {
                return None;
            }
            self.reach = self
                .reach
                .max(address.saturating_add(instruction.memory_size().size() as i64));
        }
        let constant = matches!(
            instruction.op1_kind(),
            OpKind::Immediate8to64 | OpKind::Immediate32to64
        )
        .then(|| instruction.immediate(1) as i64);
        let result = match mnemonic {
            Mnemonic::Call => {
                CALLER_SAVED
                    .into_iter()
                    .for_each(|register| state[register] = None);
                return Some(());
            }
            Mnemonic::Ret => return Some(()),
            Mnemonic::Leave => {
                (state[RSP], state[RBP]) = (state[RBP].map(|rbp| rbp.saturating_add(8)), None);
                return Some(());
            }
            Mnemonic::Mov if instruction.op0_kind() == OpKind::Memory => {
                if value(instruction.op1_register()) == Some(0) && !self.spills.contains(&slot) {
                    self.spills.push(slot);
                }
                return Some(());
            }
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Memory => {
                self.spills.contains(&slot).then_some(0)
            }
            Mnemonic::Mov => value(instruction.op1_register()),
            Mnemonic::Lea => address.filter(|&address| !indexed || address >= ARGUMENTS),
            Mnemonic::Add => value(destination)
                .zip(constant)
                .map(|(a, b)| a.saturating_add(b)),
            Mnemonic::Sub => value(destination)
                .zip(constant)
                .map(|(a, b)| a.saturating_sub(b)),
            _ => None,
        };
        let pushed = i64::from(instruction.stack_pointer_increment());
        let rsp = state[RSP].map(|rsp| rsp.saturating_add(pushed));
        if instruction.op0_kind() != OpKind::Register || destination.is_gpr() {
            for used in self.info.info(instruction).used_registers() {
                if used.register().is_gpr() && writes(used.access()) {
                    state[used.register().full_register().number()] = None;
                }
            }
        }
        if pushed != 0 {
            state[RSP] = rsp;
        }
        if destination.is_gpr64() && result.is_some() {
            state[destination.number()] = result;
        }
        // With the arguments' address in hand, as `va_start` takes it, any of them may be read.
        let exposed = |offset: Option<i64>| offset.is_some_and(|offset| offset >= ARGUMENTS);
        (!exposed(result) && !exposed(state[RSP])).then_some(())
    }
}
