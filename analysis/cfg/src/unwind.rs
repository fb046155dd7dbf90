//! The unwind tables (`.eh_frame`): function bounds, and frame rules on demand.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice,
    LittleEndian, Pointer, RegisterRule, UnwindContext, UnwindSection, UnwindTableRow, X86_64,
};
use harden_elf::{Image, Vaddr, abi};

use crate::code::read;
use crate::{FrameBase, FrameRule};

type Section<'a> = EhFrame<EndianSlice<'a, LittleEndian>>;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Entry {
    pub start: u64,
    pub end: u64,
    pub lsda: Option<u64>,
    offset: usize,
}

#[derive(Debug, Default)]
pub struct Unwind {
    address: u64,
    bytes: Vec<u8>,
    pub(crate) entries: Vec<Entry>,
}

impl Unwind {
    pub(crate) fn read(image: &Image) -> Result<Unwind, String> {
        let Some((address, bytes)) = locate(image) else {
            return Ok(Unwind::default());
        };
        let damaged = |error| format!("the unwind table at {address:#x} is damaged ({error})");
        let section = EhFrame::new(bytes, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(address);
        let mut records = section.entries(&bases);
        let (mut entries, mut used) = (Vec::new(), 0);
        while let Some(record) = records.next().map_err(damaged)? {
            let CieOrFde::Fde(partial) = record else {
                continue;
            };
            let fde = partial.parse(Section::cie_from_offset).map_err(damaged)?;
            used = fde.offset() + fde.entry_len() + 12;
            let lsda = match fde.lsda() {
                Some(Pointer::Direct(lsda)) if lsda != 0 => Some(lsda),
                _ => None,
            };
            // A signal trampoline's entry starts one byte early, inside the padding before it.
            let start = fde
                .initial_address()
                .saturating_add(fde.is_signal_trampoline().into());
            if start < fde.end_address() {
                entries.push(Entry {
                    start,
                    end: fde.end_address(),
                    lsda,
                    offset: fde.offset(),
                });
            }
        }
        entries.sort_by_key(|entry| entry.start);
        Ok(Unwind {
            address,
            bytes: bytes[..used.min(bytes.len())].to_vec(),
            entries,
        })
    }

    /// Where the table starts, if there is one.
    pub fn address(&self) -> Option<Vaddr> {
        (self.address != 0).then_some(Vaddr(self.address))
    }

    fn entry_covering(&self, address: u64) -> Option<&Entry> {
        let index = self
            .entries
            .partition_point(|entry| entry.start <= address)
            .checked_sub(1)?;
        Some(&self.entries[index]).filter(|entry| address < entry.end)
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
        let offset = EhFrameOffset(self.entry_covering(address.0)?.offset);
        let section = EhFrame::new(&self.bytes, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(self.address);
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

/// The table's address and bytes. The run-time unwinder follows the header, so that comes first.
fn locate(image: &Image) -> Option<(u64, &[u8])> {
    let named = image
        .sections()
        .iter()
        .find(|section| section.name == ".eh_frame");
    let header = image
        .segments()
        .iter()
        .find(|segment| segment.kind == abi::PT_GNU_EH_FRAME);
    let from_header = header.and_then(|header| {
        let bytes = read(image, header.vaddr.0, header.file_size)?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(header.vaddr.0);
        let parsed = EhFrameHdr::new(bytes, LittleEndian).parse(&bases, 8).ok()?;
        parsed.eh_frame_ptr().direct().ok()
    });
    let address = from_header.or(named.map(|section| section.vaddr.0))?;
    let len = match image
        .sections()
        .iter()
        .find(|s| s.vaddr.0 == address && s.size > 0)
    {
        Some(section) => section.size,
        None => image.read_to_end(Vaddr(address))?.len() as u64,
    };
    Some((address, read(image, address, len)?))
}
