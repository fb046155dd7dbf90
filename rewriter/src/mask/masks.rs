//! Makes the masks that stores use.
//!
//! All that counts is that no address sees a mask twice. So one mask serves a run of stores that are
//! known to hit different words, and the generator's latency is paid once for them all.

use std::ops::Range;

use harden_runtime::mask::{self, Generator};
use iced_x86::{Code, Register};

use super::emitter::{Emitter, thread_local};
use super::helpers::Passed;
use super::registers::{ANY, number, vector, wide, xmm};

/// The newest mask.
#[derive(Clone)]
pub struct Mask {
    pub vector: u32,
    /// How many bytes of the register it fills.
    size: usize,
    /// A general register with a copy.
    general: Option<u32>,
    /// Where it has been used, if that is known: distances from one register.
    uses: Option<(Register, Vec<Range<i64>>)>,
}

impl Mask {
    /// A register that has the state of a sequence, and no mask that may be used.
    pub fn spent(vector: u32) -> Self {
        Self {
            vector,
            size: 16,
            general: None,
            uses: None,
        }
    }
}

impl Emitter<'_> {
    /// The general and the vector registers that hold the mask.
    pub fn mask_registers(&self) -> (u32, u32) {
        self.borrowed.mask.as_ref().map_or((0, 0), |mask| {
            (
                mask.general.map_or(0, |register| 1 << register),
                1 << mask.vector,
            )
        })
    }

    pub fn forget_mask_in(&mut self, general: u32, vectors: u32) {
        self.borrowed
            .mask
            .take_if(|mask| vectors >> mask.vector & 1 != 0);
        if let Some(mask) = &mut self.borrowed.mask {
            mask.general
                .take_if(|register| general >> *register & 1 != 0);
        }
    }

    pub fn narrow_mask(&mut self) {
        if let Some(mask) = &mut self.borrowed.mask {
            mask.size = 16;
        }
    }

    /// These registers have changed, by `distance` if that is known.
    pub fn note_moves(&mut self, general: u32, distance: Option<i64>) {
        let Some(mask) = &mut self.borrowed.mask else {
            return;
        };
        match (&mut mask.uses, distance) {
            (Some((base, _)), _) if general >> number(*base) & 1 == 0 => {}
            (Some((_, uses)), Some(distance)) => {
                for range in uses {
                    *range = range.start - distance..range.end - distance;
                }
            }
            (uses, _) => *uses = None,
        }
    }

    pub fn advance_pad(&mut self, register: u32) -> Option<()> {
        let code = match self.settings.generator {
            Generator::Aes => Code::VEX_Vaesenc_xmm_xmm_xmmm128,
            _ => Code::VEX_Vpaddq_xmm_xmm_xmmm128,
        };
        emit!(
            self,
            code,
            xmm(register),
            xmm(register),
            thread_local(mask::PAD_KEY)
        );
        Some(())
    }

    /// Copies the lowest 16 bytes over `size`.
    pub fn widen(&mut self, register: u32, size: usize) -> Option<()> {
        let whole = vector(register, size);
        match size {
            ..=16 => {}
            32 => emit!(
                self,
                Code::VEX_Vinserti128_ymm_ymm_xmmm128_imm8,
                whole,
                whole,
                xmm(register),
                1
            ),
            _ => emit!(
                self,
                Code::EVEX_Vshufi64x2_zmm_k1z_zmm_zmmm512b64_imm8,
                whole,
                whole,
                whole,
                0
            ),
        }
        Some(())
    }

    /// Starts a sequence of AES masks. It is never written back, so any code may drop it.
    pub fn start_sequence(&mut self, register: u32) -> Option<()> {
        let pad = thread_local(mask::PAD_16);
        emit!(self, Code::VEX_Vmovdqu_xmm_xmmm128, xmm(register), pad);
        self.advance_pad(register)?;
        emit!(self, Code::VEX_Vmovdqu_xmmm128_xmm, pad, xmm(register));
        self.borrowed.mask = Some(Mask::spent(register));
        Some(())
    }

    fn renew_mask(&mut self) -> Option<u32> {
        let old = self.borrowed.mask.take().map(|mask| mask.vector);
        let register = match old.or(self.slots.generator) {
            Some(register) => register,
            None => self.take_vector(ANY)?,
        };
        self.taken_vectors |= 1 << register;
        if self.settings.generator != Generator::Aes {
            self.call_helper(mask::LINK_FRESH, None, Passed::ToVector(register, 16))?;
            return Some(register);
        }
        if old.is_none() {
            self.start_sequence(register)?;
        }
        let key = thread_local(mask::STEP_KEY);
        emit!(
            self,
            Code::VEX_Vaesenc_xmm_xmm_xmmm128,
            xmm(register),
            xmm(register),
            key
        );
        Some(register)
    }

    /// The vector register with a mask for `size` bytes, at a distance from a base if that is known.
    pub fn mask_for(&mut self, place: Option<(Register, i64)>, size: usize) -> Option<u32> {
        let span = place.map(|(base, start)| (base, start..start + size as i64));
        let is_apart = |mask: &mut Mask| match (&mask.uses, &span) {
            (Some((base, uses)), Some((own, new))) => {
                base == own
                    && uses
                        .iter()
                        .all(|old| old.end <= new.start || new.end <= old.start)
            }
            _ => false,
        };
        let mut mask = match self.borrowed.mask.take_if(is_apart) {
            Some(mask) => mask,
            None => Mask::spent(self.renew_mask()?),
        };
        if let Some((base, new)) = span {
            mask.uses.get_or_insert((base, Vec::new())).1.push(new);
        }
        let register = mask.vector;
        if mask.size < size {
            self.widen(register, size)?;
            mask.size = size;
        }
        self.taken_vectors |= 1 << register;
        self.borrowed.mask = Some(mask);
        Some(register)
    }

    /// A general register with the mask's low word, if one has it or is free for it.
    pub fn mask_in_general(&mut self) -> Option<u32> {
        let mask = self.borrowed.mask.as_ref()?;
        let (source, known) = (mask.vector, mask.general);
        let register =
            known.or_else(|| self.least_needed(self.free_general(), |step| step.general))?;
        if known.is_none() {
            emit!(self, Code::VEX_Vmovq_rm64_xmm, wide(register), xmm(source));
            self.borrowed.mask.as_mut()?.general = Some(register);
        }
        self.taken_general |= 1 << register;
        Some(register)
    }
}
