//! What a hardened file says about its part in a plan, and what the runtime's table says.
//!
//! `runtime/tables.h` defines both.

use super::Error;
use super::embedded::Embedded;
use super::loaded::Loaded;
use super::record::number;

const NOTE_PREFIX: &str = "harden ";

/// The words of `struct links`, by their names in `shapes.rs`.
pub const LINKS: [(&str, u64); 3] = [("level_offset", 0), ("gate", 8), ("own_gate", 40)];
pub const LINK_BRANCH: u64 = 72;
pub const VERDICTS: [u64; 3] = [1, 2, 3];

/// With the image that comes after those that are counted.
const TABLES_SIZE: u64 = 216 + IMAGE_SIZE;
const IMAGE_SIZE: u64 = 68;
/// The size of an image, and for each tree of an index entry and an edge. Their counts open
/// `struct tables`.
const BEFORE_GATES: [u64; 5] = [IMAGE_SIZE, 2, 12, 2, 12];
const GATE_SIZE: usize = 8;
const RAISES: u8 = 4;
const LOWERS: u8 = 8;
const OWN: u8 = 64;

pub struct Membership<'a> {
    pub plan: &'a str,
    /// The file's number, and the address of its links, or of the runtime's tables.
    pub image: Option<(u64, u64)>,
}

pub struct Gate {
    pub image: u64,
    pub function: u64,
    /// The level that its function runs at, or 0 if any inside the domains will do.
    pub level: u64,
    /// A stub names it in the word for `own_gate`.
    pub is_own: bool,
}

/// The gate's number in such a word, and the level that the word's stub must compare with.
pub fn own_word(word: u64) -> (usize, u64) {
    let (closes, is_pool) = (word >> 24 & 3 == 1, word >> 26 & 1 != 0);
    (
        word as usize & 0x3ffff,
        if is_pool { 2 } else { closes.into() },
    )
}

impl<'a> Membership<'a> {
    pub fn of(file: &Loaded<'a>) -> Result<Option<Self>, Error> {
        let Some(note) = file.notes.iter().find_map(|n| n.strip_prefix(NOTE_PREFIX)) else {
            return Ok(None);
        };
        let (plan, image) = match note.split(' ').collect::<Vec<_>>()[..] {
            ["1", "plan", plan, "image", image, "at", at] => {
                let image = image.parse().ok().zip(number(at));
                // A file without gates has no links.
                (
                    plan,
                    Some(image.ok_or(Error::Version)?).filter(|image| image.1 != 0),
                )
            }
            _ => return Err(Error::Version),
        };
        Ok(Some(Self { plan, image }))
    }

    pub fn is_runtime(&self) -> bool {
        matches!(self.image, Some((0, _)))
    }

    /// The gates by number, if `runtime` is this plan's.
    pub fn gates(&self, runtime: &[u8]) -> Option<Vec<Gate>> {
        let runtime = Loaded::parse(runtime).ok()?;
        let theirs = Membership::of(&runtime).ok()??;
        let embedded = Embedded::of(&runtime).ok()?.map(|own| (0, own.tables));
        let (0, tables) = (embedded.or(theirs.image)).filter(|_| theirs.plan == self.plan)? else {
            return None;
        };
        let count = |index: usize| {
            let word = runtime.array(tables.checked_add(4 * index as u64)?)?;
            Some(u64::from(u32::from_le_bytes(word)))
        };
        let mut offset = TABLES_SIZE;
        for (index, size) in BEFORE_GATES.into_iter().enumerate() {
            offset += size * count(index)?;
        }
        let bytes = runtime.rest(tables.checked_add(offset)?);
        let entries = bytes.as_chunks::<GATE_SIZE>().0;
        let entries = entries.get(..count(BEFORE_GATES.len())? as usize)?;
        let gates = entries.iter().map(|&[a, b, c, d, image, flags, ..]| Gate {
            level: if flags & RAISES != 0 {
                2
            } else {
                u64::from(flags & LOWERS != 0)
            },
            is_own: flags & OWN != 0,
            image: image.into(),
            function: u32::from_le_bytes([a, b, c, d]).into(),
        });
        Some(gates.collect())
    }
}
