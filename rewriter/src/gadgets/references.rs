//! Everything that points into an executable segment, other than branches.

use std::cell::OnceCell;
use std::ops::Range;

use harden_cfg::{Cfg, Exit};
use harden_elf::{Image, Relocation, Vaddr, abi};
use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::owner::segment_of;

/// Code may address a table from outside it, to shorten displacements or absorb an index's bias.
const LARGEST_BIAS: u64 = 256;

#[derive(Debug, Clone, Copy)]
pub(super) struct Reference {
    pub target: Vaddr,
    pub source: Source,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Source {
    /// The displacement of a memory operand.
    Operand(Instruction),
    Relocation(Relocation),
    /// A dynamic symbol, by index.
    Export(usize),
    /// An immediate or a word of data in a fixed-address program, which may be a mere number.
    Number(Vaddr),
}

impl Source {
    pub fn address(&self) -> Option<Vaddr> {
        match *self {
            Source::Operand(instruction) => Some(Vaddr(instruction.ip())),
            Source::Relocation(Relocation { at, .. }) | Source::Number(at) => Some(at),
            Source::Export(_) => None,
        }
    }
}

/// Collected on first use, since that decodes the whole program again.
pub(super) struct References<'a> {
    pub image: &'a Image,
    pub cfg: &'a Cfg,
    sorted: OnceCell<Vec<Reference>>,
}

impl<'a> References<'a> {
    pub fn new(image: &'a Image, cfg: &'a Cfg) -> Self {
        References {
            image,
            cfg,
            sorted: OnceCell::new(),
        }
    }

    pub fn within(&self, range: Range<Vaddr>) -> &[Reference] {
        let all = self.sorted.get_or_init(|| self.collect());
        let from = &all[all.partition_point(|reference| reference.target < range.start)..];
        &from[..from.partition_point(|reference| reference.target < range.end)]
    }

    pub fn any_within(&self, range: Range<Vaddr>) -> bool {
        !self.within(range).is_empty()
    }

    /// An address close to `region` that makes no sense as a pointer to the code that is there.
    pub fn stray_near(&self, region: &Range<Vaddr>) -> Option<&Reference> {
        let near = Vaddr(region.start.0.saturating_sub(LARGEST_BIAS))..region.end + LARGEST_BIAS;
        self.within(near)
            .iter()
            .find(|Reference { target, source }| {
                let Some(function) = self.cfg.function_containing(*target) else {
                    return false;
                };
                let dispatches = || {
                    function
                        .blocks
                        .iter()
                        .any(|block| matches!(block.exit, Exit::Indirect | Exit::Table))
                };
                let is_label =
                    *target == function.entry || (self.cfg.is_instruction(*target) && dispatches());
                !is_label
                    && !region.contains(target)
                    && matches!(source, Source::Operand(_) | Source::Relocation(_))
            })
    }

    fn collect(&self) -> Vec<Reference> {
        let image = self.image;
        let fixed = !image.is_position_independent();
        let mut all = Vec::new();
        let mut add = |target: u64, source| {
            // The address just past a segment can be the end of its last table.
            if [target, target.wrapping_sub(1)]
                .iter()
                .any(|&at| segment_of(image, Vaddr(at)).is_some())
            {
                all.push(Reference {
                    target: Vaddr(target),
                    source,
                });
            }
        };
        let blocks = self
            .cfg
            .functions()
            .iter()
            .flat_map(|function| &function.blocks);
        for instruction in blocks.flat_map(|block| block.instructions(image)) {
            for (operand, kind) in instruction.op_kinds().enumerate() {
                let at = Vaddr(instruction.ip());
                match kind {
                    OpKind::Memory if instruction.mnemonic() == Mnemonic::Nop => {}
                    OpKind::Memory if instruction.memory_base() == Register::RIP => {
                        add(
                            instruction.memory_displacement64(),
                            Source::Operand(instruction),
                        );
                    }
                    // `lea` also adds plain numbers.
                    OpKind::Memory if fixed && instruction.mnemonic() == Mnemonic::Lea => {
                        add(instruction.memory_displacement64(), Source::Number(at));
                    }
                    OpKind::Memory if fixed => add(
                        instruction.memory_displacement64(),
                        Source::Operand(instruction),
                    ),
                    OpKind::Immediate32 | OpKind::Immediate32to64 | OpKind::Immediate64
                        if fixed =>
                    {
                        add(instruction.immediate(operand as u32), Source::Number(at));
                    }
                    _ => {}
                }
            }
        }
        for relocation in image
            .relocations()
            .iter()
            .filter(|r| r.kind == abi::R_X86_64_RELATIVE)
        {
            add(relocation.addend as u64, Source::Relocation(*relocation));
        }
        for symbol in image
            .dynamic_symbols()
            .iter()
            .filter(|s| s.defined && s.kind != abi::STT_TLS)
        {
            add(symbol.value.0, Source::Export(symbol.index));
        }
        if fixed {
            data_words(image).for_each(|(at, word)| add(word, Source::Number(at)));
        }
        all.sort_by_key(|reference| reference.target);
        all
    }
}

/// The aligned words that the program may use, which leaves out the loader's own tables.
fn data_words(image: &Image) -> impl Iterator<Item = (Vaddr, u64)> {
    let is_data = |kind| {
        !matches!(
            kind,
            abi::SHT_DYNAMIC | abi::SHT_DYNSYM | abi::SHT_RELA | abi::SHT_NOBITS
        )
    };
    let sections = image
        .sections()
        .iter()
        .filter(|s| s.is_allocated() && is_data(s.kind));
    let mut parts: Vec<_> = sections
        .map(|section| (section.vaddr, section.size))
        .collect();
    if parts.is_empty() {
        parts.extend(
            image
                .segments()
                .iter()
                .filter(|s| s.is_load())
                .map(|s| (s.vaddr, s.file_size)),
        );
    }
    parts.into_iter().flat_map(move |(start, size)| {
        let skip = start.0.wrapping_neg() % 8;
        let bytes = image
            .read(start + skip, size.saturating_sub(skip) as usize)
            .unwrap_or(&[]);
        let words = bytes.as_chunks().0.iter().zip(0..);
        words.map(move |(word, index)| (start + skip + 8 * index, u64::from_le_bytes(*word)))
    })
}
