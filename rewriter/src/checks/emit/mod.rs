//! The code of one check. gs leads to the shadow, which has the key of each granule.
//!
//! ```text
//!         lea  a, [operand]
//!         mov  k, a
//!         shr  k, 36                ; the low byte is the pointer's key
//!         shr  a, 4                 ; the low half is the granule
//!         cmp  kl, gs:[al32]
//!         jne  slow
//! back:   ...
//!
//! slow:   shr  k, 8                 ; after the function
//!         cmp  k, 4
//!         jne  back                 ; not in the heap
//!         ...                       ; the runtime judges it
//!         jmp  back
//! ```
//!
//! Where only secrets are keyed, most pointers lead elsewhere. Those skip the check, and the TLB
//! entry for their shadow, by a bit that the heap's band lacks and the kernel's usual places have.

mod flagless;

use harden_analysis::plan::keyed::Scope;
use harden_cfg::Registers;
use harden_elf::Vaddr;
use harden_runtime::keyed::{
    BAND, BAND_SHIFT, CHECK_ENTRY, GRANULE, KEY_SHIFT, MAY_PASS_END, WRITES,
};
use iced_x86::{Code, ConditionCode, MemoryOperand, Register};

use super::steps::{Access, Set, bit};
use crate::copy::assembly::{Aim, Assembly, Label};
use crate::mover::RED_ZONE;

/// Room for two registers, rax and the flags.
const SPILL_DEPTH: i32 = RED_ZONE as i32 + 32;
/// rbp may describe the frame to an unwinder, and rsp does.
const SCRATCH: [Register; 14] = {
    use Register::{R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBX, RCX, RDI, RDX, RSI};
    [
        RAX, RCX, RDX, RSI, RDI, R8, R9, R10, R11, RBX, R12, R13, R14, R15,
    ]
};

struct Slow {
    label: Label,
    back: Label,
    access: Access,
    scratch: [Register; 2],
    original: Vaddr,
}

/// A check that the usual path branches to.
struct Aside {
    label: Label,
    back: Label,
    access: Access,
    live: Registers,
    original: Vaddr,
    /// Where that path has left rcx.
    rcx: Option<Register>,
}

/// What the runtime may ask about: the instruction that the code from each offset stands for.
pub type Listed = Vec<(usize, Vaddr)>;

pub struct Emitter {
    scope: Scope,
    aside: Vec<Aside>,
    pub code: Assembly,
    pub listed: Listed,
    slow: Vec<Slow>,
}

fn resized(register: Register, first: Register) -> Register {
    // The byte registers have ah to bh among them.
    let gap = if first == Register::AL && register.number() >= 4 {
        4
    } else {
        0
    };
    first + (register.number() + gap) as u32
}

fn operand(access: &Access, displacement: i64) -> MemoryOperand {
    let pointer = access.pointer;
    let size = u32::from(displacement != 0);
    let size = if pointer.base == Register::None {
        8
    } else {
        size
    };
    MemoryOperand::new(
        pointer.base,
        pointer.index,
        pointer.scale,
        displacement,
        size,
        false,
        Register::None,
    )
}

fn on_stack(offset: i32) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RSP, offset.into())
}

fn in_shadow(base: Register, displacement: i64, size: u32) -> MemoryOperand {
    MemoryOperand::new(
        base,
        Register::None,
        1,
        displacement,
        size,
        false,
        Register::GS,
    )
}

fn needed_by(access: &Access) -> Set {
    access.pointer.registers() | access.element.map_or(0, |_| bit(Register::RCX))
}

fn free_registers(access: &Access, live: Registers) -> impl Iterator<Item = Register> {
    let taken = live.general | needed_by(access);
    SCRATCH.into_iter().filter(move |&r| taken & bit(r) == 0)
}

/// Of a check where these are live, in no particular unit.
pub fn cost(access: &Access, live: Registers) -> u32 {
    let free = free_registers(access, live).count().min(2) as u32;
    2 - free + if live.flags == 0 { 0 } else { 4 }
}

impl Emitter {
    pub fn new(scope: Scope) -> Self {
        Self {
            scope,
            aside: Vec::new(),
            code: Assembly::new(),
            listed: Vec::new(),
            slow: Vec::new(),
        }
    }

    /// A return address comes first at its offset, and stays.
    pub fn list(&mut self, original: Vaddr) {
        let offset = self.code.len();
        if self
            .listed
            .last()
            .is_none_or(|last| last.0 < offset && last.1 != original)
        {
            self.listed.push((offset, original));
        }
    }

    fn shift(&mut self, register: Register, by: i32) -> Option<()> {
        emit!(self, Code::Shr_rm64_imm8, register, by);
        Some(())
    }

    fn compare(
        &mut self,
        access: &Access,
        [address, key]: [Register; 2],
        slow: Label,
        skip: Option<Label>,
    ) -> Option<()> {
        let (granule, low) = (resized(address, Register::EAX), resized(key, Register::AL));
        emit!(
            self,
            Code::Lea_r64_m,
            address,
            operand(access, access.first)
        );
        if let Some(skip) = skip {
            emit!(self, Code::Bt_rm64_imm8, address, BAND_SHIFT);
            self.code.jump_if(ConditionCode::b, Aim::Label(skip));
        }
        emit!(self, Code::Mov_r64_rm64, key, address);
        self.shift(key, KEY_SHIFT)?;
        if access.element.is_some() {
            self.code.jump(Aim::Label(slow));
            return Some(());
        }
        self.shift(address, GRANULE.ilog2() as i32)?;
        emit!(self, Code::Cmp_r8_rm8, low, in_shadow(granule, 0, 0));
        self.code.jump_if(ConditionCode::ne, Aim::Label(slow));
        // This is exact for an aligned pointer. If it looks too far, the runtime puts that right.
        let further = access.last.div_euclid(GRANULE) - access.first.div_euclid(GRANULE);
        if access.is_field && further > 0 {
            emit!(self, Code::Cmp_r8_rm8, low, in_shadow(granule, further, 1));
        } else if !access.is_field && access.last > access.first {
            emit!(self, Code::Lea_r64_m, address, operand(access, access.last));
            self.shift(address, GRANULE.ilog2() as i32)?;
            emit!(self, Code::Cmp_r8_rm8, low, in_shadow(granule, 0, 0));
        } else {
            return Some(());
        }
        self.code.jump_if(ConditionCode::ne, Aim::Label(slow));
        Some(())
    }

    fn save_flags(&mut self) -> Option<()> {
        emit!(self, Code::Mov_rm64_r64, on_stack(16), Register::RAX);
        emit!(self, Code::Seto_rm8, Register::AL);
        emit!(self, Code::Lahf);
        emit!(self, Code::Mov_rm64_r64, on_stack(24), Register::RAX);
        emit!(self, Code::Mov_r64_rm64, Register::RAX, on_stack(16));
        Some(())
    }

    fn restore_flags(&mut self) -> Option<()> {
        emit!(self, Code::Mov_r64_rm64, Register::RAX, on_stack(24));
        emit!(self, Code::Add_AL_imm8, Register::AL, 0x7f);
        emit!(self, Code::Sahf);
        emit!(self, Code::Mov_r64_rm64, Register::RAX, on_stack(16));
        Some(())
    }

    /// Stands before the instruction at `at`, where `live` must be kept. Reports name `original`.
    /// `has_bmi2` says that the code there needs those instructions anyway.
    pub fn check(
        &mut self,
        access: &Access,
        live: Registers,
        [at, original]: [Vaddr; 2],
        has_bmi2: bool,
    ) -> Option<()> {
        let may_skip = self.scope == Scope::Secrets;
        let is_simple = may_skip && live.flags == 0 && access.pointer.index == Register::None;
        let flagless = flagless::scratch(access, live).filter(|_| has_bmi2);
        if !is_simple && flagless.is_none() {
            return self.whole_check(access, live, [at, original], may_skip);
        }
        let (label, back) = (self.code.label(), self.code.label());
        if let Some(scratch) = flagless {
            self.test_without_flags(access, scratch, label)?;
        } else {
            emit!(self, Code::Bt_rm64_imm8, access.pointer.base, BAND_SHIFT);
            self.code.jump_if(ConditionCode::ae, Aim::Label(label));
        }
        self.code.bind(back);
        self.aside.push(Aside {
            label,
            back,
            access: *access,
            live,
            original,
            rcx: flagless.map(|[_, key]| key),
        });
        Some(())
    }

    fn whole_check(
        &mut self,
        access: &Access,
        live: Registers,
        [at, original]: [Vaddr; 2],
        may_skip: bool,
    ) -> Option<()> {
        let is_live = |register: &Register| live.general & bit(*register) != 0;
        let mut usable = Vec::from_iter(
            SCRATCH
                .into_iter()
                .filter(|&r| needed_by(access) & bit(r) == 0),
        );
        usable.sort_by_key(is_live);
        let scratch = [usable[0], usable[1]];
        let spilled = Vec::from_iter(scratch.into_iter().filter(is_live).zip([0, 8]));
        let uses_stack = live.flags != 0 || !spilled.is_empty();
        if uses_stack {
            emit!(self, Code::Lea_r64_m, Register::RSP, on_stack(-SPILL_DEPTH));
            self.code.set_frame(at, SPILL_DEPTH);
        }
        for &(register, slot) in &spilled {
            emit!(self, Code::Mov_rm64_r64, on_stack(slot), register);
        }
        if live.flags != 0 {
            self.save_flags()?;
        }
        let (label, back) = (self.code.label(), self.code.label());
        self.compare(access, scratch, label, may_skip.then_some(back))?;
        self.code.bind(back);
        self.slow.push(Slow {
            label,
            back,
            access: *access,
            scratch,
            original,
        });
        if live.flags != 0 {
            self.restore_flags()?;
        }
        for &(register, slot) in &spilled {
            emit!(self, Code::Mov_r64_rm64, register, on_stack(slot));
        }
        if uses_stack {
            emit!(self, Code::Lea_r64_m, Register::RSP, on_stack(SPILL_DEPTH));
            self.code.set_frame(at, 0);
        }
        Some(())
    }

    /// Pushes what `runtime/keyed/check.S` takes.
    fn ask_runtime(&mut self, access: &Access, address: Register) -> Option<()> {
        emit!(
            self,
            Code::Lea_r64_m,
            Register::RSP,
            on_stack(-RED_ZONE as i32)
        );
        emit!(
            self,
            Code::Lea_r64_m,
            address,
            operand(access, access.first)
        );
        emit!(self, Code::Push_r64, address);
        match access.element {
            Some(size) => {
                emit!(
                    self,
                    Code::Imul_r64_rm64_imm8,
                    address,
                    Register::RCX,
                    size as i32
                );
                emit!(self, Code::Push_r64, address);
            }
            None => match (access.last - access.first + 1) as i32 {
                size @ ..=127 => emit!(self, Code::Pushq_imm8, size),
                size => emit!(self, Code::Pushq_imm32, size),
            },
        }
        let how = i32::from(access.writes) * WRITES + i32::from(access.may_pass_end) * MAY_PASS_END;
        emit!(self, Code::Pushq_imm8, how);
        emit!(
            self,
            Code::Call_rm64,
            in_shadow(Register::None, CHECK_ENTRY, 8)
        );
        Some(())
    }

    /// They have no unwind entry, since nothing that throws is called from them.
    pub fn add_slow_paths(&mut self) -> Option<()> {
        for aside in std::mem::take(&mut self.aside) {
            self.code.bind(aside.label);
            if let Some(holder) = aside.rcx {
                emit!(self, Code::Mov_r64_rm64, Register::RCX, holder);
            }
            self.whole_check(&aside.access, aside.live, [aside.original; 2], false)?;
            self.code.jump(Aim::Label(aside.back));
        }
        for slow in std::mem::take(&mut self.slow) {
            let [address, key] = slow.scratch;
            self.code.bind(slow.label);
            self.shift(key, BAND_SHIFT - KEY_SHIFT)?;
            self.list(slow.original);
            emit!(self, Code::Cmp_rm32_imm8, resized(key, Register::EAX), BAND);
            self.code.jump_if(ConditionCode::ne, Aim::Label(slow.back));
            self.ask_runtime(&slow.access, address)?;
            self.code.jump(Aim::Label(slow.back));
        }
        Some(())
    }
}
