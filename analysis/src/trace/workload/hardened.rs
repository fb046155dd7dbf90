//! The files of an output, which run in place of a target's while leaks are checked.

use std::ops::Range;

use anyhow::{Context, Result};
use harden_elf::{Image, Vaddr, abi};
use harden_runtime::mask::{NOTE_PREFIX, note};

use crate::shown;

const VARIABLES_NOTE: &str = "harden-variables ";

pub struct Hardened {
    pub program: Image,
    /// Each with the SHA-256 of its stock file.
    pub libraries: Vec<(String, Image)>,
    /// A static program has it inside.
    pub runtime: Option<Image>,
}

/// What a masked file says of its copies of functions, as in `runtime/mask/layout.h`.
#[derive(Default)]
pub struct Copies {
    pub code: Range<u64>,
    /// The address and the length of `origins`.
    pub origin_table: [u64; 2],
    entries: Vec<[u32; 3]>,
    origins: Vec<[u32; 2]>,
    /// The start and size of masked variables, and the word that gets their alias.
    pub variables: Vec<[u32; 3]>,
}

fn rows<const N: usize>(image: &Image, at: u64, count: u32) -> Option<Vec<[u32; N]>> {
    if count == 0 {
        return Some(Vec::new());
    }
    let (words, _) = image.read(Vaddr(at), count as usize * N * 4)?.as_chunks();
    let (rows, _) = words.as_chunks::<N>();
    Some(rows.iter().map(|row| row.map(u32::from_le_bytes)).collect())
}

/// How far below the thread pointer a program's thread-local variables start.
fn thread_block_size(image: &Image) -> u64 {
    let block = image.segment(abi::PT_TLS);
    let size = block.and_then(|block| block.mem_size.checked_next_multiple_of(block.align));
    size.unwrap_or(0)
}

/// Where `output` has the variable at `offset` of `stock`, by its record of those that moved.
pub fn moved_offset(stock: &Image, output: &Image, is_local: bool, offset: u64) -> u64 {
    let base = |image| {
        if is_local {
            thread_block_size(image)
        } else {
            0
        }
    };
    let old = offset.wrapping_sub(base(stock));
    let mut entries = output
        .version_note(VARIABLES_NOTE)
        .unwrap_or("")
        .split("; ");
    let moved = entries.find_map(|entry| {
        let numbers = entry.strip_prefix(if is_local { "thread " } else { "global " })?;
        let mut numbers = numbers.split(' ').map(|n| u64::from_str_radix(n, 16).ok());
        let (start, end, to) = (numbers.next()??, numbers.next()??, numbers.next()??);
        let within = old.wrapping_sub(start);
        (within < end.wrapping_sub(start)).then(|| to.wrapping_add(within))
    });
    moved.unwrap_or(old).wrapping_add(base(output))
}

impl Copies {
    /// None, unless the file is masked.
    pub fn of(image: &Image) -> Result<Self> {
        let Some(text) = image.version_note(NOTE_PREFIX) else {
            return Ok(Self::default());
        };
        let read = || {
            let at = u64::from_str_radix(text.rsplit(' ').next()?, 16).ok();
            let at = at.filter(|&at| note(at).ends_with(text))?;
            let [_, _, code, size, tables @ ..] = rows::<10>(image, at, 1)?[0];
            Some(Self {
                code: code.into()..u64::from(code) + u64::from(size),
                origin_table: [tables[2].into(), tables[3].into()],
                entries: rows(image, tables[0].into(), tables[1])?,
                origins: rows(image, tables[2].into(), tables[3])?,
                variables: rows(image, tables[4].into(), tables[5])?,
            })
        };
        read().with_context(|| {
            let path = shown(image.path());
            format!("{path}: its masked code is damaged or of a newer format; harden it again")
        })
    }

    pub fn copy_of(&self, function: Vaddr) -> Option<Vaddr> {
        let index = (self.entries).binary_search_by_key(&function.0, |entry| entry[0].into());
        Some(Vaddr(self.entries[index.ok()?][1].into()))
    }

    /// The stock instruction that an address in a copy stands for.
    pub fn original_of(&self, at: Vaddr) -> Option<Vaddr> {
        let before = (self.origins).partition_point(|origin| u64::from(origin[0]) <= at.0);
        let [_, original] = self.origins[..before].last()?;
        (self.code.contains(&at.0)).then_some(Vaddr(u64::from(*original)))
    }
}
