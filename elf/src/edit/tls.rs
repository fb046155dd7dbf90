//! Adds thread-local memory to an executable.
//!
//! ```text
//! before                  | .tdata | .tbss |  | thread pointer
//! after   | added | added | .tdata | .tbss |  | thread pointer
//! ```
//!
//! An executable's block ends at the thread pointer, and its code counts back from there. So the
//! block grows at its front. Its initial image moves to where there is room for that, and the few
//! things that count from the block's start are corrected.

use super::sections::allocated;
use super::{Access, Editor, Outcome, refuse};
use crate::records::{RELA_SIZE, SYMBOL_SIZE, put, u16_at, u64_at};
use crate::{Error, FileOffset, Image, PAGE_SIZE, RelocationRecord, Section, Segment, Vaddr, abi};

/// Each thread pays for the block from its stack.
const LARGEST_BLOCK: u64 = 1 << 28;

/// What is added in front of the input's block.
#[derive(Default)]
pub(super) struct Front {
    bytes: Vec<u8>,
    align: u64,
}

impl Image {
    /// Whether its thread-local block ends at the thread pointer, as no library's does.
    pub fn owns_first_tls(&self) -> bool {
        let flags = self.dynamic(abi::DT_FLAGS_1).unwrap_or(0);
        self.is_program()
            || !self.is_position_independent()
            || flags & u64::from(abi::DF_1_PIE) != 0
    }

    /// How far below the thread pointer a program's `PT_TLS` starts.
    pub fn tls_depth(&self) -> u64 {
        self.segment(abi::PT_TLS).map_or(0, |tls| {
            let padding = tls.end().0.wrapping_neg() % tls.align.max(1);
            tls.mem_size.saturating_add(padding)
        })
    }
}

impl Editor<'_> {
    /// Adds zeroed thread-local bytes, and returns their offset from the thread pointer.
    ///
    /// Every earlier offset stays as it is, also those that this has returned.
    pub fn grow_tls(&mut self, size: u64, align: u64) -> Result<i64, Error> {
        self.attempt(|editor| {
            if !editor.image.owns_first_tls() {
                return refuse("only a program's thread-local data can grow, not a library's");
            }
            let own = editor.image.segment(abi::PT_TLS).map_or(1, |tls| tls.align);
            let front = &mut editor.tls_front;
            let align = align.max(own).max(front.align).max(1);
            let depth = (editor.image.tls_depth()).saturating_add(front.bytes.len() as u64);
            if !align.is_power_of_two()
                || align > PAGE_SIZE
                || depth.saturating_add(size) > LARGEST_BLOCK
            {
                return refuse("its thread-local data would be too large or too strictly aligned");
            }
            let deeper = (depth + size.max(1)).next_multiple_of(align);
            front.bytes.splice(..0, vec![0; (deeper - depth) as usize]);
            front.align = align;
            Ok(-(deeper as i64))
        })
    }

    /// Gives bytes from [`Editor::grow_tls`] the value that each thread starts with.
    pub fn patch_tls(&mut self, offset: i64, bytes: &[u8]) -> Result<(), Error> {
        self.attempt(|editor| {
            let front = &mut editor.tls_front.bytes;
            let depth = editor.image.tls_depth().saturating_add(front.len() as u64);
            let rest =
                (depth.checked_add_signed(offset)).and_then(|at| front.get_mut(at as usize..));
            match rest.and_then(|rest| rest.get_mut(..bytes.len())) {
                Some(target) => target.copy_from_slice(bytes),
                None => return refuse(format!("the thread-local offset {offset} was not added")),
            }
            Ok(())
        })
    }

    pub(super) fn place_tls(&mut self) -> Outcome {
        let Front { bytes, align } = std::mem::take(&mut self.tls_front);
        let growth = bytes.len() as u64;
        if growth == 0 {
            return Ok(());
        }
        let old = self.image.segment(abi::PT_TLS).copied();
        let (stored, size) = old.map_or((0, 0), |old| (old.file_size, old.mem_size));
        let at = (self.memory).allocate(abi::PF_R | abi::PF_W, growth + stored, align)?;
        self.memory
            .bytes_mut(at, bytes.len())?
            .copy_from_slice(&bytes);
        if let Some(old) = old {
            self.correct_offsets(growth)?;
            self.relocate(old.vaddr..old.vaddr + stored, at + growth)?;
            self.move_tls_sections(&old, at + growth, growth);
        }
        let flags = abi::SHF_WRITE | abi::SHF_TLS;
        self.sections.add(Section {
            vaddr: at,
            size: growth,
            ..allocated(".harden.tdata", abi::SHT_PROGBITS, flags, align)
        });
        // `eu-elflint` wants an ordinary section in each writable segment.
        self.allocate_section(".harden.tdata_end", Access::ReadWrite, 8, 8)?;
        let new = Segment {
            kind: abi::PT_TLS,
            flags: abi::PF_R,
            offset: FileOffset(0),
            vaddr: at,
            file_size: growth + stored,
            mem_size: growth + size,
            align,
        };
        match self.segments.iter_mut().find(|s| s.kind == abi::PT_TLS) {
            Some(segment) => *segment = new,
            None => self.segments.push(new),
        }
        Ok(())
    }

    fn move_tls_sections(&mut self, old: &Segment, to: Vaddr, growth: u64) {
        let thread_local = |header: &Section| header.flags & u64::from(abi::SHF_TLS) != 0;
        for entry in (self.sections.entries.iter_mut()).filter(|e| thread_local(&e.header)) {
            entry.header.vaddr += to - old.vaddr;
            // Their symbols count from the start of the block.
            entry.shift = growth;
        }
        if old.file_size > 0 {
            self.sections.add(Section {
                vaddr: old.vaddr,
                size: old.file_size,
                ..allocated(".harden.old_tdata", abi::SHT_PROGBITS, abi::SHF_WRITE, 1)
            });
        }
    }

    fn correct_offsets(&mut self, growth: u64) -> Outcome {
        let add = |bytes: &mut [u8], at| {
            put(
                bytes,
                at,
                u64_at(bytes, at).wrapping_add(growth).to_le_bytes(),
            );
        };
        let image = self.image;
        for relocation in image.relocations().iter().filter(|r| r.symbol == 0) {
            match (relocation.kind, relocation.record) {
                (
                    abi::R_X86_64_TPOFF64 | abi::R_X86_64_DTPOFF64 | abi::R_X86_64_TLSDESC,
                    RelocationRecord::Rela(record),
                ) => add(self.original_mut(record, RELA_SIZE)?, 16),
                // The linker itself filled in the offset that follows the module's number.
                (abi::R_X86_64_DTPMOD64, _) => add(self.original_mut(relocation.at + 8, 8)?, 0),
                _ => {}
            }
        }
        // With section headers, symbols follow their sections.
        let table = image.dynamic(abi::DT_SYMTAB).map(Vaddr);
        if let Some(table) = table.filter(|_| !self.sections.present) {
            let symbols = self.original_mut(table, image.dynamic_symbols().len() * SYMBOL_SIZE)?;
            for symbol in symbols.chunks_exact_mut(SYMBOL_SIZE) {
                if symbol[4] & 0xf == abi::STT_TLS && u16_at(symbol, 6) != abi::SHN_UNDEF {
                    add(symbol, 8);
                }
            }
        }
        Ok(())
    }
}
