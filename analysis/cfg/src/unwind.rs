//! The unwind tables (`.eh_frame`): function bounds, and frame rules on demand.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice,
    LittleEndian, Pointer, RegisterRule, UnwindContext, UnwindSection, UnwindTableRow, X86_64,
};
use harden_elf::{Image, Vaddr, abi};

use crate::code::{read, read_i32};
use crate::{FrameBase, FrameRule};

type Section<'a> = EhFrame<EndianSlice<'a, LittleEndian>>;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Entry {
    pub start: u64,
    pub end: u64,
    pub lsda: Option<u64>,
    table: usize,
    offset: usize,
}

#[derive(Debug, Clone)]
struct Table {
    address: u64,
    bytes: Vec<u8>,
}

/// The linker's table, followed by any that a rewriter added and listed in the index.
#[derive(Debug, Default, Clone)]
pub struct Unwind {
    tables: Vec<Table>,
    pub(crate) entries: Vec<Entry>,
}

impl Unwind {
    pub(crate) fn read(image: &Image) -> Result<Unwind, String> {
        let mut unwind = Unwind::default();
        let (from_index, mut indexed) = read_index(image).unzip();
        let named = image.section(".eh_frame").map(|section| section.vaddr.0);
        if let Some(address) = from_index.or(named) {
            unwind.add_table(image, address)?;
        }
        indexed
            .iter_mut()
            .for_each(|records| records.sort_unstable());
        for record in indexed.into_iter().flatten() {
            let holds = |t: &Table| record.wrapping_sub(t.address) < t.bytes.len() as u64;
            if unwind.tables.iter().any(holds) {
                continue;
            }
            (harden_limits::UNWIND_TABLES.check(unwind.tables.len() + 1))
                .map_err(|e| e.to_string())?;
            // A table starts with the CIE that its first record points back to.
            let field = record.wrapping_add(4);
            let cie = read_i32(image, field).map(|back| field.wrapping_sub(back as u64));
            unwind.add_table(image, cie.unwrap_or(record))?;
            if !unwind.tables.last().is_some_and(holds) {
                return Err(format!(
                    "the unwind index lists {record:#x}, which is in no table"
                ));
            }
        }
        Ok(unwind)
    }

    fn add_table(&mut self, image: &Image, address: u64) -> Result<(), String> {
        let mut sections = image.sections().iter();
        let bytes = match sections.find(|s| s.vaddr.0 == address && s.size > 0) {
            Some(section) => read(image, address, section.size),
            None => image.read_to_end(Vaddr(address)),
        };
        let bytes = bytes.unwrap_or_default();
        let damaged = |error| format!("the unwind table at {address:#x} is damaged ({error})");
        let section = EhFrame::new(bytes, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(address);
        let mut records = section.entries(&bases);
        let (mut added, mut used) = (Vec::new(), 0);
        while let Some(record) = records.next().map_err(damaged)? {
            let CieOrFde::Fde(partial) = record else {
                continue;
            };
            let fde = partial.parse(Section::cie_from_offset).map_err(damaged)?;
            used = fde.offset() + fde.entry_len() + 4;
            let lsda = match fde.lsda() {
                Some(Pointer::Direct(lsda)) if lsda != 0 => Some(lsda),
                _ => None,
            };
            // A signal trampoline's entry starts one byte early, inside the padding before it.
            let start = fde
                .initial_address()
                .saturating_add(fde.is_signal_trampoline().into());
            if start < fde.end_address() {
                let (table, offset) = (self.tables.len(), fde.offset());
                added.push(Entry {
                    start,
                    end: fde.end_address(),
                    lsda,
                    table,
                    offset,
                });
            }
        }
        added.sort_by_key(|entry| entry.start);
        self.entries
            .retain(|old| covering(&added, old.start).is_none());
        self.entries.append(&mut added);
        self.entries.sort_by_key(|entry| entry.start);
        self.tables.push(Table {
            address,
            bytes: bytes[..used.min(bytes.len())].to_vec(),
        });
        Ok(())
    }

    /// Where the linker's table starts, if there is one.
    pub fn address(&self) -> Option<Vaddr> {
        self.tables.first().map(|table| Vaddr(table.address))
    }

    fn entry_covering(&self, address: u64) -> Option<&Entry> {
        covering(&self.entries, address)
    }

    /// The range of the unwind entry that covers `address`.
    pub fn range_covering(&self, address: Vaddr) -> Option<Range<Vaddr>> {
        self.entry_covering(address.0)
            .map(|entry| Vaddr(entry.start)..Vaddr(entry.end))
    }

    /// Whether the unwind entry that covers `address` has an exception table.
    pub fn has_exception_table(&self, address: Vaddr) -> bool {
        self.entry_covering(address.0)
            .is_some_and(|entry| entry.lsda.is_some())
    }

    /// The rules in force before the instruction at `address` runs.
    fn row_at(&self, address: Vaddr) -> Option<UnwindTableRow<usize>> {
        let entry = self.entry_covering(address.0)?;
        let (table, offset) = (&self.tables[entry.table], EhFrameOffset(entry.offset));
        let section = EhFrame::new(&table.bytes, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(table.address);
        let fde = section
            .fde_from_offset(&bases, offset, Section::cie_from_offset)
            .ok()?;
        let mut context = UnwindContext::new();
        fde.unwind_info_for_address(&section, &bases, &mut context, address.0)
            .ok()
            .cloned()
    }

    pub(crate) fn rule_at(&self, address: u64) -> Option<FrameRule> {
        let row = self.row_at(Vaddr(address))?;
        let (base, cfa_offset) = match *row.cfa() {
            CfaRule::RegisterAndOffset {
                register: X86_64::RSP,
                offset,
            } => (FrameBase::Rsp, offset),
            CfaRule::RegisterAndOffset {
                register: X86_64::RBP,
                offset,
            } => (FrameBase::Rbp, offset),
            _ => return None,
        };
        let saved_rbp = match row.register(X86_64::RBP) {
            RegisterRule::Undefined | RegisterRule::SameValue => None,
            RegisterRule::Offset(offset) => Some(offset),
            _ => return None,
        };
        let ordinary = row.register(X86_64::RA) == RegisterRule::Offset(-8);
        ordinary.then_some(FrameRule {
            base,
            cfa_offset,
            saved_rbp,
        })
    }

    /// Whether the tables allow that the return address is at `[rsp]` here.
    pub(crate) fn may_be_entry(&self, address: u64) -> bool {
        self.entry_covering(address).is_none()
            || self
                .rule_at(address)
                .is_some_and(|r| r.base == FrameBase::Rsp && r.cfa_offset == 8)
    }
}

fn covering(entries: &[Entry], address: u64) -> Option<&Entry> {
    let index = entries
        .partition_point(|entry| entry.start <= address)
        .checked_sub(1)?;
    Some(&entries[index]).filter(|entry| address < entry.end)
}

/// From `.eh_frame_hdr`: the address of the linker's table, and of every record that is in use.
fn read_index(image: &Image) -> Option<(u64, Vec<u64>)> {
    let header = image.segment(abi::PT_GNU_EH_FRAME)?;
    let bytes = read(image, header.vaddr.0, header.file_size)?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(header.vaddr.0);
    let parsed = EhFrameHdr::new(bytes, LittleEndian).parse(&bases, 8).ok()?;
    let mut records = Vec::new();
    if let Some(table) = parsed.table() {
        let mut rows = table.iter(&bases);
        while let Ok(Some((_, Pointer::Direct(record)))) = rows.next() {
            records.push(record);
        }
    }
    Some((parsed.eh_frame_ptr().direct().ok()?, records))
}
