//! Compares a file, with its recorded edits undone, with the file that it was made from.
//!
//! The domain retargets tens of thousands of instructions, which would be costly to record. Each
//! must be the stock instruction, and lead to the same function by another route.

use std::collections::HashMap;
use std::ops::Range;

use object::LittleEndian as Le;
use object::elf;

use super::dynamic::{Dynamic, slot_behind};
use super::loaded::Loaded;
use super::stubs::{Lead, Stubs};
use super::{Check, Verdict, record};
use crate::xed::Instruction;

/// How far before its first changed byte a retargeted instruction may start, likeliest first.
const LEADS: [u64; 8] = [1, 3, 0, 2, 4, 5, 6, 7];
/// Ends a cycle of functions that only jump to each other.
const MOST_HOPS: usize = 8;
/// More than this says that the files are unrelated, and not where they differ.
const MOST_PROBLEMS: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Destination {
    Code(u64),
    /// Whatever the loader puts in this slot.
    Slot(u64),
}

struct Routes<'a> {
    stock: &'a Loaded<'a>,
    stubs: &'a Stubs,
    /// The slots that name one of the file's own functions.
    own_slots: HashMap<u64, u64>,
    known: HashMap<u64, Destination>,
    /// The allocator's wrappers that the record lets stand in for others.
    unpooled: Vec<(u64, u64)>,
}

pub fn check(file: &Loaded, stock: &Loaded, stubs: &Stubs, verdict: &mut Verdict) {
    let mut routes = Routes::new(stock, stubs);
    let edits = record::read(file).ok().flatten().unwrap_or_default();
    routes.unpooled = edits.into_iter().flat_map(|edit| edit.unpooled).collect();
    for range in code_of(stock) {
        compare_code(file, range, &mut routes, verdict);
    }
    compare_pointers(&Dynamic::of(file), &Dynamic::of(stock), stubs, verdict);
}

/// Without sections, code that shares a segment with the loader's tables cannot be told from them.
fn code_of(stock: &Loaded) -> Vec<Range<u64>> {
    let sections = stock.sections.iter().filter(|section| section.is_code);
    let segments = (stock.segments.iter()).filter(|s| s.is_executable() && !s.holds_header);
    match stock.sections.is_empty() {
        true => segments.map(|segment| segment.stored()).collect(),
        false => sections.map(|section| section.range.clone()).collect(),
    }
}

fn compare_code(file: &Loaded, range: Range<u64>, routes: &mut Routes, verdict: &mut Verdict) {
    let Some(before) = routes.stock.read(range.clone()) else {
        return;
    };
    let Some(after) = file.read(range.clone()) else {
        let text = "the stock file has code here, and this one has not";
        return verdict.fail_at(Check::Instruction, range.start, text);
    };
    let (mut explained, mut last_stray) = (range.start, None);
    let pairs = range.zip(before.iter().zip(after.iter()));
    for (at, _) in pairs.filter(|(_, (before, after))| before != after) {
        if at < explained {
            continue;
        }
        let starts = LEADS.iter().filter_map(|lead| at.checked_sub(*lead));
        let mut ends = starts
            .filter(|&start| start >= explained)
            .filter_map(|start| routes.retargeted(file, start));
        if let Some(end) = ends.find(|&end| end > at) {
            explained = end;
            verdict.retargeted_instructions += 1;
        } else if last_stray.replace(at).is_none_or(|last| at - last > 8) {
            let text =
                "the code differs from the stock file's, and leads elsewhere or has no record";
            verdict.fail_at(Check::Instruction, at, text);
            if verdict.problems.len() >= MOST_PROBLEMS {
                return;
            }
        }
    }
}

/// Exports, constructors and stored pointers may now lead to a stub, but only to their own.
fn compare_pointers(file: &Dynamic, stock: &Dynamic, stubs: &Stubs, verdict: &mut Verdict) {
    let symbols = (stock.symbols().iter().zip(file.symbols())).map(|(before, after)| {
        let is_function = before.st_type() == elf::STT_FUNC;
        (before.st_value.get(Le), after.st_value.get(Le), is_function)
    });
    let tags = [elf::DT_INIT, elf::DT_FINI].into_iter();
    let tags = tags.filter_map(|tag| Some((stock.tag(tag)?, file.tag(tag)?, true)));
    let addends = stock.relocations_in(file).map(|(before, after)| {
        let [before, after] = [before, after].map(|r| r.r_addend.get(Le) as u64);
        (before, after, false)
    });
    let mut wrong = symbols.chain(tags).chain(addends).filter(|pointer| {
        let &(before, after, is_function) = pointer;
        match stubs.get(&after) {
            Some(&lead) => lead != Lead::Function(before),
            None => is_function && after != before,
        }
    });
    for (before, after, _) in wrong.by_ref().take(MOST_PROBLEMS) {
        let text =
            format!("a pointer to the function at {before:#x} now leads here, and not to it");
        verdict.fail_at(Check::Stub, after, text);
    }
}

impl<'a> Routes<'a> {
    fn new(stock: &'a Loaded, stubs: &'a Stubs) -> Self {
        let dynamic = Dynamic::of(stock);
        let symbols = dynamic.symbols();
        let own_slots = dynamic.relocations().filter_map(|relocation| {
            let symbol = symbols.get(relocation.r_sym(Le, false) as usize)?;
            let is_own = symbol.st_shndx.get(Le) != elf::SHN_UNDEF
                && symbol.st_type() == elf::STT_FUNC
                && relocation.r_addend.get(Le) == 0;
            is_own.then(|| (relocation.r_offset.get(Le), symbol.st_value.get(Le)))
        });
        Self {
            stock,
            stubs,
            own_slots: own_slots.collect(),
            known: HashMap::new(),
            unpooled: Vec::new(),
        }
    }

    /// The end of the instruction at `start`, if it is the stock one by another route.
    fn retargeted(&mut self, file: &Loaded, start: u64) -> Option<u64> {
        let before = self.stock.instruction(start)?;
        let mut after = file.instruction(start)?;
        if after.bytes() == [0x90] {
            after = file.instruction(after.end())?;
        }
        if (before.mnemonic(), before.end()) != (after.mnemonic(), after.end()) {
            return None;
        }
        let is_same = if before.mnemonic() == "LEA" {
            let form = before.displacement_field().start;
            before.bytes().get(..form) == after.bytes().get(..form)
                && *self.stubs.get(&after.rip_target()?)? == Lead::Function(before.rip_target()?)
        } else {
            let target = after.branch_target()?;
            let original = self.of_branch(&before)?;
            match self
                .stubs
                .get(&target)
                .copied()
                .unwrap_or(Lead::Function(target))
            {
                Lead::Function(function) => {
                    let is_recorded = |&(from, to): &(u64, u64)| {
                        (Destination::Code(from), to) == (original, function)
                    };
                    original == self.of_code(function)
                        || (before.mnemonic().starts_with("CALL")
                            && self.unpooled.iter().any(is_recorded))
                }
                Lead::Import(slot) => original == self.of_slot(slot),
                Lead::Elsewhere => matches!(original, Destination::Slot(_)),
            }
        };
        is_same.then(|| before.end())
    }

    fn of_branch(&mut self, branch: &Instruction) -> Option<Destination> {
        if let Some(target) = branch.branch_target() {
            return Some(self.of_code(target));
        }
        Some(self.of_slot(branch.rip_target()?))
    }

    fn of_slot(&mut self, slot: u64) -> Destination {
        let own = self.own_slots.get(&slot).copied();
        own.map_or(Destination::Slot(slot), |function| self.of_code(function))
    }

    fn of_code(&mut self, start: u64) -> Destination {
        *self.known.entry(start).or_insert_with(|| {
            let mut at = start;
            for _ in 0..MOST_HOPS {
                let Some(slot) = slot_behind(self.stock, at) else {
                    break;
                };
                let Some(&function) = self.own_slots.get(&slot) else {
                    return Destination::Slot(slot);
                };
                at = function;
            }
            Destination::Code(at)
        })
    }
}
