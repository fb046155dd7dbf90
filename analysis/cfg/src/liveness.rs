//! Which registers and flags may still be read, at each instruction of one function.
//!
//! Only a call through the PLT or the GOT is assumed to follow the ABI. Compilers keep values in
//! caller-saved registers across local calls, and assembly passes values in any register or flag,
//! so everything is live at other calls, at returns and wherever control leaves the function.

use harden_elf::{Image, Vaddr};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register, RflagsBits};

use crate::code::target_of;
use crate::{Cfg, Exit, Function};

const VECTORS: u32 = 16;
const MASKS: u32 = 48;
pub(crate) const STATUS_FLAGS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::CF
    | RflagsBits::PF;

/// A set of general, vector and mask registers, and flags.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Live {
    registers: u64,
    flags: u32,
}

impl Live {
    pub const ALL: Live = Live {
        registers: u64::MAX,
        flags: u32::MAX,
    };
    /// No argument or result travels in r11, a vector register from 8 up, a mask or a status flag.
    const ABI_SCRATCH: Live = Live {
        registers: 1 << 11 | u64::MAX << (VECTORS + 8),
        flags: STATUS_FLAGS,
    };

    /// Whether any part of the full register is live. Untracked kinds always are.
    pub fn contains(self, register: Register) -> bool {
        let bit = bit(register);
        bit == 0 || self.registers & bit != 0
    }

    /// The live flags, as [`RflagsBits`].
    pub fn flags(self) -> u32 {
        self.flags
    }

    pub fn any_status_flag(self) -> bool {
        self.flags & STATUS_FLAGS != 0
    }

    fn with(self, other: Live) -> Live {
        Live {
            registers: self.registers | other.registers,
            flags: self.flags | other.flags,
        }
    }

    fn without(self, other: Live) -> Live {
        Live {
            registers: self.registers & !other.registers,
            flags: self.flags & !other.flags,
        }
    }
}

/// The liveness of one function.
#[derive(Debug)]
pub struct Liveness {
    /// Each instruction with what is live before it, sorted.
    points: Vec<(Vaddr, Live)>,
}

impl Liveness {
    /// Everything, when no instruction of the function starts at `at`.
    pub fn before(&self, at: Vaddr) -> Live {
        let index = self.points.binary_search_by_key(&at, |point| point.0);
        index.map_or(Live::ALL, |index| self.points[index].1)
    }
}

struct Effect {
    reads: Live,
    overwrites: Live,
}

impl Cfg {
    pub fn liveness(&self, image: &Image, function: &Function) -> Liveness {
        let mut info = InstructionInfoFactory::new();
        let (mut points, mut effects, mut spans) = (Vec::new(), Vec::new(), Vec::new());
        for block in &function.blocks {
            let first = points.len();
            for instruction in block.instructions(image) {
                points.push((Vaddr(instruction.ip()), Live::default()));
                effects.push(self.effect(&instruction, &mut info));
            }
            spans.push(first..points.len());
        }
        let mut liveness = Liveness { points };
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for (block, span) in function.blocks.iter().zip(&spans).rev() {
                let mut live = match block.exit {
                    Exit::Return | Exit::Indirect | Exit::Slot(_) | Exit::Trap => Live::ALL,
                    _ => self
                        .successors(block)
                        .map(|next| liveness.before(next))
                        .fold(Live::default(), Live::with),
                };
                for index in span.clone().rev() {
                    let before = live
                        .without(effects[index].overwrites)
                        .with(effects[index].reads);
                    let point = &mut liveness.points[index];
                    changed |= point.1 != before;
                    (point.1, live) = (before, before);
                }
            }
        }
        liveness
    }

    fn effect(&self, instruction: &Instruction, info: &mut InstructionInfoFactory) -> Effect {
        let opaque = Effect {
            reads: Live::ALL,
            overwrites: Live::default(),
        };
        match instruction.mnemonic() {
            Mnemonic::Call => {
                let slot = self
                    .slot_of(target_of(instruction))
                    .and_then(|slot| self.slots.get(&slot.0));
                if !slot.is_some_and(|slot| slot.follows_abi) {
                    return opaque;
                }
                return Effect {
                    reads: Live::ALL.without(Live::ABI_SCRATCH),
                    overwrites: Live::ABI_SCRATCH,
                };
            }
            Mnemonic::Syscall | Mnemonic::Sysenter | Mnemonic::Int => return opaque,
            _ if instruction.is_save_restore_instruction() => return opaque,
            _ => {}
        }
        let mut reads = Live {
            registers: 0,
            flags: instruction.rflags_read(),
        };
        let mut overwrites = Live::default();
        if !may_keep_flags(instruction) {
            overwrites.flags = instruction.rflags_modified() & !instruction.rflags_undefined();
            // No program can rely on the adjust flag where an instruction leaves it undefined.
            overwrites.flags |= instruction.rflags_undefined() & RflagsBits::AF;
        }
        // A bit scan of zero leaves its destination as it was.
        let may_keep = matches!(
            instruction.mnemonic(),
            Mnemonic::Bsf | Mnemonic::Bsr | Mnemonic::Vzeroupper
        );
        for used in info.info(instruction).used_registers() {
            let register = used.register();
            let whole =
                register.is_gpr64() || register.is_gpr32() || register.is_zmm() || register.is_k();
            match used.access() {
                OpAccess::Write if whole && !may_keep => overwrites.registers |= bit(register),
                OpAccess::Write | OpAccess::CondWrite => {}
                _ => reads.registers |= bit(register),
            }
        }
        Effect { reads, overwrites }
    }
}

/// A count of zero leaves the flags as they were.
pub(crate) fn may_keep_flags(instruction: &Instruction) -> bool {
    use Mnemonic::{Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
    let shifts = [Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd];
    instruction.is_string_instruction()
        || (shifts.contains(&instruction.mnemonic())
            && instruction.op_register(instruction.op_count() - 1) == Register::CL)
}

pub(crate) fn writes(access: OpAccess) -> bool {
    matches!(
        access,
        OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite
    )
}

fn bit(register: Register) -> u64 {
    let full = register.full_register();
    match full.number() as u32 {
        number if full.is_gpr64() => 1 << number,
        number if full.is_zmm() => 1 << (VECTORS + number),
        number if full.is_k() => 1 << (MASKS + number),
        _ => 0,
    }
}
