//! Second encodings of the same length, which cost nothing at run time.

use iced_x86::{Decoder, DecoderOptions, EncodingKind, Instruction, Mnemonic, OpKind};

use super::NOP;

pub(super) fn alternative(instruction: &Instruction, bytes: &[u8]) -> Option<Vec<u8>> {
    if instruction.mnemonic() == Mnemonic::Nop {
        return Some(vec![NOP; bytes.len()]);
    }
    let between_registers =
        instruction.op_count() == 2 && instruction.op_kinds().all(|kind| kind == OpKind::Register);
    if !between_registers || instruction.encoding() != EncodingKind::Legacy {
        return None;
    }
    // `add`, `mov` and their like have a direction bit that swaps the roles of ModRM's fields.
    let mut swapped = bytes.to_vec();
    let [prefixes @ .., opcode, modrm] = swapped.as_mut_slice() else {
        return None;
    };
    *opcode ^= 0b10;
    *modrm = 0xc0 | (*modrm & 7) << 3 | (*modrm >> 3) & 7;
    if let Some(rex) = prefixes.last_mut().filter(|byte| **byte & 0xf0 == 0x40) {
        *rex = *rex & !0b101 | (*rex & 1) << 2 | (*rex >> 2) & 1;
    }
    let other = Decoder::new(64, &swapped, DecoderOptions::NONE).decode();
    let meaning = |i: &Instruction| {
        (
            i.mnemonic(),
            i.len(),
            i.op_count(),
            i.op0_register(),
            i.op1_register(),
        )
    };
    (meaning(&other) == meaning(instruction)).then_some(swapped)
}
