//! A test that leaves the flags alone, for the carry chains of big-number code. Saving the flags
//! there would put a dozen cycles into each round of a loop. For each end of the access:
//!
//! ```text
//!         lea   a, [operand]
//!         rorx  k, a, 36
//!         rorx  a, a, 4
//!         movzx a32, gs:[a32]
//!         not   k
//!         lea   a32, [a + k + 1]    ; the low byte is zero if the keys match
//!         mov   k, rcx
//!         movzx ecx, al
//!         jrcxz good
//!         jmp   aside               ; which restores rcx, and makes the whole check
//! good:   mov   rcx, k
//! ```

use harden_cfg::Registers;
use harden_runtime::keyed::{GRANULE, KEY_SHIFT};
use iced_x86::{Code, MemoryOperand, Register};

use super::{Emitter, free_registers, in_shadow, operand, resized};
use crate::checks::steps::Access;
use crate::copy::assembly::{Aim, Label};

/// The two registers that the test needs, if it suits the access and they are free.
pub(super) fn scratch(access: &Access, live: Registers) -> Option<[Register; 2]> {
    let mut free = free_registers(access, live).filter(|&register| register != Register::RCX);
    let pair = [free.next()?, free.next()?];
    (live.flags != 0 && access.element.is_none()).then_some(pair)
}

impl Emitter {
    /// Goes to `aside` with rcx in `key`, unless both ends have the pointer's key.
    pub(super) fn test_without_flags(
        &mut self,
        access: &Access,
        [address, key]: [Register; 2],
        aside: Label,
    ) -> Option<()> {
        let (half, low) = (
            resized(address, Register::EAX),
            resized(address, Register::AL),
        );
        let difference = MemoryOperand::with_base_index_scale_displ_size(address, key, 1, 1, 1);
        let far_end = (access.last > access.first).then_some(access.last);
        for end in [access.first].into_iter().chain(far_end) {
            emit!(self, Code::Lea_r64_m, address, operand(access, end));
            for (to, by) in [(key, KEY_SHIFT), (address, GRANULE.ilog2() as i32)] {
                emit!(self, Code::VEX_Rorx_r64_rm64_imm8, to, address, by);
            }
            emit!(self, Code::Movzx_r32_rm8, half, in_shadow(half, 0, 0));
            emit!(self, Code::Not_rm64, key);
            emit!(self, Code::Lea_r32_m, half, difference);
            emit!(self, Code::Mov_r64_rm64, key, Register::RCX);
            emit!(self, Code::Movzx_r32_rm8, Register::ECX, low);
            self.code.jump_unless_rcx_is_zero(Aim::Label(aside));
            emit!(self, Code::Mov_r64_rm64, Register::RCX, key);
        }
        Some(())
    }
}
