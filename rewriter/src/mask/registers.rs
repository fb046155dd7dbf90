//! Registers by number and size, and the instructions that move them.

use iced_x86::{Code, Register};

pub const RAX: u32 = 0;
pub const RCX: u32 = 1;
pub const RDX: u32 = 2;
pub const RBX: u32 = 3;
pub const RSP: u32 = 4;
pub const RBP: u32 = 5;
pub const RSI: u32 = 6;
pub const RDI: u32 = 7;
pub const R10: u32 = 10;
pub const R11: u32 = 11;

/// Sets of registers have a bit for each number.
pub const ANY: u32 = 0xffff;
/// Those whose low byte can share an instruction with `ah`.
pub const LEGACY_BYTES: u32 = 0xf;
/// What the runtime's helpers may change, and where they have the value.
pub const HELPER_GENERAL: u32 = 1 << R10 | 1 << R11;
pub const HELPER_VECTORS: u32 = 0xf800;
pub const HELPER_VALUE: u32 = 15;

pub fn members(set: u32) -> impl DoubleEndedIterator<Item = u32> {
    (0..u32::BITS).filter(move |number| set >> number & 1 != 0)
}

/// The low `size` bytes of a general register.
pub fn general(number: u32, size: usize) -> Register {
    match size {
        1 if number < 4 => Register::AL + number,
        1 => Register::SPL + (number - 4),
        2 => Register::AX + number,
        4 => Register::EAX + number,
        _ => Register::RAX + number,
    }
}

pub fn wide(number: u32) -> Register {
    general(number, 8)
}

/// The narrowest form of a vector register that holds `size` bytes.
pub fn vector(number: u32, size: usize) -> Register {
    match size {
        ..=16 => Register::XMM0 + number,
        32 => Register::YMM0 + number,
        _ => Register::ZMM0 + number,
    }
}

pub fn xmm(number: u32) -> Register {
    vector(number, 16)
}

pub fn number(register: Register) -> u32 {
    register.full_register().number() as u32
}

pub fn is_high_byte(register: Register) -> bool {
    (Register::AH..=Register::BH).contains(&register)
}

/// Picks among the forms for 1, 2, 4 and 8 bytes.
pub fn sized(forms: [Code; 4], size: usize) -> Code {
    forms[size.clamp(1, 8).ilog2() as usize]
}

/// These zero-extend, so the destination has at least four bytes.
pub const LOAD: [Code; 4] = [
    Code::Movzx_r32_rm8,
    Code::Movzx_r32_rm16,
    Code::Mov_r32_rm32,
    Code::Mov_r64_rm64,
];
pub const MOVE: [Code; 4] = [
    Code::Mov_rm8_r8,
    Code::Mov_rm16_r16,
    Code::Mov_rm32_r32,
    Code::Mov_rm64_r64,
];
pub const XOR: [Code; 4] = [
    Code::Xor_r8_rm8,
    Code::Xor_r16_rm16,
    Code::Xor_r32_rm32,
    Code::Xor_r64_rm64,
];

/// Below four bytes, the rest of the register gets copies; otherwise zeros.
pub fn vector_load(size: usize) -> Code {
    match size {
        1 => Code::VEX_Vpbroadcastb_xmm_xmmm8,
        2 => Code::VEX_Vpbroadcastw_xmm_xmmm16,
        4 => Code::VEX_Vmovd_xmm_rm32,
        8 => Code::VEX_Vmovq_xmm_xmmm64,
        16 => Code::VEX_Vmovdqu_xmm_xmmm128,
        32 => Code::VEX_Vmovdqu_ymm_ymmm256,
        _ => Code::EVEX_Vmovdqu64_zmm_k1z_zmmm512,
    }
}

pub fn vector_store(size: usize) -> Code {
    match size {
        ..=8 => Code::VEX_Vmovq_xmmm64_xmm,
        16 => Code::VEX_Vmovdqu_xmmm128_xmm,
        32 => Code::VEX_Vmovdqu_ymmm256_ymm,
        _ => Code::EVEX_Vmovdqu64_zmmm512_k1z_zmm,
    }
}

/// Between registers, of which the highest has the number `highest`.
pub fn vector_move(size: usize, highest: u32) -> Code {
    match (size, highest) {
        (..=16, 16..) => Code::EVEX_Vmovdqu64_xmm_k1z_xmmm128,
        (32, 16..) => Code::EVEX_Vmovdqu64_ymm_k1z_ymmm256,
        _ => vector_load(size.max(16)),
    }
}

pub fn vector_xor(size: usize, highest: u32) -> Code {
    match (size, highest) {
        (..=16, ..16) => Code::VEX_Vpxor_xmm_xmm_xmmm128,
        (32, ..16) => Code::VEX_Vpxor_ymm_ymm_ymmm256,
        (..=16, _) => Code::EVEX_Vpxorq_xmm_k1z_xmm_xmmm128b64,
        (32, _) => Code::EVEX_Vpxorq_ymm_k1z_ymm_ymmm256b64,
        _ => Code::EVEX_Vpxorq_zmm_k1z_zmm_zmmm512b64,
    }
}
