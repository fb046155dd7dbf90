//! Changes how instructions are encoded, without changing what they do or where calls return.
//!
//! Original addresses never move. An instruction is re-encoded where it stands, or its branch is
//! sent through an island, or it runs from a stub in a new section:
//!
//! ```text
//! site:  jmp stub ───────▶ stub:  the window's instructions, re-encoded
//!        int3 ...                 jmp back ─┐
//! back:  ◀──────────────────────────────────┘
//! ```
//!
//! The caller says which byte patterns are forbidden, and no change leaves one behind.

mod lower;
mod reencode;
mod relocate;
mod stub;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use harden_cfg::{Cfg, Target};
use harden_elf::{Image, Vaddr};
use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Register};

use crate::record::Record;
use stub::Place;
pub(crate) use stub::Stub;
pub(crate) use window::has_computed_jump;

pub(crate) const INT3: u8 = 0xcc;
pub(crate) const NOP: u8 = 0x90;
pub(crate) const JUMP: u8 = 0xe9;
pub(crate) const JUMP_LEN: u64 = 5;
/// What a function may keep below rsp.
pub(crate) const RED_ZONE: i64 = 128;
/// Enough to change the two low bytes of a displacement.
const MAX_SHIFT: u64 = 520;

/// What the caller wants kept out of the code, and how it wants some instructions rewritten.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    /// The length of every forbidden pattern.
    pub pattern_len: usize,
    pub is_forbidden: fn(&[u8]) -> bool,
    /// Emits a substitute for an instruction and returns true, or leaves it to the mover.
    pub substitute: fn(&mut Stub, &Instruction) -> Option<bool>,
}

impl Rules {
    fn allow(&self, bytes: &[u8]) -> bool {
        !bytes.windows(self.pattern_len).any(self.is_forbidden)
    }
}

/// Emits what is to run beside the instruction at an address, if anything.
type Insertion<'a> = &'a dyn Fn(&mut Stub, Vaddr) -> Option<()>;

/// Like [`Rules::substitute`].
type Replacement<'a> = &'a dyn Fn(&mut Stub, &Instruction) -> Option<bool>;

/// Collects the changes to one image. A method that fails leaves them as they were.
pub(crate) struct Mover<'a> {
    image: &'a Image,
    cfg: &'a Cfg,
    rules: Rules,
    before: Insertion<'a>,
    after: Insertion<'a>,
    replacement: Replacement<'a>,
    /// The calls that may move, in order. They then return by way of their stub.
    moving_calls: &'a [Vaddr],
    /// Code that may only be changed when it is itself at fault.
    pinned: Vec<Range<Vaddr>>,
    /// Where calls and jumps from other functions lead, and the words that the loader writes.
    branch_targets: BTreeSet<Vaddr>,
    relocated: BTreeSet<Vaddr>,
    /// Disjoint, by address.
    patches: BTreeMap<Vaddr, Vec<u8>>,
    /// The patches that replace no instruction.
    fillers: BTreeSet<Vaddr>,
    stubs: Vec<Stub>,
    next_stub: Vaddr,
}

impl<'a> Mover<'a> {
    /// Stubs are laid out from `base`.
    pub fn new(
        image: &'a Image,
        cfg: &'a Cfg,
        rules: Rules,
        base: Vaddr,
        pinned: Vec<Range<Vaddr>>,
    ) -> Self {
        let direct = cfg
            .branches()
            .iter()
            .filter_map(|branch| match branch.target {
                Target::Direct(target) => Some(target),
                _ => None,
            });
        Mover {
            branch_targets: direct.collect(),
            relocated: image.relocations().iter().map(|r| r.at).collect(),
            image,
            cfg,
            rules,
            before: &|_, _| Some(()),
            after: &|_, _| Some(()),
            replacement: &|_, _| Some(false),
            moving_calls: &[],
            pinned,
            patches: BTreeMap::new(),
            fillers: BTreeSet::new(),
            stubs: Vec::new(),
            next_stub: base,
        }
    }

    /// Applies to every instruction that moves to a stub from now on.
    pub fn insert(&mut self, before: Insertion<'a>, after: Insertion<'a>) {
        (self.before, self.after) = (before, after);
    }

    /// Likewise. The indirect calls among the sorted `sites` may move too.
    pub fn replace(&mut self, replacement: Replacement<'a>, sites: &'a [Vaddr]) {
        (self.replacement, self.moving_calls) = (replacement, sites);
    }

    /// What the changes so far replace. It must be written with them, or they cannot be verified.
    pub fn record(&self) -> Record {
        let mut record = Record::default();
        for (&at, bytes) in &self.patches {
            let original = self.image.read(at, bytes.len()).unwrap_or_default();
            match self.fillers.contains(&at) {
                true => record.filler(at, original),
                false => record.code(at, original, !self.cfg.is_go_code(at)),
            }
        }
        if let (Some(first), Some(last)) = (self.stubs.first(), self.stubs.last()) {
            record.stubs(first.start()..last.end());
        }
        record
    }

    pub fn finish(self) -> (BTreeMap<Vaddr, Vec<u8>>, Vec<Stub>) {
        (self.patches, self.stubs)
    }

    /// Whether an earlier change has replaced any byte of `range`.
    pub fn is_patched(&self, range: Range<Vaddr>) -> bool {
        let last = self.patches.range(..range.end).next_back();
        last.is_some_and(|(&at, bytes)| at + bytes.len() as u64 > range.start)
    }

    /// Replaces a byte that nothing runs or reads with a trap.
    pub fn erase(&mut self, at: Vaddr) -> Option<()> {
        self.overwrite(at, vec![INT3])?;
        self.fillers.insert(at);
        Some(())
    }

    /// Replaces whole instructions, unless that would leave a forbidden pattern in or next to them.
    pub fn overwrite(&mut self, at: Vaddr, bytes: Vec<u8>) -> Option<()> {
        self.commit(vec![(at, bytes)], Vec::new())
    }

    /// Gives the instruction another encoding of the same length.
    pub fn reencode(&mut self, instruction: &Instruction) -> Option<()> {
        let at = Vaddr(instruction.ip());
        let bytes = reencode::alternative(instruction, self.image.read(at, instruction.len())?)?;
        self.overwrite(at, bytes)
    }

    /// Sends a call or a long jump through an island, which leaves a return address as it was.
    pub fn reroute(&mut self, branch: &Instruction) -> Option<()> {
        let (at, next) = (Vaddr(branch.ip()), Vaddr(branch.next_ip()));
        let mut site = self.image.read(at, branch.len())?.to_vec();
        let opcode = site.len().checked_sub(JUMP_LEN as usize)?;
        let mut onward = *branch;
        if branch.is_call_near_indirect() {
            site.fill(NOP);
            site[opcode] = 0xe8;
            onward.set_code(Code::Jmp_rm64);
            if branch.memory_base() == Register::RSP {
                lower::displace(&mut onward, 8)?;
            }
        } else if branch.is_call_near() || branch.is_jmp_near() || branch.is_jcc_near() {
            onward = Instruction::with_branch(Code::Jmp_rel32_64, branch.near_branch64()).ok()?;
        } else {
            return None;
        }
        let is_call = branch.is_call_near() || branch.is_call_near_indirect();
        (0..MAX_SHIFT).find_map(|shift| {
            let mut island = self.stub_at(self.next_stub + shift, at);
            island.describe(if is_call {
                Place::Called
            } else {
                Place::before(at)
            });
            island.emit(onward)?;
            site[opcode + 1..].copy_from_slice(&displacement(next, island.start())?);
            self.commit(vec![(at, site.clone())], vec![island])
        })
    }

    fn stub_at(&self, start: Vaddr, site: Vaddr) -> Stub {
        // Go keeps nothing below rsp, and a goroutine's stack may not have 128 bytes to spare.
        Stub::new(
            start,
            self.rules,
            if self.cfg.is_go_code(site) {
                0
            } else {
                RED_ZONE as i32
            },
        )
    }

    fn commit(&mut self, patches: Vec<(Vaddr, Vec<u8>)>, stubs: Vec<Stub>) -> Option<()> {
        let ranges: Vec<_> = patches
            .iter()
            .map(|(at, bytes)| *at..*at + bytes.len() as u64)
            .collect();
        let must_stay = |range: &Range<Vaddr>| {
            self.is_patched(range.clone())
                || !stubs.is_empty() && self.cfg.is_portable_code(range.start)
        };
        if ranges.iter().any(must_stay) {
            return None;
        }
        self.patches.extend(patches);
        let margin = self.rules.pattern_len as u64 - 1;
        let is_clean = |range: &Range<Vaddr>| {
            let around = range.start.0.saturating_sub(margin)..(range.end + margin).0;
            self.rules
                .allow(&around.map(|at| self.byte(Vaddr(at))).collect::<Vec<_>>())
        };
        if !ranges.iter().all(is_clean) || ranges.iter().any(|range| self.is_relocated(range)) {
            for range in &ranges {
                self.patches.remove(&range.start);
            }
            return None;
        }
        // The byte between two stubs keeps a pattern from spanning them.
        self.next_stub = stubs.last().map_or(self.next_stub, |stub| stub.end() + 1);
        self.stubs.extend(stubs);
        Some(())
    }

    /// Whether the loader writes to these bytes, through a text relocation.
    fn is_relocated(&self, range: &Range<Vaddr>) -> bool {
        let last = self.relocated.range(..range.end).next_back();
        last.is_some_and(|&at| range.start < at + 8)
    }

    fn byte(&self, at: Vaddr) -> u8 {
        let patch = self.patches.range(..=at).next_back();
        let patched = patch.and_then(|(&start, bytes)| bytes.get((at - start) as usize));
        patched
            .or_else(|| self.image.read(at, 1)?.first())
            .copied()
            .unwrap_or(0)
    }
}

/// The recovered instructions that have a byte in `range`.
pub(crate) fn instructions_over(image: &Image, cfg: &Cfg, range: Range<Vaddr>) -> Vec<Instruction> {
    let starts = (range.start.0.saturating_sub(14)..range.end.0).map(Vaddr);
    let decoded = starts
        .filter(|&at| cfg.is_instruction(at))
        .filter_map(|at| decode(image, at));
    decoded
        .filter(|instruction| instruction.next_ip() > range.start.0)
        .collect()
}

fn decode(image: &Image, at: Vaddr) -> Option<Instruction> {
    Some(Decoder::with_ip(64, image.read_to_end(at)?, at.0, DecoderOptions::NONE).decode())
}

fn span(window: &[Instruction]) -> Range<Vaddr> {
    Vaddr(window.first().map_or(0, Instruction::ip))
        ..Vaddr(window.last().map_or(0, Instruction::next_ip))
}

pub(crate) fn displacement(next: Vaddr, target: Vaddr) -> Option<[u8; 4]> {
    Some(i32::try_from((target - next) as i64).ok()?.to_le_bytes())
}
