//! What a file's unwind entries (FDEs) say, in a form from which those of new code can be derived.

mod handlers;
mod row;

use std::ops::Range;

use gimli::write::{Address, CommonInformationEntry};
use gimli::{Pointer, UnwindContext};

pub use handlers::{CallSite, Handlers};
pub use row::{Cfa, Row, Rule};

use crate::edit::PC_RELATIVE;
use crate::frames::{Frame, FrameIndex};
use crate::{Image, Vaddr, function_entry_cie};

/// The entries that libgcc would find.
pub struct Entries<'a> {
    image: &'a Image,
    index: Option<FrameIndex>,
}

pub struct Entry<'a>(Frame<'a>);

impl<'a> Entries<'a> {
    pub fn of(image: &'a Image) -> Self {
        let index = FrameIndex::of(image);
        Self { image, index }
    }

    pub fn covering(&self, address: Vaddr) -> Option<Entry<'a>> {
        let frame = self.index.as_ref()?.frame_at(self.image, address);
        frame.map(Entry)
    }

    pub fn iter(&self) -> impl Iterator<Item = Entry<'a>> {
        let listed = self.index.iter().flat_map(|index| &index.entries);
        listed.filter_map(|entry| self.covering(entry.code))
    }
}

impl Entry<'_> {
    pub fn code(&self) -> Range<Vaddr> {
        Vaddr(self.0.entry.initial_address())..Vaddr(self.0.entry.end_address())
    }

    /// Where its exception table is.
    pub fn lsda(&self) -> Option<Vaddr> {
        match self.0.entry.lsda()? {
            Pointer::Direct(table) if table != 0 => Some(Vaddr(table)),
            _ => None,
        }
    }

    /// Each row with the address at which it starts, rising. `None` stands for rules that are
    /// damaged, or that hold only where the code is now.
    pub fn rows(&self) -> Vec<(Vaddr, Option<Row>)> {
        let (frame, mut context) = (&self.0, UnwindContext::new());
        let (mut rows, mut end) = (Vec::new(), self.code().start);
        if let Ok(mut table) = frame.entry.rows(&frame.section, &frame.bases, &mut context) {
            while let Ok(Some(row)) = table.next_row() {
                rows.push((Vaddr(row.start_address()), Row::of(frame, row)));
                end = Vaddr(row.end_address());
            }
        }
        rows.push((end, None));
        rows
    }

    /// A CIE for new code of the same kind. Its FDE must have an LSDA just if `has_lsda`.
    pub fn cie(&self, has_lsda: bool) -> CommonInformationEntry {
        let mut cie = function_entry_cie();
        cie.signal_trampoline = self.0.entry.is_signal_trampoline();
        if has_lsda {
            cie.lsda_encoding = Some(PC_RELATIVE);
            cie.personality = self.0.entry.personality().map(|routine| match routine {
                Pointer::Direct(routine) => (PC_RELATIVE, Address::Constant(routine)),
                Pointer::Indirect(slot) => (
                    PC_RELATIVE | gimli::DW_EH_PE_indirect,
                    Address::Constant(slot),
                ),
            });
        }
        cie
    }
}
