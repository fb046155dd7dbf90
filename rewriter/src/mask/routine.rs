//! One function, decoded, with all that is known before any version of it is written.

use std::collections::BTreeSet;

use harden_cfg::{Exit, Function, Heights, Registers};
use harden_elf::Vaddr;
use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use super::facts::{Facts, Kind, Pointer, Value};
use super::registers::{RBP, RSP, number};
use super::source::Source;

/// An explicit memory operand that is really accessed.
#[derive(Clone, Copy)]
pub struct Memory {
    pub operand: u32,
    pub size: usize,
    pub reads: bool,
    pub writes: bool,
}

pub struct Step {
    pub instruction: Instruction,
    pub memory: Option<Memory>,
    pub before: Registers,
    pub after: Registers,
    pub heights: Heights,
    /// The registers that it names, and the general ones that it may change.
    pub general: u32,
    pub vectors: u32,
    pub written: u32,
    /// Its first operand is a register that it always changes, and one that it only writes.
    pub replaces_first: bool,
    pub only_writes_first: bool,
    pub starts_block: bool,
    /// Other code may come in here.
    pub is_entry: bool,
    /// How it ends its block.
    pub exit: Option<Exit>,
    pub successors: Vec<usize>,
    /// What holds in every version.
    pub facts: Facts,
    /// The registers whose kind a later access depends on, and those that a store goes through.
    pub wanted: u32,
    pub stored_through: u32,
    /// The frame may be written before the next call.
    pub writes_frame_soon: bool,
}

impl Step {
    pub fn at(&self) -> Vaddr {
        Vaddr(self.instruction.ip())
    }

    pub fn is_call(&self) -> bool {
        matches!(self.exit, Some(Exit::Call { .. }))
    }

    pub fn is_branch(&self) -> bool {
        !matches!(self.exit, None | Some(Exit::FallThrough))
    }

    pub fn touches_memory(&self) -> bool {
        self.memory.is_some()
            || self.instruction.is_stack_instruction()
            || self.instruction.is_string_instruction()
    }

    pub fn advance(&self, facts: &mut Facts, has_fixed_addresses: bool) {
        facts.run(
            &self.instruction,
            self.written,
            self.replaces_first,
            has_fixed_addresses,
        );
        if self.is_call() && self.heights.rbp.is_some() {
            facts.values[RBP as usize] = Value::frame();
        }
    }

    /// Where an operand that is based on rsp or the frame pointer lies, from the return address.
    pub fn height_of(&self, instruction: &Instruction) -> Option<i64> {
        let base = match (instruction.memory_base(), instruction.memory_index()) {
            // Its operand counts from the new value of rsp.
            (Register::RSP, Register::None) if instruction.mnemonic() == Mnemonic::Pop => self
                .heights
                .rsp?
                .checked_add(instruction.stack_pointer_increment().into()),
            (Register::RSP, Register::None) => self.heights.rsp,
            (Register::RBP, Register::None) => self.heights.rbp,
            _ => None,
        };
        base?.checked_add(instruction.memory_displacement64() as i64)
    }

    /// Whether it uses the value of a register, other than to reach memory.
    pub fn takes_value_of(&self, register: Register) -> bool {
        let instruction = &self.instruction;
        let is_it = |other: Register| other.full_register() == register;
        let is_address = instruction.mnemonic() == Mnemonic::Lea
            && (is_it(instruction.memory_base()) || is_it(instruction.memory_index()));
        is_address
            || (u32::from(self.only_writes_first)..instruction.op_count())
                .any(|operand| is_it(instruction.op_register(operand)))
    }

    /// Whether a register or memory gets an address in the frame.
    pub fn lets_frame_escape(&self) -> bool {
        let first = self.instruction.op0_register();
        let sets_up_frame = first == Register::RBP && self.instruction.mnemonic() == Mnemonic::Mov;
        (first != Register::RSP || !self.replaces_first)
            && ((self.takes_value_of(Register::RSP) && !sets_up_frame)
                || (self.heights.rbp.is_some() && self.takes_value_of(Register::RBP)))
    }
}

pub fn is_write(access: OpAccess) -> bool {
    matches!(
        access,
        OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite
    )
}

fn is_read(access: OpAccess) -> bool {
    !matches!(
        access,
        OpAccess::Write | OpAccess::None | OpAccess::NoMemAccess
    )
}

pub struct Routine {
    pub steps: Vec<Step>,
    /// It has a jump that may lead to any of its instructions.
    pub scatters: bool,
}

fn decode(instruction: Instruction, factory: &mut InstructionInfoFactory) -> Step {
    let info = factory.info(&instruction);
    let (mut general, mut vectors, mut written) = (0, 0, 0);
    for used in info.used_registers() {
        let register = used.register();
        if register.is_gpr() {
            general |= 1 << number(register);
            written |= u32::from(is_write(used.access())) << number(register);
        } else if register.is_vector_register() {
            vectors |= 1 << number(register);
        }
    }
    if instruction.is_save_restore_instruction() {
        vectors = u32::MAX;
    }
    if matches!(instruction.mnemonic(), Mnemonic::Syscall | Mnemonic::Int) {
        (general, written) = (0xffff, written | 1);
    }
    let operand = instruction
        .op_kinds()
        .position(|kind| kind == OpKind::Memory);
    let memory = operand.and_then(|operand| {
        let access = info.op_access(operand as u32);
        (is_read(access) || is_write(access)).then(|| Memory {
            operand: operand as u32,
            size: instruction.memory_size().size(),
            reads: is_read(access),
            writes: is_write(access),
        })
    });
    let has_first = instruction.op_count() > 0 && instruction.op0_kind() == OpKind::Register;
    let may_keep = matches!(instruction.mnemonic(), Mnemonic::Bsf | Mnemonic::Bsr);
    Step {
        instruction,
        memory,
        before: Registers::default(),
        after: Registers::default(),
        heights: Heights {
            rsp: None,
            rbp: None,
        },
        general,
        vectors,
        written,
        replaces_first: has_first
            && matches!(info.op0_access(), OpAccess::Write | OpAccess::ReadWrite),
        only_writes_first: has_first && info.op0_access() == OpAccess::Write && !may_keep,
        starts_block: false,
        is_entry: false,
        exit: None,
        successors: Vec::new(),
        facts: Facts::at_entry(false),
        wanted: 0,
        stored_through: 0,
        writes_frame_soon: false,
    }
}

impl Routine {
    pub fn new(source: &Source, function: &Function) -> Self {
        let mut factory = InstructionInfoFactory::new();
        let (mut steps, mut firsts) = (Vec::new(), Vec::new());
        for block in &function.blocks {
            let live = source.flow.live_in_block(source.image, block);
            let heights = source.flow.heights_in_block(source.image, block);
            firsts.push(steps.len());
            for ((instruction, (before, after)), heights) in
                block.instructions(source.image).zip(live).zip(heights)
            {
                let at = Vaddr(instruction.ip());
                let starts_block = at == block.start;
                steps.push(Step {
                    before,
                    after,
                    heights,
                    starts_block,
                    is_entry: starts_block
                        && (at == function.entry
                            || block.entered_indirectly
                            || source.entries.contains(&at)),
                    exit: (at == block.last()).then_some(block.exit),
                    ..decode(instruction, &mut factory)
                });
            }
        }
        let mut routine = Self {
            steps,
            scatters: false,
        };
        for index in 0..routine.steps.len() {
            let step = &routine.steps[index];
            routine.steps[index].successors = match function.block_containing(step.at()) {
                Some(block) if step.exit.is_some() => {
                    let targets: BTreeSet<Vaddr> = source.cfg.successors(block).collect();
                    targets
                        .into_iter()
                        .filter_map(|at| routine.index_of(at))
                        .collect()
                }
                _ => vec![index + 1],
            };
        }
        let has_labels = (function.blocks.iter().skip(1))
            .any(|block| block.entered_indirectly && !source.known_labels.contains(&block.start));
        routine.scatters = (routine.steps.iter()).any(|step| {
            step.exit == Some(Exit::Indirect)
                && (has_labels || step.heights.rsp.is_some_and(|height| height != 0))
        });
        routine.find_facts(source.has_fixed_addresses());
        routine.find_wanted(source.has_fixed_addresses());
        routine
    }

    pub fn index_of(&self, at: Vaddr) -> Option<usize> {
        self.steps.binary_search_by_key(&at, Step::at).ok()
    }

    fn find_facts(&mut self, has_fixed_addresses: bool) {
        let mut reached = vec![false; self.steps.len()];
        let mut pending = BTreeSet::new();
        for (index, step) in self.steps.iter_mut().enumerate() {
            step.facts = Facts::at_entry(step.heights.rbp.is_some());
            if step.is_entry || self.scatters {
                reached[index] = true;
                pending.insert(index);
            }
        }
        while let Some(index) = pending.pop_first() {
            let mut facts = self.steps[index].facts;
            self.steps[index].advance(&mut facts, has_fixed_addresses);
            for position in 0..self.steps[index].successors.len() {
                let next = self.steps[index].successors[position];
                let old = &mut self.steps[next].facts;
                let is_new = !std::mem::replace(&mut reached[next], true);
                let met = if is_new { facts } else { old.meet(&facts) };
                if std::mem::replace(old, met) != met || is_new {
                    pending.insert(next);
                }
            }
        }
    }

    fn find_wanted(&mut self, has_fixed_addresses: bool) {
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for index in (0..self.steps.len()).rev() {
                let step = &self.steps[index];
                let (mut sets, mut writes_frame) = ([0; 2], false);
                for next in step.successors.iter().filter(|_| !step.is_call()) {
                    let next = &self.steps[*next];
                    sets = [sets[0] | next.wanted, sets[1] | next.stored_through];
                    writes_frame |= next.writes_frame_soon;
                }
                let source = step.facts.source(&step.instruction, has_fixed_addresses);
                let first = step.instruction.op0_register();
                for set in &mut sets {
                    let passed = source.filter(|_| *set >> number(first) & 1 != 0);
                    *set = *set & !step.written | passed.map_or(0, |source| 1 << source);
                }
                writes_frame |= step.instruction.mnemonic() == Mnemonic::Push;
                if let Some(memory) = step.memory
                    && let Pointer::Register(pointer) =
                        step.facts.pointer(&step.instruction, has_fixed_addresses)
                {
                    match step.facts.values[pointer as usize].kind {
                        Kind::Frame => writes_frame |= memory.writes,
                        Kind::Plain => {}
                        _ => {
                            sets = [
                                sets[0] | 1 << pointer,
                                sets[1] | u32::from(memory.writes) << pointer,
                            ]
                        }
                    }
                }
                let new = (sets[0] & !(1 << RSP), sets[1] & !(1 << RSP), writes_frame);
                changed |= new != (step.wanted, step.stored_through, step.writes_frame_soon);
                let step = &mut self.steps[index];
                (step.wanted, step.stored_through, step.writes_frame_soon) = new;
            }
        }
    }

    /// Calls that come back. The others lead to `abort` and its kin.
    pub fn is_leaf(&self) -> bool {
        (self.steps.iter()).all(|step| step.exit != Some(Exit::Call { returns: true }))
    }

    /// Whether some stretch of it repeats with no call in it.
    pub fn has_tight_loop(&self) -> bool {
        let mut last_call = None;
        self.steps.iter().enumerate().any(|(index, step)| {
            if step.is_call() {
                last_call = Some(index);
            }
            step.instruction.flow_control() == FlowControl::ConditionalBranch
                && (step.successors.iter()).any(|&to| to <= index && last_call < Some(to))
        })
    }

    /// The vector registers that it never uses, and that never hold a caller's value.
    pub fn spare_vectors(&self) -> u32 {
        let used = |step: &Step| match step.is_call() {
            true => live_vectors(step.before),
            // `vzeroupper` names every register, and spares the parts that are borrowed.
            false if step.instruction.mnemonic() == Mnemonic::Vzeroupper => {
                live_vectors(step.before)
            }
            false => step.vectors | live_vectors(step.before) | live_vectors(step.after),
        };
        !self.steps.iter().map(used).fold(0, |all, one| all | one) & 0xffff
    }
}

pub fn live_vectors(live: Registers) -> u32 {
    live.xmm | live.ymm | live.zmm
}
