//! Derives the unwind entry of moved code from that of the place it came from.

use std::ops::Range;

use gimli::write::Address;

use super::unwind::{empty_fde, function_entry_cie};
use super::{Editor, refuse};
use crate::unwinding::Entry;
use crate::{Error, Vaddr};

impl Editor<'_> {
    fn original_entry(&self, address: Vaddr) -> Option<Entry<'_>> {
        let frame = self.frame_index.as_ref()?.frame_at(self.image, address);
        frame.map(Entry)
    }

    /// Describes `code`, which holds instructions moved out of the input.
    ///
    /// `origins` pairs new addresses, rising from `code.start`, with old ones: from each new address
    /// on, the frame is as it was at the old. Exceptions pass through the code without running its
    /// handlers, unless `lsda` gives a handler table made for the new addresses.
    pub fn add_moved_unwind(
        &mut self,
        code: Range<Vaddr>,
        origins: &[(Vaddr, Vaddr)],
        lsda: Option<Vaddr>,
    ) -> Result<(), Error> {
        let (cie, fde) = self.attempt(|editor| {
            let (mut cie, mut fde) = (function_entry_cie(), empty_fde(&code)?);
            let in_order = origins.is_sorted_by_key(|origin| origin.0)
                && origins.iter().all(|origin| code.contains(&origin.0));
            if !in_order || origins.first().map(|origin| origin.0) != Some(code.start) {
                return refuse(format!(
                    "the origins of the code at {} do not rise from its start",
                    code.start
                ));
            }
            let mut previous = None;
            for &(new, old) in origins {
                let Some((entry, row)) = editor
                    .original_entry(old)
                    .and_then(|entry| entry.row_at(old).map(|row| (entry, row)))
                else {
                    return refuse(format!(
                        "the code at {old} has no unwind entry that can be moved"
                    ));
                };
                for instruction in row.changes_from(previous.as_ref()) {
                    fde.add_instruction((new - code.start) as u32, instruction);
                }
                if previous.replace(row).is_none() {
                    cie = entry.cie(lsda.is_some());
                    fde.lsda = lsda.map(|table| Address::Constant(table.0));
                    if lsda.is_some() && cie.personality.is_none() {
                        return refuse(format!(
                            "the code at {old} has no personality routine to read an LSDA"
                        ));
                    }
                }
            }
            Ok((cie, fde))
        })?;
        self.add_unwind(cie, fde)
    }
}
