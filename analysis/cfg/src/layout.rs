//! What a file states about its code, before any of it is followed.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use harden_elf::{Image, Symbol, abi};
use harden_limits::{Exceeded, INITIALISERS};

use crate::code::{Text, read, read_u64};
use crate::{PltEntry, Target, Unwind, go, plt};

/// No code model reaches further, and the bitmaps are sized by the span.
const MAX_CODE_SPAN: u64 = 1 << 32;

/// A GOT slot that the loader fills with a symbol's address.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Slot {
    /// This image's own definition of the symbol.
    pub definition: Option<u64>,
    pub returns: bool,
    pub follows_abi: bool,
}

pub(crate) struct Layout<'a> {
    pub text: Text<'a>,
    pub plt: Vec<Range<u64>>,
    pub plt_entries: Vec<PltEntry>,
    /// Functions' extents according to the unwind tables; sorted and disjoint.
    pub described: Vec<Range<u64>>,
    pub go_code: Range<u64>,
    /// Function symbols, and what the loader runs.
    pub named: Vec<u64>,
    /// Symbols for parts that a compiler split off their function.
    pub cold: HashSet<u64>,
    /// Data symbols inside the text.
    pub objects: Vec<Range<u64>>,
    /// The value that each relative relocation stores, by its place.
    pub relative: HashMap<u64, u64>,
    /// Addresses inside the text that are stored in data.
    pub pointers: Vec<u64>,
    pub slots: HashMap<u64, Slot>,
    /// Entries and slots of functions that are known by name not to return.
    non_returning: HashSet<u64>,
}

impl<'a> Layout<'a> {
    pub fn read(image: &'a Image, unwind: &Unwind) -> Result<Layout<'a>, String> {
        let text = text_of(image);
        if text.span().end - text.span().start > MAX_CODE_SPAN || text.span().end > 1 << 56 {
            return Err("its executable parts lie too far apart".into());
        }
        let plt = plt::ranges(image, &text, unwind);
        let mut layout = Layout {
            plt_entries: plt::entries(&text, &plt),
            text,
            plt,
            described: Vec::new(),
            go_code: 0..0,
            named: Vec::new(),
            cold: HashSet::new(),
            objects: Vec::new(),
            relative: HashMap::new(),
            pointers: Vec::new(),
            slots: HashMap::new(),
            non_returning: HashSet::new(),
        };
        layout.read_extents(image, unwind);
        image
            .dynamic_symbols()
            .iter()
            .chain(image.static_symbols())
            .for_each(|s| layout.note(s));
        layout.read_relocations(image);
        layout
            .read_loader_entries(image)
            .map_err(|limit| limit.to_string())?;
        if !image.is_position_independent() {
            layout.read_absolute_pointers(image);
        }
        Ok(layout)
    }

    /// Whether a function's code could be at `address`.
    pub fn may_hold_code(&self, address: u64) -> bool {
        self.text.contains(address) && !self.plt.iter().any(|range| range.contains(&address))
    }

    pub fn described_range(&self, address: u64) -> Option<Range<u64>> {
        let index = self
            .described
            .partition_point(|range| range.start <= address)
            .checked_sub(1)?;
        Some(self.described[index].clone()).filter(|range| address < range.end)
    }

    pub fn is_named_non_returning(&self, target: Target) -> bool {
        match target {
            Target::Direct(address) | Target::Slot(address) => {
                self.non_returning.contains(&address.0)
            }
            Target::Unknown => false,
        }
    }

    fn read_extents(&mut self, image: &Image, unwind: &Unwind) {
        let mut ranges = go::functions(image);
        if let (Some(first), Some(last)) = (ranges.first(), ranges.last()) {
            self.go_code = first.start..last.end;
        }
        ranges.extend(unwind.entries.iter().map(|entry| entry.start..entry.end));
        ranges.retain(|range| !range.is_empty() && self.may_hold_code(range.start));
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by_key(|range| range.start);
        for index in 0..ranges.len() {
            let start = ranges[index].start;
            let limit = start + self.text.tail(start).len() as u64;
            let next = ranges.get(index + 1).map_or(limit, |next| next.start);
            ranges[index].end = ranges[index].end.min(limit).min(next);
        }
        self.described = ranges;
    }

    fn note(&mut self, symbol: &Symbol) {
        let address = symbol.value.0;
        if !symbol.defined || !self.text.contains(address) {
            return;
        }
        match symbol.kind {
            abi::STT_FUNC | abi::STT_GNU_IFUNC => {
                self.named.push(address);
                if symbol.name.contains(".cold") {
                    self.cold.insert(address);
                }
                if never_returns(&symbol.name) && symbol.binding != abi::STB_LOCAL {
                    self.non_returning.insert(address);
                }
            }
            abi::STT_OBJECT => self
                .objects
                .push(address..address.saturating_add(symbol.size)),
            abi::STT_NOTYPE if symbol.binding != abi::STB_LOCAL => self.pointers.push(address),
            _ => {}
        }
    }

    fn read_relocations(&mut self, image: &Image) {
        for relocation in image.relocations() {
            let (at, addend) = (relocation.at.0, relocation.addend as u64);
            let symbol = image.dynamic_symbols().get(relocation.symbol);
            match (relocation.kind, symbol) {
                (abi::R_X86_64_IRELATIVE, _) => self.named.push(addend),
                (abi::R_X86_64_RELATIVE, _) if self.text.contains(addend) => {
                    self.relative.insert(at, addend);
                    self.pointers.push(addend);
                }
                (abi::R_X86_64_64, Some(symbol)) if symbol.defined => {
                    self.pointers.push(symbol.value.0.wrapping_add(addend));
                }
                (abi::R_X86_64_JUMP_SLOT | abi::R_X86_64_GLOB_DAT, Some(symbol)) => {
                    let own = symbol.defined && symbol.kind == abi::STT_FUNC;
                    let slot = Slot {
                        definition: own.then_some(symbol.value.0),
                        returns: !never_returns(&symbol.name),
                        follows_abi: !matches!(&*symbol.name, "mcount" | "_mcount" | "__fentry__"),
                    };
                    self.slots.insert(at, slot);
                    self.non_returning.extend((!slot.returns).then_some(at));
                }
                _ => {}
            }
        }
        for entry in &self.plt_entries {
            if self.non_returning.contains(&entry.slot.0) {
                self.non_returning.insert(entry.entry.0);
            }
        }
    }

    fn read_loader_entries(&mut self, image: &Image) -> Result<(), Exceeded> {
        let run = [
            Some(image.entry().0),
            image.dynamic(abi::DT_INIT),
            image.dynamic(abi::DT_FINI),
        ];
        self.named
            .extend(run.into_iter().flatten().filter(|&address| address != 0));
        let tags = [
            (abi::DT_PREINIT_ARRAY, abi::DT_PREINIT_ARRAYSZ),
            (abi::DT_INIT_ARRAY, abi::DT_INIT_ARRAYSZ),
            (abi::DT_FINI_ARRAY, abi::DT_FINI_ARRAYSZ),
        ];
        let kinds = [
            abi::SHT_PREINIT_ARRAY,
            abi::SHT_INIT_ARRAY,
            abi::SHT_FINI_ARRAY,
        ];
        let by_tag = tags
            .iter()
            .filter_map(|&(at, size)| image.dynamic(at).zip(image.dynamic(size)));
        let by_section = image
            .sections()
            .iter()
            .filter(|section| kinds.contains(&section.kind));
        let mut count = 0u64;
        for (start, size) in by_tag.chain(by_section.map(|s| (s.vaddr.0, s.size))) {
            for at in (start..start.saturating_add(size)).step_by(8) {
                let Some(stored) = read_u64(image, at) else {
                    break;
                };
                count += 1;
                INITIALISERS.check(count)?;
                let entry = self.relative.get(&at).copied().unwrap_or(stored);
                self.named.extend(Some(entry).filter(|&entry| entry != 0));
            }
        }
        Ok(())
    }

    /// A fixed-address program has no relocations, so any aligned word may be a pointer.
    fn read_absolute_pointers(&mut self, image: &Image) {
        let span = self.text.span();
        for segment in image
            .segments()
            .iter()
            .filter(|segment| segment.kind == abi::PT_LOAD)
        {
            let bytes = read(image, segment.vaddr.0, segment.file_size).unwrap_or(&[]);
            let aligned = bytes
                .get((segment.vaddr.0.wrapping_neg() % 8) as usize..)
                .unwrap_or(&[]);
            let words = aligned
                .as_chunks()
                .0
                .iter()
                .map(|word| u64::from_le_bytes(*word));
            self.pointers
                .extend(words.filter(|word| span.contains(word)));
        }
    }
}

fn text_of(image: &Image) -> Text<'_> {
    let code = u64::from(abi::SHF_ALLOC | abi::SHF_EXECINSTR);
    let sections = image
        .sections()
        .iter()
        .filter(|section| section.flags & code == code);
    let mut ranges: Vec<_> = sections
        .map(|section| (section.vaddr.0, section.size))
        .collect();
    if ranges.is_empty() {
        let loads = image
            .segments()
            .iter()
            .filter(|segment| segment.kind == abi::PT_LOAD);
        let executable = loads.filter(|segment| segment.flags & abi::PF_X != 0);
        ranges = executable
            .map(|segment| (segment.vaddr.0, segment.file_size))
            .collect();
    }
    ranges.sort_unstable();
    let (mut parts, mut end) = (Vec::new(), 0);
    for (start, size) in ranges {
        let bytes = read(image, start, size).filter(|bytes| !bytes.is_empty() && start >= end);
        if let (Some(bytes), Some(part_end)) = (bytes, start.checked_add(size)) {
            parts.push((start, bytes));
            end = part_end;
        }
    }
    Text(parts)
}

/// Functions of the C and C++ run-time libraries that never come back.
fn never_returns(name: &str) -> bool {
    const NAMES: &[&str] = &[
        "abort",
        "exit",
        "_exit",
        "_Exit",
        "quick_exit",
        "pthread_exit",
        "thrd_exit",
        "err",
        "errx",
        "verr",
        "verrx",
        "longjmp",
        "_longjmp",
        "siglongjmp",
        "__longjmp_chk",
        "__assert_fail",
        "__assert_perror_fail",
        "__stack_chk_fail",
        "__chk_fail",
        "__fortify_fail",
        "__libc_start_main",
        "__cxa_throw",
        "__cxa_rethrow",
        "__cxa_bad_cast",
        "__cxa_bad_typeid",
        "__cxa_throw_bad_array_new_length",
        "_Unwind_Resume",
        "_ZSt9terminatev",
    ];
    NAMES.contains(&name) || (name.starts_with("_ZSt") && name.contains("__throw_"))
}
