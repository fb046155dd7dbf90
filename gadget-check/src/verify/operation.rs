//! What an instruction reads and writes according to XED, apart from how it is encoded.

use xed_sys as sys;

use crate::xed::Instruction;

/// A general register, or part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct General {
    /// As in the encoding: 0 is rax, and 4 is rsp.
    pub number: usize,
    pub field: Field,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    pub shift: u32,
    pub bits: u32,
}

impl Field {
    pub const fn low(bits: u32) -> Self {
        Self { shift: 0, bits }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    General(General),
    Flags,
    /// Any other, by XED's number.
    Other(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub base: Option<General>,
    pub index: Option<Register>,
    pub scale: u64,
    /// For a RIP-relative operand, the address that it names.
    pub displacement: u64,
    pub is_relative: bool,
    pub bits: u32,
    /// FS or GS. The others mean nothing in 64-bit code.
    pub segment: Option<u32>,
    pub size: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Place {
    Register(Register),
    Memory(Address),
    Immediate(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub place: Place,
    pub reads: bool,
    pub writes: bool,
    /// Whether every run writes it.
    pub always_writes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// To `Operation::target` if there is one, and otherwise through the first operand.
    Jump,
    Call,
    Conditional,
    /// A return, a trap or a call to the kernel.
    Leave,
}

pub struct Operation {
    /// XED's name, which includes any `lock` or `rep`.
    pub mnemonic: &'static str,
    /// Implicit ones too, but not the instruction pointer or a branch's distance.
    pub operands: Vec<Operand>,
    pub bits: u32,
    /// The EVEX zeroing, broadcast, rounding and exception controls.
    pub controls: [u32; 4],
    pub flow: Flow,
    pub target: Option<u64>,
    pub end: u64,
}

impl Operation {
    pub fn of(instruction: &Instruction) -> Self {
        let mnemonic = instruction.mnemonic();
        // SAFETY: the record is that of a decoded instruction, and each index is below its count.
        instruction.with_bytes(|decoded| unsafe {
            let count = sys::xed_decoded_inst_noperands(decoded);
            let flow = match (sys::xed_decoded_inst_get_category(decoded), mnemonic) {
                (_, "JMP") => Flow::Jump,
                (_, "CALL_NEAR") => Flow::Call,
                (_, "UD0" | "UD1" | "UD2" | "HLT") => Flow::Leave,
                (sys::XED_CATEGORY_COND_BR, _) if instruction.branch_target().is_some() => {
                    Flow::Conditional
                }
                (
                    sys::XED_CATEGORY_UNCOND_BR
                    | sys::XED_CATEGORY_CALL
                    | sys::XED_CATEGORY_RET
                    | sys::XED_CATEGORY_SYSCALL
                    | sys::XED_CATEGORY_INTERRUPT,
                    _,
                ) => Flow::Leave,
                _ => Flow::Next,
            };
            let operands = (0..count).filter_map(|n| operand(decoded, n, instruction.end()));
            Self {
                mnemonic,
                operands: operands.collect(),
                bits: sys::xed_decoded_inst_get_operand_width(decoded),
                controls: [
                    sys::xed3_operand_get_zeroing(decoded),
                    sys::xed3_operand_get_bcast(decoded),
                    sys::xed3_operand_get_roundc(decoded),
                    sys::xed3_operand_get_sae(decoded),
                ],
                flow,
                target: instruction.branch_target(),
                end: instruction.end(),
            }
        })
    }

    pub fn place(&self, index: usize) -> Option<Place> {
        self.operands.get(index).map(|operand| operand.place)
    }

    pub fn general(&self, index: usize) -> Option<General> {
        match self.place(index)? {
            Place::Register(Register::General(register)) => Some(register),
            _ => None,
        }
    }
}

/// # Safety
/// `index` must be below the number of operands.
unsafe fn operand(decoded: &sys::xed_decoded_inst_t, index: u32, end: u64) -> Option<Operand> {
    // SAFETY: the caller vouches for the index, and the rest reads fields that the operand names.
    unsafe {
        let form = sys::xed_inst_operand(sys::xed_decoded_inst_inst(decoded), index);
        let place = match sys::xed_operand_name(form) {
            sys::XED_OPERAND_MEM0 | sys::XED_OPERAND_AGEN => {
                Place::Memory(address(decoded, 0, end))
            }
            sys::XED_OPERAND_MEM1 => Place::Memory(address(decoded, 1, end)),
            sys::XED_OPERAND_IMM0 => {
                let is_extended = sys::xed_decoded_inst_get_immediate_is_signed(decoded) != 0
                    && sys::xed_decoded_inst_get_immediate_width_bits(decoded) <= 32;
                Place::Immediate(match is_extended {
                    true => sys::xed_decoded_inst_get_signed_immediate(decoded) as u64,
                    false => sys::xed_decoded_inst_get_unsigned_immediate(decoded),
                })
            }
            sys::XED_OPERAND_IMM1 => {
                Place::Immediate(sys::xed_decoded_inst_get_second_immediate(decoded).into())
            }
            name => Place::Register(register(sys::xed_decoded_inst_get_reg(decoded, name))?),
        };
        let action = sys::xed_decoded_inst_operand_action(decoded, index);
        Some(Operand {
            place,
            reads: sys::xed_operand_action_read(action) != 0,
            writes: sys::xed_operand_action_written(action) != 0,
            always_writes: action == sys::XED_OPERAND_ACTION_W,
        })
    }
}

fn address(decoded: &sys::xed_decoded_inst_t, index: u32, end: u64) -> Address {
    // SAFETY: these read fields of a decoded instruction, and accept memory operands 0 and 1.
    unsafe {
        let base = sys::xed_decoded_inst_get_base_reg(decoded, index);
        let is_relative = matches!(base, sys::XED_REG_RIP | sys::XED_REG_EIP);
        let distance = sys::xed_decoded_inst_get_memory_displacement(decoded, index);
        let segment = sys::xed_decoded_inst_get_seg_reg(decoded, index);
        Address {
            base: match register(base) {
                Some(Register::General(base)) => Some(base),
                _ => None,
            },
            index: register(sys::xed_decoded_inst_get_index_reg(decoded, index)),
            scale: sys::xed_decoded_inst_get_scale(decoded, index).into(),
            displacement: (if is_relative { end } else { 0 }).wrapping_add_signed(distance),
            is_relative,
            bits: sys::xed_decoded_inst_get_memop_address_width(decoded, index),
            segment: matches!(segment, sys::XED_REG_FS | sys::XED_REG_GS).then_some(segment),
            size: sys::xed_decoded_inst_get_memory_operand_length(decoded, index),
        }
    }
}

fn register(name: sys::xed_reg_enum_t) -> Option<Register> {
    // SAFETY: both look a register that XED itself named up in a table.
    let (whole, bits) = unsafe {
        (
            sys::xed_get_largest_enclosing_register(name),
            sys::xed_get_register_width_bits64(name),
        )
    };
    let is_high_byte = (sys::XED_REG_AH..=sys::XED_REG_BH).contains(&name);
    match whole {
        _ if name == sys::XED_REG_INVALID => None,
        sys::XED_REG_RIP => None,
        sys::XED_REG_RFLAGS => Some(Register::Flags),
        sys::XED_REG_RAX..=sys::XED_REG_R15 => Some(Register::General(General {
            number: (whole - sys::XED_REG_RAX) as usize,
            field: Field {
                shift: if is_high_byte { 8 } else { 0 },
                bits,
            },
        })),
        _ => Some(Register::Other(name)),
    }
}
