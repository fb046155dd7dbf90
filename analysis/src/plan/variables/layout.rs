//! What a file states about its data: where variables may lie, their symbols, and stored pointers.
//!
//! Thread-local bytes are given addresses from [`THREAD`] up, so that one analysis serves both.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use harden_cfg::Cfg;
use harden_elf::{Image, Section, Symbol, Vaddr, abi};

pub const THREAD: i64 = 1 << 40;
/// How far before a variable a compiler's constant may point, as in `table[c - 'a']`.
pub const MOST_BIAS: i64 = 1024;
const HIGHEST: u64 = 1 << 32;
const SHF_X86_64_LARGE: u64 = 0x1000_0000;
/// Data that the loader or the unwinder reads.
const TABLES: [&str; 6] = [
    ".got",
    ".eh_frame",
    ".gcc_except",
    ".interp",
    ".tm_clone",
    ".sframe",
];

pub type Span = Range<i64>;

/// A word of data that holds an address.
pub struct Pointer {
    pub at: i64,
    pub target: i64,
    pub proof: Proof,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    /// A relocation names the variable's symbol.
    Symbol,
    /// A relocation, or an operand that can only be an address.
    Certain,
    /// A number in a file with fixed addresses.
    Likely,
}

pub struct Layout<'a> {
    pub image: &'a Image,
    /// The stretches that hold only variables, sorted. Nothing reaches from one into another.
    rooms: Vec<Span>,
    pub section_starts: BTreeSet<i64>,
    /// Where jump tables and `copies` start.
    pub pinned: BTreeSet<i64>,
    /// Sorted by start.
    pub symbols: Vec<(Span, &'a str)>,
    /// Other files' variables that the loader copies here.
    pub copies: Vec<(Span, &'a str)>,
    /// The symbol of each slot that the loader fills by name.
    pub imports: HashMap<Vaddr, &'a str>,
    got: Vec<Span>,
}

fn span(start: u64, size: u64) -> Span {
    start.min(HIGHEST) as i64..start.saturating_add(size).min(HIGHEST) as i64
}

fn shifted(span: Span) -> Span {
    THREAD + span.start..THREAD + span.end
}

fn is_data(section: &Section) -> bool {
    section.is_allocated()
        && !section.is_executable()
        && matches!(section.kind, abi::SHT_PROGBITS | abi::SHT_NOBITS)
}

fn is_table(section: &Section) -> bool {
    TABLES.iter().any(|name| section.name.starts_with(name))
}

fn extent(symbol: &Symbol) -> Option<(Span, &str)> {
    let bytes = span(symbol.value.0, symbol.size);
    match symbol.kind {
        _ if !symbol.defined || bytes.is_empty() => None,
        abi::STT_OBJECT => Some((bytes, &symbol.name)),
        abi::STT_TLS => Some((shifted(bytes), &symbol.name)),
        _ => None,
    }
}

impl<'a> Layout<'a> {
    pub fn read(image: &'a Image, cfg: &Cfg) -> Self {
        let all = image.static_symbols().iter().chain(image.dynamic_symbols());
        let mut symbols: Vec<_> = all.filter_map(extent).collect();
        symbols.sort_by_key(|(bytes, _)| (bytes.start, bytes.end));
        let copies = (image.relocations().iter()).filter(|r| r.kind == abi::R_X86_64_COPY);
        let copies = copies.filter_map(|r| extent(image.dynamic_symbols().get(r.symbol)?));
        let got = (image.sections().iter()).filter(|s| s.name.starts_with(".got"));
        let named = image.relocations().iter().filter(|r| r.symbol != 0);
        let imports =
            named.filter_map(|r| Some((r.at, &*image.dynamic_symbols().get(r.symbol)?.name)));
        let mut layout = Self {
            image,
            rooms: Vec::new(),
            section_starts: BTreeSet::new(),
            pinned: BTreeSet::new(),
            symbols,
            copies: copies.collect(),
            imports: imports.collect(),
            got: got.map(|s| span(s.vaddr.0, s.size)).collect(),
        };
        layout.find_rooms(cfg);
        layout
    }

    fn find_rooms(&mut self, cfg: &Cfg) {
        let is_shared = |s: &&Section| s.is_allocated() && s.flags & u64::from(abi::SHF_TLS) == 0;
        let mut sections: Vec<_> = self.image.sections().iter().filter(is_shared).collect();
        sections.sort_by_key(|section| section.vaddr);
        let mut last_flags = None;
        for section in sections.into_iter().filter(|section| section.size > 0) {
            let is_far = section.flags & SHF_X86_64_LARGE != 0;
            if !is_data(section) || is_table(section) || is_far {
                last_flags = None;
                continue;
            }
            let bytes = span(section.vaddr.0, section.size);
            self.section_starts.insert(bytes.start);
            let flags = Some(section.flags & u64::from(abi::SHF_WRITE));
            match self.rooms.last_mut().filter(|_| last_flags == flags) {
                Some(room) => room.end = room.end.max(bytes.end),
                None => self.rooms.push(bytes),
            }
            last_flags = flags;
        }
        let tls = self.image.segment(abi::PT_TLS);
        self.rooms
            .extend(tls.map(|tls| shifted(span(0, tls.mem_size))));

        let tables = cfg.jump_tables().iter();
        let tables =
            tables.map(|t| span(t.table.0, t.targets.len() as u64 * u64::from(t.entry_size)));
        for pinned in tables.chain(self.copies.iter().map(|copy| copy.0.clone())) {
            self.pinned.insert(pinned.start);
            if let Some(index) = self.room_index(pinned.start) {
                let Span { start, end } = self.rooms[index];
                let sides = [start..pinned.start, pinned.end..end];
                let sides = sides.into_iter().filter(|side| !side.is_empty());
                self.rooms.splice(index..=index, sides);
            }
        }
    }

    fn room_index(&self, at: i64) -> Option<usize> {
        let index = self.rooms.partition_point(|room| room.end <= at);
        (self.rooms.get(index)?.start <= at).then_some(index)
    }

    pub fn room(&self, at: i64) -> Option<&Span> {
        self.room_index(at).map(|index| &self.rooms[index])
    }

    pub fn rooms(&self) -> &[Span] {
        &self.rooms
    }

    /// Whether a constant with this value may stand for a variable.
    pub fn is_near(&self, at: i64) -> bool {
        let next = self
            .rooms
            .get(self.rooms.partition_point(|room| room.end < at));
        next.is_some_and(|room| room.start - MOST_BIAS <= at)
    }

    pub fn is_in_got(&self, at: i64) -> bool {
        self.got.iter().any(|got| got.contains(&at))
    }

    pub fn symbol_at(&self, at: i64) -> Option<&(Span, &'a str)> {
        let after = self.symbols.partition_point(|symbol| symbol.0.start <= at);
        self.symbols[..after].last().filter(|s| s.0.contains(&at))
    }

    /// Whether a string constant starts right after another.
    pub fn starts_text(&self, at: i64) -> bool {
        let mut loads = self.image.segments().iter().filter(|s| s.is_load());
        let before = Vaddr((at as u64).wrapping_sub(3));
        let is_text = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
        loads.any(|load| load.contains(before) && load.flags & abi::PF_W == 0)
            && self.image.read(before, 5).is_some_and(|bytes| {
                let padding = bytes[..3].iter().all(|byte| *byte == 0 || is_text(byte));
                padding && bytes[2] == 0 && bytes[3..].iter().all(is_text)
            })
    }

    pub fn pointers(&self) -> Vec<Pointer> {
        let image = self.image;
        let relocated = image.relocations().iter().filter_map(|relocation| {
            let symbol = image.dynamic_symbols().get(relocation.symbol);
            let (target, proof) = match relocation.kind {
                abi::R_X86_64_RELATIVE => (relocation.addend, Proof::Certain),
                abi::R_X86_64_64 | abi::R_X86_64_GLOB_DAT => {
                    (extent(symbol?)?.0.start, Proof::Symbol)
                }
                _ => return None,
            };
            let at = span(relocation.at.0, 0).start;
            Some(Pointer { at, target, proof })
        });
        let mut pointers: Vec<_> = relocated.collect();
        let may_point = |s: &&Section| is_data(s) && (!is_table(s) || s.name == ".got");
        let sections = image.sections().iter().filter(may_point);
        for section in
            sections.filter(|s| !image.is_position_independent() && s.kind != abi::SHT_NOBITS)
        {
            let bytes = image.read(section.vaddr, section.size as usize);
            let words = bytes.unwrap_or_default().windows(8);
            for (at, word) in span(section.vaddr.0, section.size).zip(words) {
                let target = word.try_into().map_or(0, i64::from_le_bytes);
                if target < HIGHEST as i64 && self.is_near(target) {
                    let proof = Proof::Likely;
                    pointers.push(Pointer { at, target, proof });
                }
            }
        }
        pointers.retain(|pointer| pointer.target < THREAD && self.is_near(pointer.target));
        pointers
    }
}
