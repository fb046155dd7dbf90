//! What one round does to a file, and the writing of it.

use std::collections::BTreeMap;
use std::ops::Range;

use gimli::write::{Address, FrameDescriptionEntry};
use harden_elf::{Access, Cause, Editor, Image, PAGE_SIZE, Vaddr, function_entry_cie};

use super::data::Move;
use super::sequence::Sequence;
use super::{Class, Error, Fix, Remedy, keys};
use crate::mover::{Mover, Stub};
use crate::record::Record;

const STUB_SECTION: &str = ".harden.stubs";
/// In a file page shared with other code, a guarded XRSTOR would be mapped at a second address.
const STUB_ALIGN: u64 = PAGE_SIZE;

#[derive(Default)]
pub(crate) struct Changes {
    pub fixes: Vec<Fix>,
    pub patches: BTreeMap<Vaddr, Vec<u8>>,
    pub stub_base: Vaddr,
    pub stubs: Vec<Stub>,
    pub no_execute: Vec<Range<Vaddr>>,
    pub(super) moves: Vec<Move>,
    pub refused_allocations: Vec<Vaddr>,
    /// What the patches replace.
    pub record: Record,
}

impl Changes {
    /// Changes that only move code.
    pub fn of_mover(mover: Mover, stub_base: Vaddr) -> Self {
        let record = mover.record();
        let (patches, stubs) = mover.finish();
        Self {
            patches,
            stub_base,
            stubs,
            record,
            ..Self::default()
        }
    }

    /// Stubs depend on their address, so it is needed before their size is known.
    pub fn next_stub_base(image: &Image) -> Result<Vaddr, Error> {
        Ok(Editor::new(image)?.add_section(STUB_SECTION, Access::Execute, 1, STUB_ALIGN)?)
    }

    pub(super) fn remove_execute(&mut self, sequence: &Sequence, pages: Range<Vaddr>) {
        self.fixes
            .push(sequence.fix(Class::Data, Remedy::NotExecutable));
        if !self.no_execute.contains(&pages) {
            self.no_execute.push(pages);
        }
    }

    pub fn write(&self, image: &Image) -> Result<Vec<u8>, Error> {
        let mut editor = Editor::new(image)?;
        if let Some(last) = self.stubs.last() {
            let size = last.end() - self.stub_base;
            if editor.add_section(STUB_SECTION, Access::Execute, size, STUB_ALIGN)?
                != self.stub_base
            {
                let cause =
                    Cause::CannotEdit(format!("the stubs do not fit at {}", self.stub_base));
                return Err(harden_elf::Error {
                    path: image.path().to_owned(),
                    cause,
                }
                .into());
            }
        }
        for stub in &self.stubs {
            editor.patch(stub.start(), stub.bytes())?;
            let mut fde = FrameDescriptionEntry::new(
                Address::Constant(stub.start().0),
                stub.bytes().len() as u32,
            );
            stub.unwind_rules()
                .into_iter()
                .for_each(|(offset, rule)| fde.add_instruction(offset, rule));
            let mut cie = function_entry_cie();
            cie.signal_trampoline = stub.has_call();
            editor.add_unwind(cie, fde)?;
        }
        for (&at, bytes) in &self.patches {
            editor.patch(at, bytes)?;
        }
        let mut record = self.record.clone();
        for &at in &self.refused_allocations {
            editor.patch(at, &keys::FAILURE)?;
            record.no_keys(at, &keys::ALLOCATION);
        }
        for planned in &self.moves {
            planned.apply(image, &mut editor, &mut record)?;
        }
        record.write(image, &mut editor)?;
        for pages in &self.no_execute {
            editor.remove_execute(pages.clone())?;
        }
        Ok(editor.finish()?)
    }
}
