//! An instruction, as far as checks care: what it accesses, and what it does to addresses.

use harden_cfg::{Block, Registers};
use harden_elf::Vaddr;
use harden_runtime::keyed::GRANULE;
use iced_x86::{
    EncodingKind, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
    UsedMemory,
};

use super::Source;

/// In a file with fixed addresses, a larger displacement is the address of a global.
const LOWEST_GLOBAL: i64 = 0x40_0000;

/// A set of general registers.
pub type Set = u16;

pub fn bit(register: Register) -> Set {
    match register.is_gpr() {
        true => 1 << register.full_register().number(),
        false => 0,
    }
}

/// An address but for its displacement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub base: Register,
    pub index: Register,
    pub scale: u32,
}

impl Pointer {
    pub fn registers(self) -> Set {
        bit(self.base) | bit(self.index)
    }

    /// How far it moves when a register grows by `step`.
    pub fn moved_by(self, register: Register, step: i64) -> i64 {
        let times = i64::from(self.base == register)
            + i64::from(self.index == register) * i64::from(self.scale);
        times.wrapping_mul(step)
    }

    /// With a scale of 1, either register may be the address.
    pub fn is_outside_heap(self, plain: Set) -> bool {
        plain & (bit(self.base) | if self.scale == 1 { bit(self.index) } else { 0 }) != 0
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub pointer: Pointer,
    /// The displacements of its first byte and of the last that is checked.
    pub first: i64,
    pub last: i64,
    pub writes: bool,
    /// It is a read of a kind that hand-written code aligns, and lets run past an object.
    pub may_pass_end: bool,
    /// It looks like the read of a structure's field, whose pointer is mostly aligned.
    pub is_field: bool,
    /// For a repeated string instruction, the size of each of its rcx elements.
    pub element: Option<u32>,
}

/// What becomes of the first operand.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// It is this register's value plus a constant.
    Offset(Register, i64),
    /// It is outside the heap if that is.
    Derived(Pointer),
    Plain,
    Other,
}

pub struct Step {
    pub instruction: Instruction,
    /// Before it runs.
    pub live: Registers,
    pub written: Set,
    pub change: Change,
    pub accesses: Vec<Access>,
    pub is_uncheckable: bool,
}

fn writes(access: OpAccess) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

fn change_of(source: &Source, instruction: &Instruction) -> Change {
    let (first, second) = (instruction.op0_register(), instruction.op1_register());
    let is_constant = matches!(
        instruction.op1_kind(),
        OpKind::Immediate8to64 | OpKind::Immediate32to64
    );
    let constant = || instruction.immediate(1) as i64;
    let itself = Pointer {
        base: first,
        index: Register::None,
        scale: 1,
    };
    let memory = Pointer {
        base: instruction.memory_base(),
        index: instruction.memory_index(),
        scale: instruction.memory_index_scale(),
    };
    let is_slot = || {
        source
            .symbol_slots
            .contains(&Vaddr(instruction.ip_rel_memory_address()))
    };
    match instruction.mnemonic() {
        _ if instruction.op0_kind() != OpKind::Register => Change::Other,
        _ if !first.is_gpr64() => Change::Other,
        Mnemonic::Mov if second.is_gpr64() => Change::Offset(second, 0),
        Mnemonic::Mov if instruction.is_ip_rel_memory_operand() && is_slot() => Change::Plain,
        Mnemonic::Lea if instruction.is_ip_rel_memory_operand() => Change::Plain,
        Mnemonic::Lea if memory.index == Register::None && memory.base.is_gpr64() => {
            Change::Offset(memory.base, instruction.memory_displacement64() as i64)
        }
        Mnemonic::Lea => Change::Derived(memory),
        Mnemonic::Add if is_constant => Change::Offset(first, constant()),
        Mnemonic::Sub if is_constant => Change::Offset(first, -constant()),
        Mnemonic::Inc => Change::Offset(first, 1),
        Mnemonic::Dec => Change::Offset(first, -1),
        Mnemonic::Add => Change::Derived(Pointer {
            index: second,
            ..itself
        }),
        Mnemonic::And if is_constant && constant() < 0 => Change::Derived(itself),
        _ => Change::Other,
    }
}

/// Which bytes it touches depends on a mask or on a vector of indices.
fn is_scattered(instruction: &Instruction) -> bool {
    use Mnemonic::{
        Maskmovdqu, Maskmovq, Vmaskmovdqu, Vmaskmovpd, Vmaskmovps, Vpmaskmovd, Vpmaskmovq,
    };
    instruction.is_vsib()
        || instruction.has_op_mask()
        || matches!(
            instruction.mnemonic(),
            Maskmovdqu | Maskmovq | Vmaskmovdqu | Vmaskmovpd | Vmaskmovps | Vpmaskmovd | Vpmaskmovq
        )
}

fn needs_alignment(instruction: &Instruction) -> bool {
    use Mnemonic::{Lddqu, Movdqu, Movupd, Movups, Vmovapd, Vmovaps, Vmovdqa};
    match instruction.encoding() {
        EncodingKind::Legacy => !matches!(instruction.mnemonic(), Lddqu | Movdqu | Movupd | Movups),
        _ => matches!(instruction.mnemonic(), Vmovapd | Vmovaps | Vmovdqa),
    }
}

fn access_of(source: &Source, instruction: &Instruction, used: &UsedMemory) -> Option<Access> {
    let pointer = Pointer {
        base: used.base(),
        index: used.index(),
        scale: used.scale(),
    };
    let first = used.displacement() as i64;
    let is_global = !source.image.is_position_independent() && first >= LOWEST_GLOBAL;
    let may_be_heap = (pointer.base.is_gpr64() || pointer.index.is_gpr64())
        && pointer.base != Register::RSP
        && !matches!(used.segment(), Register::FS | Register::GS)
        && used.access() != OpAccess::NoMemAccess
        && !is_global;
    let is_repeated = instruction.is_string_instruction()
        && (instruction.has_rep_prefix() || instruction.has_repne_prefix());
    // A repeated comparison is often given more than there is, and ends early.
    let is_counted = is_repeated && instruction.rflags_written() == 0;
    let size = instruction.memory_size().size() as i64;
    let writes = writes(used.access());
    let is_field = !writes && size >= 4 && pointer.index == Register::None;
    let has_far_end = writes || is_field || size >= GRANULE;
    may_be_heap.then(|| Access {
        pointer,
        first,
        last: first + if has_far_end { (size - 1).max(0) } else { 0 },
        writes,
        may_pass_end: !writes
            && (size > GRANULE || size == GRANULE && needs_alignment(instruction)),
        is_field,
        element: is_repeated.then_some(if is_counted { size as u32 } else { 0 }),
    })
}

pub fn of_block(source: &Source, block: &Block, factory: &mut InstructionInfoFactory) -> Vec<Step> {
    let live = source.flow.live_in_block(source.image, block);
    let step = |(instruction, (live, _)): (Instruction, (Registers, Registers))| {
        let info = factory.info(&instruction);
        let written = info
            .used_registers()
            .iter()
            .filter(|used| writes(used.access()));
        let mut accesses: Vec<Access> = (info.used_memory().iter())
            .filter_map(|used| access_of(source, &instruction, used))
            .collect();
        let is_uncheckable = !accesses.is_empty() && is_scattered(&instruction);
        accesses.retain(|access| !is_uncheckable && access.element != Some(0));
        Step {
            live,
            written: written.fold(0, |all, used| all | bit(used.register())),
            change: change_of(source, &instruction),
            accesses,
            is_uncheckable,
            instruction,
        }
    };
    block
        .instructions(source.image)
        .zip(live)
        .map(step)
        .collect()
}
