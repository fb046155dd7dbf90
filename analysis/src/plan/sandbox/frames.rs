//! Widens the bytes of a frame that a library touched to the variables that hold them.
//!
//! Another input may use more of a buffer than the trace did. A stripped file names no variables, but
//! one that is lent has its address taken, and ends where the next address is taken.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use harden_cfg::{Cfg, Exit, Function, Heights};
use harden_elf::{Image, Vaddr};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::files::{Code, Files};
use crate::profile::Place;

const RETURN_ADDRESS: i32 = -8;
/// All of a frame. The runtime leaves out what lies below its bottom.
const WHOLE: Range<i32> = i32::MIN..RETURN_ADDRESS;
const CANARY: u64 = 0x28;
/// Other addresses mostly point into a variable, as to its last byte.
const ALIGNMENT: i32 = 4;

pub struct Frame {
    pub entry: Place,
    /// The function and its cold parts.
    pub code: Vec<Range<Vaddr>>,
    pub variables: Vec<Range<i32>>,
}

/// What a function does with its frame. Offsets count from the caller's stack pointer.
#[derive(Default)]
struct Uses {
    addresses: BTreeSet<i32>,
    /// Those that are taken with no index, and the stack protector's slot.
    starts: BTreeSet<i32>,
    /// The slots that it reads or writes itself, and those that it reads as whole numbers.
    accessed: BTreeSet<i32>,
    numbers: BTreeSet<i32>,
    saved: BTreeSet<i32>,
    /// Each call's return address and stack arguments.
    outgoing: Vec<(Vaddr, Range<i32>)>,
    /// Below this, the frame is realigned or of variable size.
    fixed_bottom: i32,
    is_variable: bool,
}

fn parts_of<'a>(cfg: &'a Cfg, function: &'a Function) -> Vec<&'a Function> {
    let mut parts = vec![function];
    let mut done = 0;
    while let Some(&part) = parts.get(done) {
        let next = part.blocks.iter().flat_map(|block| cfg.successors(block));
        for other in next.filter_map(|at| cfg.function_containing(at)) {
            if !other.callable && parts.iter().all(|known| known.entry != other.entry) {
                parts.push(other);
            }
        }
        done += 1;
    }
    parts
}

fn offset(heights: Heights, base: Register, displacement: u64) -> Option<i32> {
    let height = match base {
        Register::RSP => heights.rsp,
        Register::RBP => heights.rbp,
        _ => None,
    };
    (height?.checked_add(displacement as i64)? - 8)
        .try_into()
        .ok()
}

impl Uses {
    fn of(image: &Image, code: &Code, parts: &[&Function]) -> Self {
        let (mut uses, mut info) = (Self::default(), InstructionInfoFactory::new());
        for block in parts.iter().flat_map(|part| &part.blocks) {
            let heights = code.flow.heights_in_block(image, block);
            let mut canary = Register::None;
            for (instruction, &heights) in block.instructions(image).zip(&heights) {
                uses.add(&instruction, heights, &mut canary, &mut info);
            }
            let top = heights.last().and_then(|&at| offset(at, Register::RSP, 0));
            if let Exit::Call { .. } = block.exit {
                // No variable has a known place in a frame of unknown height.
                let top = top.unwrap_or(i32::MIN);
                let bytes = 8 * i32::from(code.flow.call(block.last()).stack_words);
                uses.outgoing.push((block.end, top..top + bytes));
            }
        }
        // What a call may pass is an upper bound, which can take in variables.
        for (_, passed) in &mut uses.outgoing {
            let variable = uses.addresses.range(passed.clone()).next();
            passed.end = variable.copied().unwrap_or(passed.end);
        }
        uses
    }

    fn add(
        &mut self,
        instruction: &Instruction,
        heights: Heights,
        canary: &mut Register,
        info: &mut InstructionInfoFactory,
    ) {
        let top = offset(heights, Register::RSP, 0);
        self.fixed_bottom = self.fixed_bottom.min(top.unwrap_or(0));
        self.is_variable |= top.is_none();
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        let displacement = instruction.memory_displacement64();
        let slot = offset(heights, instruction.memory_base(), displacement).filter(|_| has_memory);
        let is_indexed = instruction.memory_index() != Register::None;
        match (instruction.mnemonic(), slot) {
            (Mnemonic::Push, None) if first == Register::RSP => self.take(top, false),
            (Mnemonic::Push, None) => self.saved.extend(top.map(|top| top - 8)),
            (Mnemonic::Mov, None) if instruction.memory_segment() == Register::FS && has_memory => {
                *canary = if displacement == CANARY {
                    first
                } else {
                    *canary
                };
            }
            (Mnemonic::Mov, None) if first.is_gpr64() && first != Register::RSP => {
                self.take(offset(heights, second, 0), false);
            }
            (Mnemonic::Lea, Some(_)) if first != Register::RSP => self.take(slot, is_indexed),
            (Mnemonic::Mov, Some(slot)) if second == *canary && second != Register::None => {
                self.starts.insert(slot);
                *canary = Register::None;
            }
            (Mnemonic::Lea | Mnemonic::Nop, _) | (_, None) => {}
            (_, Some(_)) if is_indexed => {}
            (_, Some(slot)) => {
                self.accessed.insert(slot);
                let mut used = info.info(instruction).used_memory().iter();
                let is_read =
                    used.any(|m| matches!(m.access(), OpAccess::Read | OpAccess::ReadWrite));
                if is_read && matches!(instruction.memory_size().size(), 4 | 8) {
                    self.numbers.insert(slot);
                }
            }
        }
    }

    fn take(&mut self, address: Option<i32>, is_indexed: bool) {
        self.addresses.extend(address);
        (self.starts).extend(address.filter(|at| !is_indexed && at % ALIGNMENT == 0));
    }

    /// Where the registers start that it saves on entry.
    fn ceiling(&self) -> i32 {
        let mut lowest = RETURN_ADDRESS;
        while self.saved.contains(&(lowest - 8)) && !self.accessed.contains(&(lowest - 8)) {
            lowest -= 8;
        }
        lowest
    }

    fn widen(&self, mut touched: Range<i32>) -> Option<Range<i32>> {
        // A gate copies the arguments on the stack.
        while let Some((_, passed)) = self.outgoing.iter().find(|o| o.1.contains(&touched.start)) {
            touched.start = passed.end;
        }
        if touched.is_empty() {
            return None;
        }
        let start = match self.addresses.range(..=touched.start).next_back() {
            _ if self.is_variable && touched.start < self.fixed_bottom => i32::MIN,
            Some(&start) => start,
            None => touched.start,
        };
        if start == i32::MIN && touched.end <= self.fixed_bottom {
            return Some(start..self.fixed_bottom);
        }
        // The function reads the fields of a structure itself, and seldom a buffer's far bytes.
        let is_buffer = self
            .accessed
            .range(start..touched.end)
            .all(|&at| at == start);
        let number = self
            .numbers
            .range(touched.end..)
            .next()
            .filter(|_| is_buffer);
        let ends = [self.starts.range(touched.end..).next(), number];
        let end = ends
            .into_iter()
            .flatten()
            .copied()
            .fold(self.ceiling(), i32::min);
        Some(start..end.max(touched.end))
    }
}

fn joined(mut ranges: Vec<Range<i32>>) -> Vec<Range<i32>> {
    ranges.sort_by_key(|range| range.start);
    let mut all: Vec<Range<i32>> = Vec::new();
    for range in ranges {
        match all.last_mut() {
            Some(last) if last.end >= range.start => last.end = last.end.max(range.end),
            _ => all.push(range),
        }
    }
    all
}

/// The return address of each call in a file, and how many bytes it passes on the stack.
pub fn stack_arguments(image: &Image, code: &Code) -> Vec<(Vaddr, u32)> {
    let functions = code.cfg.functions().iter().filter(|f| f.callable);
    let uses = functions.map(|function| Uses::of(image, code, &parts_of(&code.cfg, function)));
    let calls = uses.flat_map(|uses| uses.outgoing);
    calls
        .map(|(at, passed)| (at, passed.end.abs_diff(passed.start)))
        .collect()
}

/// A cold part has the frame of the function that leads to it.
fn owner(cfg: &Cfg, at: Vaddr) -> Option<Vaddr> {
    let function = cfg.function_containing(at)?;
    let callers = (!function.callable).then(|| cfg.callers(function.entry));
    Some(
        callers
            .and_then(|all| all.first().copied())
            .unwrap_or(function.entry),
    )
}

/// The frames that hold the `logged` instructions are lent whole.
pub fn plan(files: &Files, logged: BTreeSet<Place>) -> Vec<Frame> {
    let traced = files.workload.loans.lent_frames.iter();
    let traced = traced.map(|&(at, low, high)| (at, low..high));
    let mut touched: BTreeMap<Place, Vec<Range<i32>>> = BTreeMap::new();
    for (at, bytes) in traced.chain(logged.into_iter().map(|at| (at, WHOLE))) {
        let entry = files
            .code(at.member())
            .and_then(|(_, code)| owner(&code.cfg, at.address()));
        if let Some(entry) = entry {
            touched
                .entry(Place::new(at.member(), entry))
                .or_default()
                .push(bytes);
        }
    }
    let frame = |(entry, ranges): (Place, Vec<Range<i32>>)| {
        let (image, code) = files.code(entry.member())?;
        let parts = parts_of(&code.cfg, code.cfg.function_at(entry.address())?);
        let uses = Uses::of(image, code, &parts);
        let widen = |bytes: Range<i32>| match bytes == WHOLE {
            true => Some(WHOLE),
            false => uses.widen(bytes),
        };
        Some(Frame {
            entry,
            code: parts.iter().map(|part| part.entry..part.end).collect(),
            variables: joined(ranges.into_iter().filter_map(widen).collect()),
        })
    };
    touched.into_iter().filter_map(frame).collect()
}
