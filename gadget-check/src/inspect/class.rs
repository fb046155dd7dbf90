//! Decides what the bytes of a sequence are to the program, by decoding from a known boundary.

use std::io;
use std::ops::Range;

use serde::{Serialize, Serializer};

use super::layout::Contents;
use crate::code::Code;
use crate::sequence::LENGTH;
use crate::xed::{self, Instruction};

/// How many instructions are shown on each side of those that hold the sequence.
const CONTEXT: usize = 3;
/// A longer range is not decoded from its start, but only around the block that holds the sequence.
const LONGEST_SWEEP: u64 = 32 << 10;
const BLOCK: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Instruction,
    SpansInstructions,
    Immediate,
    Displacement,
    ModrmSib,
    Data,
    Padding,
    Unknown,
}

impl Class {
    pub fn name(self) -> &'static str {
        match self {
            Self::Instruction => "instruction",
            Self::SpansInstructions => "spans-instructions",
            Self::Immediate => "immediate",
            Self::Displacement => "displacement",
            Self::ModrmSib => "modrm-sib",
            Self::Data => "data",
            Self::Padding => "padding",
            Self::Unknown => "unknown",
        }
    }
}

impl Serialize for Class {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(self.name())
    }
}

/// A range of code, decoded as far as it is valid.
#[derive(Default)]
struct Sweep {
    vaddr: u64,
    bytes: Vec<u8>,
    /// The offset of each instruction.
    starts: Vec<u32>,
    /// The offset after the last one.
    reached: usize,
    /// How many are not filler.
    useful: usize,
}

impl Sweep {
    fn new(bytes: &[u8], vaddr: u64) -> Self {
        let mut sweep = Self {
            vaddr,
            bytes: bytes.to_vec(),
            ..Self::default()
        };
        for instruction in xed::sweep(bytes, vaddr) {
            sweep.starts.push(sweep.reached as u32);
            sweep.reached += instruction.length();
            sweep.useful += usize::from(!is_filler(&instruction));
        }
        sweep
    }

    /// Decodes bytes that may start and end inside an instruction. One of the first few is a true
    /// boundary, so if every way of reading them fails or falls into step, the result is the true
    /// one. If not, it is empty.
    fn synchronised(bytes: &[u8], vaddr: u64) -> Self {
        let mut candidates =
            (0..xed::MAX_LENGTH.min(bytes.len())).map(|n| (&bytes[n..], vaddr + n as u64));
        let mut sweeps = candidates.clone().map(|(bytes, at)| Self::new(bytes, at));
        let Some(sweep) = sweeps.find(Self::is_nearly_whole) else {
            return Self::default();
        };
        let is_boundary = |at: u64| {
            let offset = at.wrapping_sub(sweep.vaddr) as u32;
            sweep.starts.binary_search(&offset).is_ok()
        };
        let all_agree = candidates.all(|(bytes, at)| {
            let ends = xed::sweep(bytes, at).map(|instruction| instruction.end());
            (ends.take_while(|&end| !is_boundary(end))).all(|end| end < vaddr + BLOCK / 2)
        });
        if all_agree { sweep } else { Self::default() }
    }

    fn is_nearly_whole(&self) -> bool {
        self.bytes.len() - self.reached < xed::MAX_LENGTH
    }

    fn drop_cut_instruction(&mut self) {
        if self.is_nearly_whole() {
            self.bytes.truncate(self.reached);
        }
    }

    /// Data rarely decodes for long. Zero fill at the end may leave part of an instruction.
    fn is_all_code(&self) -> bool {
        self.bytes[self.reached..].iter().all(|&byte| byte == 0)
    }

    /// The instructions that hold the sequence and their neighbours; none if it was not reached.
    fn around(&self, vaddr: u64) -> Vec<Instruction> {
        let offset = vaddr.wrapping_sub(self.vaddr) as usize;
        if offset >= self.reached {
            return Vec::new();
        }
        let count_below = |end: usize| self.starts.partition_point(|&s| (s as usize) < end);
        let first = count_below(offset + 1).saturating_sub(1 + CONTEXT);
        let count = count_below(offset + LENGTH) + CONTEXT - first;
        let start = self.starts[first];
        let address = self.vaddr + u64::from(start);
        let instructions = xed::sweep(&self.bytes[start as usize..], address);
        instructions.take(count).collect()
    }
}

/// Keeps the last sweep, since the next sequence is often in the same function.
pub(super) struct Classifier<'a> {
    code: &'a Code<'a>,
    swept: Range<u64>,
    sweep: Sweep,
    /// Over all sweeps. Symbols that overlap can call for the same code again and again.
    decoded: u64,
}

impl<'a> Classifier<'a> {
    pub fn new(code: &'a Code) -> Self {
        Self {
            code,
            swept: 0..0,
            sweep: Sweep::default(),
            decoded: 0,
        }
    }

    fn decode(&mut self, range: &Range<u64>, vaddr: u64) -> io::Result<()> {
        let block = vaddr - vaddr % BLOCK;
        let is_long = range.end.saturating_sub(range.start) > LONGEST_SWEEP;
        let wanted = if is_long {
            range.start.max(block.saturating_sub(BLOCK))..range.end.min(block + 2 * BLOCK)
        } else {
            range.clone()
        };
        if self.swept != wanted {
            let bytes = self.code.read(wanted.clone())?;
            self.decoded += bytes.len() as u64;
            self.sweep = if is_long && wanted.start > range.start {
                Sweep::synchronised(&bytes, wanted.start)
            } else {
                Sweep::new(&bytes, wanted.start)
            };
            if wanted.end < range.end {
                self.sweep.drop_cut_instruction();
            }
            self.swept = wanted;
        }
        Ok(())
    }

    /// The class, and the instructions around the sequence if it is in code.
    pub fn classify(
        &mut self,
        vaddr: u64,
        contents: &Contents,
    ) -> io::Result<(Class, Vec<Instruction>)> {
        let bare = |class| Ok((class, Vec::new()));
        let range = match contents {
            Contents::Unknown => return bare(Class::Unknown),
            Contents::Padding => return bare(Class::Padding),
            Contents::Data => return bare(Class::Data),
            _ if self.decoded > harden_limits::CLASSIFIED_BYTES => return bare(Class::Unknown),
            Contents::Function(range) | Contents::Unmarked { range, .. } => range,
        };
        self.decode(range, vaddr)?;
        let around = self.sweep.around(vaddr);
        let Some(holder) = around.iter().find(|i| holds(i, vaddr)) else {
            return bare(Class::Unknown);
        };
        if let Contents::Unmarked {
            follows_function, ..
        } = *contents
        {
            if !self.sweep.is_all_code() {
                return bare(Class::Unknown);
            }
            // Code would need a way in and a way out, and here is nothing but the sequence.
            if follows_function && self.sweep.useful <= 1 {
                return bare(Class::Padding);
            }
        }
        Ok((class_within(holder, vaddr), around))
    }
}

fn holds(instruction: &Instruction, vaddr: u64) -> bool {
    instruction.address() < vaddr + LENGTH as u64 && vaddr < instruction.end()
}

fn is_filler(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), "NOP" | "INT3") || instruction.bytes() == [0, 0]
}

/// A sequence that lies in several fields takes the class of the one with its first byte.
fn class_within(instruction: &Instruction, vaddr: u64) -> Class {
    let first = (vaddr - instruction.address()) as usize;
    let is_real = matches!(instruction.mnemonic(), "WRPKRU" | "XRSTOR" | "XRSTOR64");
    if is_real && instruction.opcode_position() == first + 1 {
        Class::Instruction
    } else if first + LENGTH > instruction.length() {
        Class::SpansInstructions
    } else if instruction.immediate_field().contains(&first) {
        Class::Immediate
    } else if instruction.displacement_field().contains(&first) {
        Class::Displacement
    } else if (first..first + LENGTH).any(|index| instruction.modrm_field().contains(&index)) {
        Class::ModrmSib
    } else {
        Class::Unknown
    }
}

/// The instructions that hold the sequence, without the fields that may hold an address. Where no
/// name tells one function from another, the operations around them are added.
pub(super) fn shape(class: Class, around: &[Instruction], vaddr: u64, is_unnamed: bool) -> String {
    let describe = |instruction: &Instruction| {
        if !holds(instruction, vaddr) {
            let counts = is_unnamed && !is_filler(instruction);
            return counts.then(|| instruction.mnemonic().to_owned());
        }
        let mut bytes = instruction.bytes().to_vec();
        bytes[instruction.displacement_field()].fill(0);
        if class != Class::Immediate {
            bytes[instruction.immediate_field()].fill(0);
        }
        Some(super::listing::hex(&bytes))
    };
    let parts: Vec<_> = around.iter().filter_map(describe).collect();
    parts.join(" ")
}
