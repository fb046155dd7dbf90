//! Takes execute permission away from whole pages, by cutting their segment into pieces.

use std::ops::Range;

use super::memory::Load;
use super::{Editor, Outcome, overlap, refuse};
use crate::{Error, PAGE_SIZE, Section, Vaddr, abi};

impl Editor<'_> {
    /// Makes whole pages of one executable segment non-executable.
    ///
    /// A piece of the segment that is left with no executable section loses the permission too.
    pub fn remove_execute(&mut self, pages: Range<Vaddr>) -> Result<(), Error> {
        self.attempt(|editor| {
            let Range { start, end } = pages;
            if start >= end || start != start.page_start() || end != end.page_start() {
                return refuse(format!("{start}..{end} is not a run of whole pages"));
            }
            let covers = |load: &Load| {
                load.is_executable()
                    && load.vaddr.page_start() <= start
                    && end <= load.end().align_up(PAGE_SIZE)
            };
            if !editor.memory.loads.iter().any(covers) {
                return refuse(format!(
                    "{start}..{end} is not within one executable segment"
                ));
            }
            editor.no_execute.push(pages);
            Ok(())
        })
    }

    pub(super) fn split_segments(&mut self) -> Outcome {
        for load in std::mem::take(&mut self.memory.loads) {
            let whole = load.vaddr..load.end();
            if !load.is_executable() || !self.no_execute.iter().any(|pages| overlap(pages, &whole))
            {
                self.memory.loads.push(load);
                continue;
            }
            if load.zeros > 0 {
                return refuse(format!(
                    "the executable segment at {} ends in .bss, so it cannot be split",
                    load.vaddr
                ));
            }
            for (piece, executable) in self.pieces(whole) {
                self.cut_section(&piece)?;
                let skipped = piece.start - load.vaddr;
                self.memory.loads.push(Load {
                    vaddr: piece.start,
                    flags: if executable {
                        load.flags
                    } else {
                        load.flags & !abi::PF_X
                    },
                    align: load.align,
                    bytes: load.bytes[skipped as usize..(piece.end - load.vaddr) as usize].to_vec(),
                    zeros: 0,
                    offset: load.offset.map(|offset| offset + skipped),
                });
                if !executable {
                    self.mark_as_data(&piece);
                }
            }
        }
        Ok(())
    }

    /// The parts of a segment, each with whether it stays executable.
    fn pieces(&self, whole: Range<Vaddr>) -> Vec<(Range<Vaddr>, bool)> {
        let edges = self
            .no_execute
            .iter()
            .flat_map(|pages| [pages.start, pages.end]);
        let mut cuts: Vec<_> = edges
            .filter(|edge| whole.contains(edge))
            .chain([whole.start, whole.end])
            .collect();
        cuts.sort();
        cuts.dedup();
        let mut pieces: Vec<(Range<Vaddr>, bool)> = Vec::new();
        for piece in cuts.windows(2).map(|pair| pair[0]..pair[1]) {
            let is_code = |index: usize| self.sections.entries[index].header.is_executable();
            let has_code = !self.sections.present
                || self.sections.overlapping(&piece).into_iter().any(is_code);
            let executable =
                has_code && !self.no_execute.iter().any(|pages| overlap(pages, &piece));
            match pieces.last_mut() {
                Some((last, same)) if *same == executable => last.end = piece.end,
                _ => pieces.push((piece, executable)),
            }
        }
        pieces
    }

    /// No section may lie in two segments. A table is not cut: it has to move, being in neither.
    fn cut_section(&mut self, piece: &Range<Vaddr>) -> Outcome {
        let cut = piece.end;
        for index in self.sections.overlapping(piece) {
            let header = &self.sections.entries[index].header;
            if header.end() <= cut
                || self
                    .tables
                    .iter()
                    .any(|table| table.sections.contains(&index))
            {
                continue;
            }
            if !matches!(header.kind, abi::SHT_PROGBITS | abi::SHT_X86_64_UNWIND) {
                return refuse(format!(
                    "the section {} cannot be cut at {cut}",
                    crate::printable(&header.name)
                ));
            }
            let name = if header.is_executable() {
                ".harden.text"
            } else {
                ".harden.rodata"
            };
            let rest = Section {
                name: name.to_owned(),
                vaddr: cut,
                size: header.end() - cut,
                align: header.align.min(PAGE_SIZE),
                ..header.clone()
            };
            let rest = self.sections.add(rest);
            let entry = &mut self.sections.entries[index];
            entry.header.size = cut - entry.header.vaddr;
            entry.rest = Some(rest);
        }
        Ok(())
    }

    fn mark_as_data(&mut self, piece: &Range<Vaddr>) {
        for index in self.sections.overlapping(piece) {
            let header = &mut self.sections.entries[index].header;
            if header.is_executable() {
                // Tools expect a section called `.text` to be executable.
                header.name = ".harden.rodata".to_owned();
                header.flags &= !u64::from(abi::SHF_EXECINSTR);
            }
        }
    }
}
