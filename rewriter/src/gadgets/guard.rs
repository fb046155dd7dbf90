//! A real XRSTOR that cannot load PKRU.
//!
//! XRSTOR loads PKRU only if bit 9 of eax is set. Ordinary callers have the bit cleared for them,
//! and a jump straight to the instruction with the bit set meets a trap before it can use the keys:
//!
//! ```text
//! lea rsp, [rsp - 128]; pushfq; push rax; push rcx
//! lea rcx, [the original operand]
//! and eax, ~0x200
//! xrstor [rcx]          0F AE 29, after any REX.W or segment prefix
//! test eax, 0x200       A9 00 02 00 00
//! jz 1f                 74 02
//! ud2                   0F 0B
//! 1: pop rcx; pop rax; popfq; lea rsp, [rsp + 128]
//! ```

use harden_elf::{Image, Vaddr};
use iced_x86::{Code, Encoder, Instruction, MemoryOperand, Mnemonic, Register};

use crate::mover::Stub;

const PKRU_COMPONENT: i32 = 1 << 9;
const XRSTOR_RCX: &[u8] = &[0x0f, 0xae, 0x29];
const CHECK: [&[u8]; 3] = [
    &[0xa9, 0x00, 0x02, 0x00, 0x00],
    &[0x74, 0x02],
    &[0x0f, 0x0b],
];

/// Whether the sequence at `at` is an XRSTOR with the check after it.
pub(super) fn follows(image: &Image, at: Vaddr) -> bool {
    let guarded = [XRSTOR_RCX, &CHECK.concat()].concat();
    image.read(at, guarded.len()) == Some(&guarded)
}

pub(super) fn is_xrstor(instruction: &Instruction) -> bool {
    matches!(
        instruction.mnemonic(),
        Mnemonic::Xrstor | Mnemonic::Xrstor64
    )
}

pub(super) fn emit(stub: &mut Stub, xrstor: &Instruction) -> Option<()> {
    let spill = stub.spill(&[Register::None, Register::RAX, Register::RCX])?;
    let area = MemoryOperand::new(
        xrstor.memory_base(),
        xrstor.memory_index(),
        xrstor.memory_index_scale(),
        xrstor.memory_displacement64() as i64,
        xrstor.memory_displ_size(),
        false,
        Register::None,
    );
    let mut address = Instruction::with2(Code::Lea_r64_m, Register::RCX, area).ok()?;
    stub.rebase(&mut address)?;
    stub.emit(address)?;
    stub.emit(Instruction::with2(Code::And_EAX_imm32, Register::EAX, !PKRU_COMPONENT).ok()?)?;

    let mut restore =
        Instruction::with1(xrstor.code(), MemoryOperand::with_base(Register::RCX)).ok()?;
    restore.set_segment_prefix(xrstor.segment_prefix());
    let mut encoder = Encoder::new(64);
    encoder.encode(&restore, 0).ok()?;
    stub.emit_unchecked(&encoder.take_buffer());
    CHECK
        .iter()
        .for_each(|instruction| stub.emit_unchecked(instruction));
    stub.restore(spill)
}
