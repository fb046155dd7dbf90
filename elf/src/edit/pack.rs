//! Gives each table an address, at the least cost in file size.
//!
//! ```text
//! before  | ehdr | phdrs | notes | hash | dynsym | dynstr | versym | rela |   padding  | code
//! after   | ehdr | phdrs+++ | notes | hash | dynsym | dynstr++ | rela |       padding  | code
//! ```
//!
//! A run of tables and the padding after it form an arena. When an arena overflows, its cheapest
//! tables leave for another arena, or else for a new segment at the end.

use std::ops::Range;

use super::tables::{Role, Table, is_padding};
use super::{Editor, Outcome, holds_gadget, refuse};
use crate::records::{HEADER_SIZE, SEGMENT_SIZE};
use crate::{FileOffset, PAGE_SIZE, Vaddr, abi};

#[derive(Clone)]
struct Arena {
    load: usize,
    start: Vaddr,
    end: Vaddr,
    /// Whether the segment ends where the last table does.
    is_tail: bool,
    /// Indices of tables, in address order.
    members: Vec<usize>,
}

impl Arena {
    fn end_of(&self, members: &[usize], tables: &[Table]) -> Vaddr {
        members.iter().fold(self.start, |at, &i| {
            at.align_up(tables[i].align) + tables[i].size()
        })
    }

    fn fits_without(&self, leaving: &[usize], tables: &[Table]) -> bool {
        let staying: Vec<_> = self
            .members
            .iter()
            .copied()
            .filter(|i| !leaving.contains(i))
            .collect();
        self.end_of(&staying, tables) <= self.end
    }

    /// Removes and returns the cheaper of: one table that makes enough room, or several small ones.
    fn evict(&mut self, tables: &[Table]) -> Vec<usize> {
        // A core dump keeps only the first page, which is where debuggers look for the build ID.
        let cost = |&i: &usize| {
            tables[i].size()
                + if tables[i].role == Role::Notes {
                    PAGE_SIZE
                } else {
                    0
                }
        };
        let mut order: Vec<_> = self
            .members
            .iter()
            .copied()
            .filter(|&i| tables[i].role != Role::Headers)
            .collect();
        order.sort_by_key(cost);
        let choices = (0..=order.len())
            .map(|count| &order[..count])
            .chain(order.chunks(1));
        let leaving = choices
            .filter(|choice| self.fits_without(choice, tables))
            .min_by_key(|choice| choice.iter().map(cost).sum::<u64>())
            .unwrap_or(&order);
        self.members.retain(|i| !leaving.contains(i));
        leaving.to_vec()
    }
}

impl Editor<'_> {
    pub(super) fn place_tables(&mut self) -> Outcome {
        let Some(headers) = self
            .tables
            .iter()
            .position(|table| table.role == Role::Headers)
        else {
            return refuse("it has no program header table");
        };
        let count = self.memory.loads.len() + self.segments.len();
        let reserve = |tables: &mut [Table], extra: usize| {
            tables[headers].bytes = vec![0; (count + extra) * SEGMENT_SIZE]
        };

        // The size of the header table depends on whether the packing needs another segment.
        let mut arenas = self.arenas();
        reserve(&mut self.tables, 1);
        if !self.headers_stay_in_front(&arenas, headers) && self.add_front_page(headers) {
            arenas = self.arenas();
        }
        for extra in 0..=1 {
            reserve(&mut self.tables, extra);
            if !self.headers_stay_in_front(&arenas, headers) {
                break;
            }
            let (packed, overflow) = self.pack(arenas.clone());
            if overflow.is_empty() || extra == 1 || self.memory.last().is_plain() {
                return self.commit(&packed, &overflow);
            }
        }
        reserve(&mut self.tables, 2);
        arenas
            .iter_mut()
            .for_each(|arena| arena.members.retain(|&i| i != headers));
        let (packed, mut overflow) = self.pack(arenas);
        overflow.retain(|&i| i != headers);
        self.commit(&packed, &overflow)?;
        self.add_header_segment(headers);
        Ok(())
    }

    fn headers_stay_in_front(&self, arenas: &[Arena], headers: usize) -> bool {
        let first = &self.memory.loads[0];
        let front = first.vaddr + HEADER_SIZE as u64;
        let holds = |arena: &Arena| {
            arena.start == front
                && arena.members.first() == Some(&headers)
                && arena.end_of(&[headers], &self.tables) <= arena.end
        };
        first.offset == Some(FileOffset(0)) && arenas.iter().any(holds)
    }

    fn arenas(&self) -> Vec<Arena> {
        let mut arenas: Vec<Arena> = Vec::new();
        for (index, table) in self.tables.iter().enumerate() {
            let Some(load) = table.at.and(self.memory.storing(&table.old)) else {
                continue;
            };
            match arenas.last_mut() {
                Some(arena) if arena.load == load && self.is_unused(arena.end..table.old.start) => {
                    arena.end = table.old.end;
                    arena.members.push(index);
                }
                _ => arenas.push(Arena {
                    load,
                    start: table.old.start,
                    end: table.old.end,
                    is_tail: false,
                    members: vec![index],
                }),
            }
        }
        for arena in &mut arenas {
            let rest = arena.end..self.memory.loads[arena.load].stored_end();
            let starts = self
                .sections
                .overlapping(&rest)
                .into_iter()
                .map(|i| self.sections.entries[i].header.vaddr);
            let next = starts.min().filter(|&next| self.is_unused(arena.end..next));
            arena.end = next.unwrap_or(arena.end);
        }
        for (index, load) in self
            .memory
            .loads
            .iter()
            .enumerate()
            .filter(|(_, load)| load.zeros == 0)
        {
            let end = load.end() + self.memory.free_room_after(index);
            match arenas
                .iter_mut()
                .find(|arena| arena.load == index && arena.end == load.end())
            {
                Some(arena) => (arena.end, arena.is_tail) = (end, true),
                None => arenas.push(Arena {
                    load: index,
                    start: load.end(),
                    end,
                    is_tail: true,
                    members: Vec::new(),
                }),
            }
        }
        arenas
    }

    /// Whether a gap is padding, or zeros that no section claims, such as an earlier edit leaves.
    fn is_unused(&self, gap: Range<Vaddr>) -> bool {
        let bytes = self.image.read(gap.start, (gap.end - gap.start) as usize);
        let is_unclaimed = self.sections.present && self.sections.overlapping(&gap).is_empty();
        is_unclaimed && bytes.is_some_and(|bytes| bytes.iter().all(|&b| b == 0))
            || is_padding(self.image, gap)
    }

    /// Fills the arenas, and returns them with the tables that fit in none.
    fn pack(&self, mut arenas: Vec<Arena>) -> (Vec<Arena>, Vec<usize>) {
        let tables = &self.tables;
        let housed = |i: &usize| arenas.iter().any(|arena| arena.members.contains(i));
        let mut homeless: Vec<_> = (0..tables.len()).filter(|i| !housed(i)).collect();
        for arena in &mut arenas {
            if self.memory.loads[arena.load].is_executable() {
                let dangerous = |i: &mut usize| holds_gadget(&tables[*i].bytes);
                homeless.extend(arena.members.extract_if(.., dangerous));
            }
            homeless.extend(arena.evict(tables));
        }
        homeless.sort_by_key(|&i| (std::cmp::Reverse(tables[i].size()), i));
        homeless.retain(|&i| {
            let welcomes = |arena: &&mut Arena| {
                let end = arena
                    .end_of(&arena.members, tables)
                    .align_up(tables[i].align)
                    + tables[i].size();
                tables[i].role != Role::Headers
                    && self.memory.loads[arena.load].is_plain()
                    && end <= arena.end
            };
            arenas
                .iter_mut()
                .find(welcomes)
                .map(|arena| arena.members.push(i))
                .is_none()
        });
        (arenas, homeless)
    }

    fn commit(&mut self, arenas: &[Arena], overflow: &[usize]) -> Outcome {
        for arena in arenas {
            let mut next = arena.start;
            for &index in &arena.members {
                let at = next.align_up(self.tables[index].align);
                self.move_table(index, at);
                next = at + self.tables[index].size();
            }
            if arena.is_tail {
                self.memory.loads[arena.load].resize_to(next);
            }
        }
        for &index in overflow {
            let at = self.memory.allocate(
                abi::PF_R,
                self.tables[index].size(),
                self.tables[index].align,
            )?;
            self.move_table(index, at);
        }
        self.memory.loads.retain(|load| load.end() > load.vaddr);
        if self.memory.loads.is_empty() {
            return refuse("its segments hold no code or data");
        }
        Ok(())
    }

    /// Points everything that describes a table at its new address and size.
    pub(super) fn move_table(&mut self, index: usize, to: Vaddr) {
        let table = &mut self.tables[index];
        table.at = Some(to);
        let distance = to - table.old.start;
        let (old_size, size) = (table.old.end - table.old.start, table.size());
        for &section in &table.sections {
            self.sections.shift(section, distance);
            let header = &mut self.sections.entries[section].header;
            if header.size == old_size {
                header.size = size;
            }
        }
        for &segment in &table.segments {
            let segment = &mut self.segments[segment];
            segment.vaddr += distance;
            if segment.file_size == old_size || table.role == Role::Headers {
                (segment.vaddr, segment.file_size, segment.mem_size) = (to, size, size);
            }
        }
        if let Role::Tagged(tag) = table.role {
            self.update_dynamic(tag, to.0);
            if tag == abi::DT_STRTAB {
                self.update_dynamic(abi::DT_STRSZ, size);
            }
        }
    }
}
