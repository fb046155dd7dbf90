//! Makes room for the program headers when code or data stops them from growing where they are.

use super::memory::Load;
use super::tables::{ANCHOR_SECTION, Role};
use super::{Editor, Outcome, sections};
use crate::header::{E_PHNUM, E_PHOFF};
use crate::records::{HEADER_SIZE, SEGMENT_SIZE, put};
use crate::{FileOffset, PAGE_SIZE, Section, Vaddr, abi};

const OLD_HEADER_SECTION: &str = ".harden.old_header";

/// The usual `vm.mmap_min_addr`.
const LOWEST_ADDRESS: u64 = 0x10000;

const ANCHOR_SIZE: u64 = 8;

/// The most file padding that is spent on keeping a program loadable by Linux before 5.18.
const HEADER_PADDING_LIMIT: u64 = 1 << 20;

impl Editor<'_> {
    /// Moves the headers of a fixed-address program to a new page just below it.
    pub(super) fn add_front_page(&mut self, headers: usize) -> bool {
        let first = &self.memory.loads[0];
        let old = first.vaddr;
        let holds_header = first.offset == Some(FileOffset(0)) && first.bytes.len() >= HEADER_SIZE;
        if self.image.is_position_independent()
            || !holds_header
            || old.0 < LOWEST_ADDRESS + PAGE_SIZE
        {
            return false;
        }
        for load in &mut self.memory.loads[1..] {
            load.offset = load.offset.map(|offset| offset + PAGE_SIZE);
        }
        let first = &mut self.memory.loads[0];
        let mut page = first.bytes[..HEADER_SIZE].to_vec();
        page.resize(PAGE_SIZE as usize, 0);
        first.bytes.splice(..0, page);
        first.vaddr = Vaddr(old.0 - PAGE_SIZE);

        let table = &mut self.tables[headers];
        table.old = first.vaddr + HEADER_SIZE as u64..old;
        table.at = Some(table.old.start);
        let section = sections::allocated(OLD_HEADER_SECTION, abi::SHT_PROGBITS, 0, 8);
        self.sections.add(Section {
            vaddr: old,
            size: HEADER_SIZE as u64,
            ..section
        });
        true
    }

    /// Code knows the ELF header's first address as `__ehdr_start`, so a copy there stays usable.
    pub(super) fn update_old_header(&mut self) -> Outcome {
        let Some(section) = self.sections.named(OLD_HEADER_SECTION) else {
            return Ok(());
        };
        let old = self.sections.entries[section].header.vaddr;
        let place = self
            .table(Role::Headers)
            .and_then(|table| Some((table.at?, table.bytes.len())));
        if let Some((at, size)) = place {
            let header = self.memory.bytes_mut(old, HEADER_SIZE)?;
            put(header, E_PHOFF, (at - old).to_le_bytes());
            put(
                header,
                E_PHNUM,
                ((size / SEGMENT_SIZE) as u16).to_le_bytes(),
            );
        }
        Ok(())
    }

    /// Gives the program headers their own segment.
    ///
    /// Linux before 5.18 takes their address to be the first segment's plus their file offset, so
    /// the best place is the padding after a segment that is mapped by that same rule.
    pub(super) fn add_header_segment(&mut self, headers: usize) {
        let count = self.memory.loads.len() + self.segments.len() + 1;
        self.tables[headers].bytes = vec![0; count * SEGMENT_SIZE];
        let size = self.tables[headers].size() + ANCHOR_SIZE;
        let loads = &self.memory.loads;
        let base = |load: &Load| {
            load.offset
                .map(|offset| Vaddr(load.vaddr.0.wrapping_sub(offset.0)))
        };
        let has_room = |&i: &usize| {
            loads[i].is_plain()
                && base(&loads[i]) == base(&loads[0])
                && self.memory.free_room_after(i) >= size + 8
        };
        let (position, at) = match (0..loads.len()).find(has_room) {
            Some(before) => (before + 1, loads[before].end().align_up(8)),
            None => (loads.len(), self.memory.next_address().align_up(8)),
        };
        let is_program = self.image.entry() != Vaddr(0);
        let offset = base(&loads[0]).map(|base| FileOffset(at - base));
        let offset = offset.filter(|offset| {
            is_program && offset.0 <= self.image.bytes().len() as u64 + HEADER_PADDING_LIMIT
        });
        let load = Load {
            bytes: vec![0; size as usize],
            offset,
            ..Load::new(at, abi::PF_R)
        };
        self.memory.loads.insert(position, load);
        self.move_table(headers, at);

        let anchor = sections::allocated(ANCHOR_SECTION, abi::SHT_PROGBITS, 0, 8);
        let index = self
            .sections
            .named(ANCHOR_SECTION)
            .unwrap_or_else(|| self.sections.add(anchor));
        let anchor = &mut self.sections.entries[index].header;
        (anchor.vaddr, anchor.size) = (at + (size - ANCHOR_SIZE), ANCHOR_SIZE);
    }
}
