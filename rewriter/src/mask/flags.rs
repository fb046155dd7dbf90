//! Keeps the flags in a register, since `pushf` would write a secret carry in the clear.

use iced_x86::{Code, Register, RflagsBits};

use super::emitter::Emitter;
use super::registers::{RAX, general, wide};

/// Which flags a register holds.
#[derive(Clone, Copy)]
pub enum SavedFlags {
    Carry(u32),
    Zero(u32),
    All(u32),
}

impl Emitter<'_> {
    /// Lets what follows change the flags, until they are restored. They go to a register of `allowed`.
    pub fn save_flags(&mut self, allowed: u32) -> Option<()> {
        let live = self.live.flags;
        if live == 0 {
            return Some(());
        }
        let has_rax = (self.free_general() & allowed) >> RAX & 1 != 0;
        let home = self.take_general(if has_rax { 1 << RAX } else { allowed })?;
        self.borrowed.flags = Some(match live {
            RflagsBits::CF => {
                emit!(self, Code::Setb_rm8, general(home, 1));
                SavedFlags::Carry(home)
            }
            RflagsBits::ZF => {
                emit!(self, Code::Setne_rm8, general(home, 1));
                SavedFlags::Zero(home)
            }
            _ => {
                self.swap_with_rax(home)?;
                emit!(self, Code::Seto_rm8, Register::AL);
                emit!(self, Code::Lahf);
                self.swap_with_rax(home)?;
                SavedFlags::All(home)
            }
        });
        self.live.flags = 0;
        Some(())
    }

    fn swap_with_rax(&mut self, register: u32) -> Option<()> {
        if register != RAX {
            emit!(self, Code::Xchg_r64_RAX, wide(register), Register::RAX);
        }
        Some(())
    }

    pub fn restore_flags(&mut self) -> Option<()> {
        let (home, flags) = match self.borrowed.flags.take() {
            None => return Some(()),
            Some(SavedFlags::Carry(home)) => {
                emit!(self, Code::Neg_rm8, general(home, 1));
                (home, RflagsBits::CF)
            }
            Some(SavedFlags::Zero(home)) => {
                emit!(self, Code::Test_rm8_r8, general(home, 1), general(home, 1));
                (home, RflagsBits::ZF)
            }
            Some(SavedFlags::All(home)) => {
                self.swap_with_rax(home)?;
                // This overflows if al is 1.
                emit!(self, Code::Add_AL_imm8, Register::AL, 0x7f);
                emit!(self, Code::Sahf);
                self.swap_with_rax(home)?;
                (home, u32::MAX)
            }
        };
        self.taken_general &= !(1 << home);
        self.live.flags = flags;
        Some(())
    }

    /// Restores all the flags, if they were saved, with the zero flag as it is now.
    pub fn restore_flags_but_zero(&mut self, scratch: u32) -> Option<()> {
        /// Its place in what `lahf` gives.
        const ZERO_BIT: u32 = 14;
        if let Some(SavedFlags::All(home)) = self.borrowed.flags {
            emit!(self, Code::Sete_rm8, general(scratch, 1));
            emit!(
                self,
                Code::Movzx_r32_rm8,
                general(scratch, 4),
                general(scratch, 1)
            );
            emit!(self, Code::Shl_rm32_imm8, general(scratch, 4), ZERO_BIT);
            emit!(self, Code::Btr_rm32_imm8, general(home, 4), ZERO_BIT);
            emit!(
                self,
                Code::Or_r32_rm32,
                general(home, 4),
                general(scratch, 4)
            );
        }
        self.restore_flags()
    }

    /// Runs `work` with the flags free, and the register that holds them among `allowed`.
    pub fn keeping_flags(
        &mut self,
        allowed: u32,
        work: impl FnOnce(&mut Self) -> Option<()>,
    ) -> Option<()> {
        if !self.has_live_flags() {
            return work(self);
        }
        self.save_flags(allowed)?;
        work(self)?;
        self.restore_flags()
    }
}
