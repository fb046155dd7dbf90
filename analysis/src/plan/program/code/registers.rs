//! Which registers carry values into and out of a call, so that a gate may clear the others.

use std::collections::{HashSet, VecDeque};

use harden_cfg::{BranchKind, Exit};
use harden_elf::Vaddr;
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register};

use super::{Call, Callee, Code, libc};
use crate::profile::Place;

/// A bit for each of xmm0 to xmm7, and then these.
const VECTOR_ARGUMENTS: u32 = 0xff;
const VECTOR_RESULTS: u32 = 0b11;
const RAX: u32 = 1 << 8;
/// r10, r11 and xmm8 to xmm15, which the ABI passes nothing in.
const SCRATCH: u32 = 0x3ff << 9;
/// How many calls deep a register is followed.
const DEPTH: usize = 6;

fn bit(register: Register) -> u32 {
    let full = register.full_register();
    match (full, full.number()) {
        (Register::RAX, _) => RAX,
        (Register::R10 | Register::R11, number) => 1 << (number - 1),
        (_, number @ 0..8) if full.is_zmm() => 1 << number,
        (_, number @ 8..16) if full.is_zmm() => 1 << (number + 3),
        _ => 0,
    }
}

/// What becomes of some registers' values from one place on.
#[derive(Default)]
struct Fate {
    read: u32,
    /// The calls that one of them reaches.
    passed: Vec<Place>,
    returned: bool,
}

/// These write the low part of a register, and a compiler means nothing by the rest.
fn starts_afresh(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Cvtsi2sd | Cvtsi2ss | Movlps | Movlpd | Vzeroupper | Vzeroall
    )
}

fn sets_all_bits(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Pcmpeqd
        && instruction.op0_register() == instruction.op1_register()
}

/// Whether an instruction works on one floating-point number.
pub fn is_scalar(instruction: &Instruction) -> bool {
    let is_vector = instruction.op0_register().is_xmm() || instruction.op1_register().is_xmm();
    is_vector && {
        let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
        let is_packed = name.starts_with('p') || name.starts_with("vp");
        !is_packed && (name.ends_with("sd") || name.ends_with("ss") || name.contains("cvt"))
    }
}

impl Code {
    fn fate(&self, start: Place, registers: u32) -> Fate {
        let file = self.file(start);
        let mut info = InstructionInfoFactory::new();
        let mut fate = Fate::default();
        let mut seen: HashSet<(Vaddr, u32)> = HashSet::new();
        let mut waiting = vec![(start.address(), registers)];
        while let Some((at, mut live)) = waiting.pop() {
            let block = file.cfg.block_containing(at);
            let Some(block) = block.filter(|_| live != 0 && seen.insert((at, live))) else {
                continue;
            };
            for instruction in block.instructions(&file.image) {
                let mut written = 0;
                for used in info.info(&instruction).used_registers() {
                    let own = bit(used.register());
                    match used.access() {
                        OpAccess::Write => written |= own,
                        _ if sets_all_bits(&instruction) => written |= own,
                        _ if starts_afresh(&instruction) && own & VECTOR_ARGUMENTS != 0 => {}
                        // A push only pads the stack, and a system call's arguments may be unused.
                        _ if matches!(
                            instruction.mnemonic(),
                            Mnemonic::Push | Mnemonic::Syscall
                        ) => {}
                        _ => fate.read |= own & live,
                    }
                }
                live &= !written;
            }
            let branch = Place::new(start.member(), block.last());
            let call = self.call_at(branch).filter(|_| live != 0);
            fate.passed.extend(call.map(|_| branch));
            fate.returned |= live != 0 && block.exit == Exit::Return;
            let is_over = call.is_some_and(|call| {
                call.branch.kind != BranchKind::Conditional && self.follows_the_abi(&call.callee)
            });
            if !is_over {
                let next = file.cfg.successors(block);
                waiting.extend(
                    next.filter(|&to| !file.cfg.is_callable(to))
                        .map(|to| (to, live)),
                );
            }
        }
        fate
    }

    fn follows_the_abi(&self, callee: &Callee) -> bool {
        match callee {
            Callee::Own(at) => self.file(*at).follows_the_abi.contains(&at.address()),
            _ => true,
        }
    }

    /// With `in_doubt`, so does code that cannot be looked into, if it may.
    fn reads_vectors(&self, call: &Call, in_doubt: bool) -> bool {
        let (mut seen, mut waiting) = (HashSet::new(), VecDeque::from([(call, 0)]));
        while let Some((call, depth)) = waiting.pop_front() {
            let reads = match &call.callee {
                _ if in_doubt && call.counts_vectors => true,
                // What an IFUNC picks has no name, and may be libm's.
                Callee::Foreign(name, known, _) => {
                    in_doubt && (known.is_floating || name.is_empty())
                }
                Callee::Own(entry) if !seen.insert(*entry) => false,
                Callee::Own(entry) if depth < DEPTH => {
                    let fate = self.fate(*entry, VECTOR_ARGUMENTS | RAX);
                    let is_variadic = fate.read & RAX != 0;
                    let onward = fate.passed.iter().filter_map(|&at| self.call_at(at));
                    waiting.extend(
                        onward
                            .filter(|_| !is_variadic)
                            .map(|next| (next, depth + 1)),
                    );
                    !is_variadic && fate.read != 0
                }
                Callee::Library(_) => false,
                _ => in_doubt,
            };
            if reads {
                return true;
            }
        }
        false
    }

    /// Where neither end is sure, both must agree. Otherwise the registers hold only what some
    /// copy left there.
    fn takes_vectors(&self, at: Place, call: &Call) -> bool {
        call.counts_vectors
            || self.reads_vectors(call, false)
            || (self.reads_vectors(call, true) && self.may_give_vectors(at))
    }

    fn may_give_vectors(&self, at: Place) -> bool {
        let (mut seen, mut waiting) = (HashSet::from([at]), VecDeque::from([(at, 0)]));
        while let Some((at, depth)) = waiting.pop_front() {
            let Some(owner) = self.owner(at).filter(|_| depth < DEPTH) else {
                return true;
            };
            let given = self.fate(owner, VECTOR_ARGUMENTS);
            let mut results =
                (self.sites(owner)).filter(|(_, c)| c.branch.kind == BranchKind::Call);
            if given.read != 0
                || self.is_floating(owner, 0)
                || results.any(|(at, call)| self.fate_after(at, call).read != 0)
            {
                return true;
            }
            if given.passed.contains(&at) {
                let callers = self.callers(owner);
                if callers.is_empty() || self.follows_the_abi(&Callee::Own(owner)) {
                    return true;
                }
                let new = callers.iter().filter(|&&caller| seen.insert(caller));
                waiting.extend(new.map(|&caller| (caller, depth + 1)));
            }
        }
        false
    }

    /// Whether a function works with floating-point numbers, or calls one that does.
    fn is_floating(&self, entry: Place, depth: usize) -> bool {
        let makes = |call: &Call| match &call.callee {
            Callee::Own(next) => depth < 2 && self.is_floating(*next, depth + 1),
            Callee::Foreign(_, known, _) => known.is_floating,
            _ => false,
        };
        self.instructions(entry).any(|one| is_scalar(&one)) || self.calls(entry).iter().any(makes)
    }

    fn fate_after(&self, at: Place, call: &Call) -> Fate {
        let next = Place::new(at.member(), at.address() + call.branch.len.into());
        self.fate(next, VECTOR_RESULTS)
    }

    /// Whether xmm0 or xmm1 may be used after a call, as its result or as a value kept across it.
    pub fn needs_vectors_after(&self, at: Place, call: &Call) -> bool {
        let may_return_them = || match &call.callee {
            Callee::Own(entry) => self.is_floating(*entry, 0),
            Callee::Foreign(_, known, _) => known.is_floating,
            _ => true,
        };
        if call.branch.kind != BranchKind::Call {
            return may_return_them();
        }
        let fate = self.fate_after(at, call);
        fate.read != 0 || ((fate.returned || !fate.passed.is_empty()) && may_return_them())
    }

    /// Whether they hold arguments, or values that the callee is known to leave alone.
    pub fn needs_vectors_during(&self, at: Place, call: &Call) -> bool {
        self.takes_vectors(at, call)
            || (!self.follows_the_abi(&call.callee) && self.needs_vectors_after(at, call))
    }

    pub fn returns_vectors(&self, entry: Place) -> bool {
        let mut callers = self.callers(entry).iter();
        self.is_floating(entry, 0)
            || callers.any(|&at| {
                self.call_at(at)
                    .is_some_and(|c| self.needs_vectors_after(at, c))
            })
    }

    fn has_wide_vectors(&self, entry: Place) -> bool {
        let is_wide = |register: Register| {
            register.is_ymm() || register.is_zmm() || (register.is_xmm() && register.number() > 15)
        };
        let mut all = self.instructions(entry);
        all.any(|one| (0..one.op_count()).any(|index| is_wide(one.op_register(index))))
    }

    /// Whether a function takes and gives values only in ways that a gate passes on.
    pub fn can_pass_gate(&self, entry: Place) -> bool {
        !self
            .routine(entry)
            .is_none_or(|own| own.notes.reads_return_address)
            && self.fate(entry, SCRATCH).read == 0
    }

    /// Likewise for one call. A gate puts back only the lower halves of the vector registers.
    pub fn can_gate(&self, at: Place, call: &Call) -> bool {
        let is_plain = match &call.callee {
            Callee::Own(entry) => {
                let shares_vectors = !self.follows_the_abi(&call.callee)
                    && self.owner(at).is_some_and(|own| self.has_wide_vectors(own));
                self.can_pass_gate(*entry) && !shares_vectors
            }
            Callee::Foreign(_, known, _) => known.work != libc::Work::Bound,
            Callee::Library(_) | Callee::Unknown => false,
        };
        is_plain && crate::plan::long_term::can_retarget(&call.branch)
    }
}
