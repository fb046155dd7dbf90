//! A function's exception table (LSDA), which says where an exception from each call lands.

use std::ops::Range;

use gimli::{DwEhPe, LittleEndian, Reader as _, constants};

use super::PC_RELATIVE;
use crate::frames::Reader;
use crate::{Image, Vaddr};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallSite {
    pub code: Range<Vaddr>,
    pub pad: Option<Vaddr>,
    /// The first record of what is caught there.
    pub action: Option<Vaddr>,
}

pub struct Handlers {
    /// Rising. An exception from any other place ends a C++ program.
    pub sites: Vec<CallSite>,
    /// The encoding and the base of the table of types.
    pub types: Option<(DwEhPe, Vaddr)>,
}

/// The size of a LEB128 number that has all 64 bits.
const WIDE: u64 = 10;

impl Handlers {
    /// `None` when the table is not in the form that GCC and LLVM emit.
    pub fn read(image: &Image, table: Vaddr, function: Vaddr) -> Option<Self> {
        let all = image.read_to_end(table)?;
        let here = |rest: &Reader| table + (all.len() - rest.len()) as u64;
        let mut bytes = Reader::new(all, LittleEndian);
        let base = match DwEhPe(bytes.read_u8().ok()?) {
            constants::DW_EH_PE_omit => function,
            encoding if encoding.application() == constants::DW_EH_PE_pcrel => {
                here(&bytes) + number(&mut bytes, encoding)?
            }
            encoding => Vaddr(number(&mut bytes, encoding)?),
        };
        let types = match DwEhPe(bytes.read_u8().ok()?) {
            constants::DW_EH_PE_omit => None,
            encoding => {
                let distance = bytes.read_uleb128().ok()?;
                Some((encoding, here(&bytes) + distance))
            }
        };
        let encoding = DwEhPe(bytes.read_u8().ok()?);
        let len = bytes.read_uleb128().ok()?;
        let mut records = bytes.split(len as usize).ok()?;
        let mut sites = Vec::new();
        while !records.is_empty() {
            let start = function + number(&mut records, encoding)?;
            let end = start + number(&mut records, encoding)?;
            let pad = number(&mut records, encoding)?;
            let action = records.read_uleb128().ok()?;
            sites.push(CallSite {
                code: start..end,
                pad: (pad != 0).then_some(base + pad),
                action: action.checked_sub(1).map(|offset| here(&bytes) + offset),
            });
        }
        Some(Self { sites, types })
    }

    pub fn pads(&self) -> impl Iterator<Item = Vaddr> {
        self.sites.iter().filter_map(|site| site.pad)
    }

    /// The bytes of a table at `at`, whose size does not depend on that.
    ///
    /// Actions and types stay where they are, since only a language's personality routine knows
    /// their extent. Distances to them are unsigned, so they are written to wrap round.
    pub fn encode(&self, at: Vaddr, function: Vaddr) -> Vec<u8> {
        // A pad may lie before the function, and one at distance 0 would mean none.
        let base = self.pads().min().map_or(function, |pad| pad + u64::MAX);
        let records = |actions: Vaddr| {
            let mut bytes = Vec::new();
            for site in &self.sites {
                push(&mut bytes, site.code.start - function, 1);
                push(&mut bytes, site.code.end - site.code.start, 1);
                push(&mut bytes, site.pad.map_or(0, |pad| pad - base), 1);
                match site.action {
                    Some(action) => push(&mut bytes, action + 1 - actions, WIDE),
                    None => bytes.push(0),
                }
            }
            bytes
        };
        let mut bytes = vec![PC_RELATIVE.0];
        bytes.extend(((base - (at + 1)) as u32).to_le_bytes());
        match self.types {
            Some((encoding, types)) => {
                bytes.push(encoding.0);
                let from = at + bytes.len() as u64 + WIDE;
                push(&mut bytes, types - from, WIDE);
            }
            None => bytes.push(constants::DW_EH_PE_omit.0),
        }
        bytes.push(constants::DW_EH_PE_uleb128.0);
        let size = records(at).len() as u64;
        push(&mut bytes, size, 1);
        bytes.extend(records(at + bytes.len() as u64 + size));
        bytes
    }
}

/// Appends an unsigned LEB128 number of at least `size` bytes.
fn push(bytes: &mut Vec<u8>, mut number: u64, size: u64) {
    let mut written = 1;
    while number >= 0x80 || written < size {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
        written += 1;
    }
    bytes.push(number as u8);
}

fn number(bytes: &mut Reader, encoding: DwEhPe) -> Option<u64> {
    match encoding.format() {
        constants::DW_EH_PE_uleb128 => bytes.read_uleb128().ok(),
        constants::DW_EH_PE_udata4 => bytes.read_u32().ok().map(u64::from),
        constants::DW_EH_PE_sdata4 => bytes.read_i32().ok().map(|n| n as u64),
        constants::DW_EH_PE_absptr | constants::DW_EH_PE_udata8 | constants::DW_EH_PE_sdata8 => {
            bytes.read_u64().ok()
        }
        _ => None,
    }
}
