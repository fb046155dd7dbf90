//! One instruction, with what is known of it.

use super::facts::{Facts, Value};
use super::registers::{RBP, number};
use harden_cfg::{Exit, Heights, Registers};
use harden_elf::Vaddr;
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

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
        if let Some(height) = self.heights.rbp.filter(|_| self.is_call()) {
            facts.values[RBP as usize] = Value::frame(height);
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

    pub fn sets_up_frame(&self) -> bool {
        let instruction = &self.instruction;
        let operands = (instruction.op0_register(), instruction.op1_register());
        instruction.mnemonic() == Mnemonic::Mov && operands == (Register::RBP, Register::RSP)
    }

    /// Whether a register or memory gets an address in the frame.
    pub fn takes_frame_address(&self) -> bool {
        let first = self.instruction.op0_register();
        (first != Register::RSP || !self.replaces_first)
            && ((self.takes_value_of(Register::RSP) && !self.sets_up_frame())
                || (self.heights.rbp.is_some() && self.takes_value_of(Register::RBP)))
    }
}

fn is_write(access: OpAccess) -> bool {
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

pub fn decode(instruction: Instruction, factory: &mut InstructionInfoFactory) -> Step {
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
        facts: Facts::at_entry(None),
        wanted: 0,
        stored_through: 0,
        writes_frame_soon: false,
    }
}

pub fn live_vectors(live: Registers) -> u32 {
    live.xmm | live.ymm | live.zmm
}
