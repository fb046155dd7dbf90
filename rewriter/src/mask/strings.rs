//! The string instructions. Upward copies and fills go to the runtime, and the rest become loops.

use harden_runtime::mask;
use iced_x86::{Code, ConditionCode, Instruction, OpKind, Register};

use super::address::{Address, Place};
use super::assembly::Aim;
use super::emitter::{Emitter, based};
use super::helpers::Passed;
use super::registers::{ANY, HELPER_GENERAL, LOAD, MOVE, RAX, RDI, RSI, general, sized, wide, xmm};

/// The register that an operand is, or that points to it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Accumulator,
    Pointer(u32),
}

fn side(instruction: &Instruction, operand: u32) -> Option<Side> {
    match instruction.op_kind(operand) {
        OpKind::MemorySegRSI => Some(Side::Pointer(RSI)),
        OpKind::MemoryESRDI => Some(Side::Pointer(RDI)),
        OpKind::Register if instruction.op_register(operand).full_register() == Register::RAX => {
            Some(Side::Accumulator)
        }
        _ => None,
    }
}

impl Emitter<'_> {
    pub fn lower_string(&mut self, instruction: &Instruction) -> Option<()> {
        let (first, second) = (side(instruction, 0)?, side(instruction, 1)?);
        let (size, is_downward) = (
            instruction.memory_size().size(),
            self.step().facts.is_downward?,
        );
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        let compares = instruction.rflags_modified() != 0;
        (!matches!(instruction.segment_prefix(), Register::FS | Register::GS)).then_some(())?;
        // Whatever is to be given back afterwards counts as live throughout.
        self.live.general |= self.step().general as u16;
        self.borrowed.mask = None;
        let is_bulk = repeats && !compares && !is_downward && first != Side::Accumulator;
        let fills = second == Side::Accumulator;
        if is_bulk && (fills || size == 1) {
            return self.copy_or_fill(fills, size);
        }
        let allowed = ANY & !HELPER_GENERAL;
        let right = self.take_general(allowed)?;
        let left = if compares {
            self.take_general(allowed)?
        } else {
            right
        };
        if !compares {
            self.save_flags(allowed)?;
        }
        self.live.flags = 0;
        let (again, done) = (self.code.label(), self.code.label());
        if is_bulk {
            // The runtime copies as by bytes, which differs if an element overlaps its own source.
            emit!(self, Code::Lea_r64_m, wide(right), based(Register::RDI, -1));
            emit!(self, Code::Sub_r64_rm64, wide(right), Register::RSI);
            emit!(self, Code::Cmp_rm64_imm8, wide(right), size as i32 - 1);
            self.code.jump_if(ConditionCode::b, Aim::Label(again));
            self.copy_or_fill(false, size)?;
            self.code.jump(Aim::Label(done));
        }
        self.code.bind(again);
        if repeats {
            self.code.jump_like(Code::Jrcxz_rel8_64, Aim::Label(done))?;
            emit!(
                self,
                Code::Lea_r64_m,
                Register::RCX,
                based(Register::RCX, -1)
            );
        }
        self.load_side(right, second, size)?;
        match first {
            _ if compares => self.load_side(left, first, size)?,
            Side::Accumulator => emit!(
                self,
                sized(MOVE, size),
                general(RAX, size),
                general(right, size)
            ),
            Side::Pointer(pointer) => {
                let plain = instruction!(
                    sized(MOVE, size),
                    based(wide(pointer), 0),
                    general(right, size)
                );
                self.either(pointer, &plain, |this, place| {
                    this.store_general(right, size, place, true)
                })?;
            }
        }
        let stride = if is_downward {
            -(size as i64)
        } else {
            size as i64
        };
        for side in [first, second] {
            if let Side::Pointer(pointer) = side {
                emit!(
                    self,
                    Code::Lea_r64_m,
                    wide(pointer),
                    based(wide(pointer), stride)
                );
            }
        }
        if compares {
            let forms = [
                Code::Cmp_rm8_r8,
                Code::Cmp_rm16_r16,
                Code::Cmp_rm32_r32,
                Code::Cmp_rm64_r64,
            ];
            emit!(
                self,
                sized(forms, size),
                general(left, size),
                general(right, size)
            );
        }
        match (repeats, compares, instruction.has_repne_prefix()) {
            (false, _, _) => {}
            (true, false, _) => self.code.jump(Aim::Label(again)),
            (true, true, false) => self.code.jump_if(ConditionCode::e, Aim::Label(again)),
            (true, true, true) => self.code.jump_if(ConditionCode::ne, Aim::Label(again)),
        }
        self.code.bind(done);
        self.restore_flags()
    }

    fn load_side(&mut self, to: u32, side: Side, size: usize) -> Option<()> {
        let Side::Pointer(pointer) = side else {
            emit!(self, Code::Mov_rm64_r64, wide(to), Register::RAX);
            return Some(());
        };
        let plain = instruction!(
            sized(LOAD, size),
            general(to, size.max(4)),
            based(wide(pointer), 0)
        );
        self.either(pointer, &plain, |this, place| {
            this.load_general(to, size, place)
        })
    }

    fn either(
        &mut self,
        pointer: u32,
        plain: &Instruction,
        masked: impl FnOnce(&mut Self, Place) -> Option<()>,
    ) -> Option<()> {
        let (is_masked, done) = (self.code.label(), self.code.label());
        emit!(self, Code::Test_rm64_r64, wide(pointer), wide(pointer));
        self.code.jump_if(ConditionCode::s, Aim::Label(is_masked));
        self.code.put(plain)?;
        self.code.jump(Aim::Label(done));
        self.code.bind(is_masked);
        // The helpers may use string instructions themselves.
        let is_downward = self.step().facts.is_downward == Some(true);
        if is_downward {
            emit!(self, Code::Cld);
        }
        masked(self, Place::Shared(Address::at(wide(pointer), 0)))?;
        if is_downward {
            emit!(self, Code::Std);
        }
        self.code.bind(done);
        Some(())
    }

    fn copy_or_fill(&mut self, fills: bool, size: usize) -> Option<()> {
        if size > 1 {
            let bytes = Address {
                base: Register::None,
                index: Register::RCX,
                scale: size as u32,
                displacement: 0,
            };
            emit!(self, Code::Lea_r64_m, Register::RCX, bytes.plain());
        }
        if !fills || size == 8 {
            let link = if fills {
                mask::LINK_FILL
            } else {
                mask::LINK_COPY
            };
            return self.call_helper(link, None, Passed::Nothing);
        }
        let (kept, pattern) = (
            self.take_general(ANY & !HELPER_GENERAL)?,
            self.take_vector(ANY)?,
        );
        let forms = [
            Code::VEX_Vpbroadcastb_xmm_xmmm8,
            Code::VEX_Vpbroadcastw_xmm_xmmm16,
            Code::VEX_Vpbroadcastd_xmm_xmmm32,
            Code::INVALID,
        ];
        emit!(self, Code::Mov_rm64_r64, wide(kept), Register::RAX);
        emit!(self, Code::VEX_Vmovd_xmm_rm32, xmm(pattern), Register::EAX);
        emit!(self, sized(forms, size), xmm(pattern), xmm(pattern));
        self.extract(RAX, pattern, 8)?;
        self.taken_vectors &= !(1 << pattern);
        self.call_helper(mask::LINK_FILL, None, Passed::Nothing)?;
        emit!(self, Code::Mov_rm64_r64, Register::RAX, wide(kept));
        Some(())
    }
}
