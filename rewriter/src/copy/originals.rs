//! Which functions of a file get a copy, and what stands in the way of the others.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, ensure};
use harden_cfg::{Cfg, Function};
use harden_elf::{Editor, Image, Vaddr};
use iced_x86::{Instruction, Mnemonic};

use super::slots::Slots;
use super::tables::Tables;

/// Why a function, or a part of one, still runs where it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Go,
    Portable,
    Transaction,
    Undecodable,
    ReadsOwnAddress,
    MayBeData,
    ComputedJump,
    NoRoom,
}

impl Obstacle {
    /// A fixed name, and a sentence about the function.
    pub fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Go => ("go", "Go's runtime knows its code by address"),
            Self::Portable => ("portable", "it is generated code that the program may copy"),
            Self::Transaction => ("transaction", "it begins a hardware transaction"),
            Self::Undecodable => ("undecodable", "it holds bytes that are no instruction"),
            Self::ReadsOwnAddress => ("own-address", "it reads its own address"),
            Self::MayBeData => ("may-be-data", "only a pointer says that it is code"),
            Self::ComputedJump => ("computed-jump", "it jumps to an address that it computes"),
            Self::NoRoom => ("no-room", "a way into it has no room for a jump"),
        }
    }
}

pub struct Originals<'a> {
    pub image: &'a Image,
    pub cfg: &'a Cfg,
    /// Those that get a copy.
    pub functions: Vec<&'a Function>,
    /// The entries of those that get none.
    pub left: BTreeMap<Vaddr, Obstacle>,
    /// The starts of the blocks that get a copy.
    pub(super) copied: HashSet<Vaddr>,
    pub(super) tables: Tables,
    pub(super) slots: Slots,
}

fn obstacle_in(image: &Image, cfg: &Cfg, function: &Function) -> Option<Obstacle> {
    let of_instruction = |instruction: Instruction| {
        let next = instruction.next_ip();
        if instruction.is_invalid() {
            Some(Obstacle::Undecodable)
        } else if instruction.mnemonic() == Mnemonic::Xbegin {
            Some(Obstacle::Transaction)
        } else {
            let calls_next = instruction.is_call_near() && instruction.near_branch64() == next;
            (calls_next && function.contains(Vaddr(next))).then_some(Obstacle::ReadsOwnAddress)
        }
    };
    let mut instructions = (function.blocks.iter()).flat_map(|block| block.instructions(image));
    if cfg.is_go_code(function.entry) {
        Some(Obstacle::Go)
    } else if cfg.is_portable_code(function.entry) {
        Some(Obstacle::Portable)
    } else {
        instructions.find_map(of_instruction)
    }
}

impl<'a> Originals<'a> {
    /// Code from `end` on gets no copy. This also reserves room for the copies' jump tables.
    pub fn choose(editor: &mut Editor, image: &'a Image, cfg: &'a Cfg, end: Vaddr) -> Result<Self> {
        let mut relocations = image.relocations().iter();
        ensure!(
            relocations.all(|relocation| cfg.block_containing(relocation.at).is_none()),
            "the loader changes its code, so that cannot be copied"
        );
        let (mut functions, mut left) = (Vec::new(), BTreeMap::new());
        for function in cfg.functions().iter().take_while(|f| f.entry < end) {
            match obstacle_in(image, cfg, function) {
                Some(obstacle) => left.extend([(function.entry, obstacle)]),
                None => functions.push(function),
            }
        }
        let blocks = functions.iter().flat_map(|function| &function.blocks);
        Ok(Self {
            copied: blocks.map(|block| block.start).collect(),
            tables: Tables::reserve(editor, image, cfg)?,
            slots: Slots::find(image, cfg, &functions),
            image,
            cfg,
            functions,
            left,
        })
    }
}
