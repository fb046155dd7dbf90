//! The dynamic symbols and relocations, found as the loader finds them.

use object::LittleEndian as Le;
use object::elf::{self, Dyn64, FileHeader64, Rela64, Sym64};
use object::pod::{Pod, slice_from_bytes};
use object::read::elf::{GnuHashTable, HashTable, ProgramHeader};

use super::loaded::Loaded;

type Header = FileHeader64<Le>;

pub struct Dynamic<'a> {
    file: &'a Loaded<'a>,
    entries: &'a [Dyn64<Le>],
}

fn table<'a, T: Pod>(file: &'a Loaded, at: Option<u64>, count: Option<usize>) -> &'a [T] {
    let read = || slice_from_bytes(file.rest(at?), count?).ok();
    read().map_or(&[], |(entries, _)| entries)
}

impl<'a> Dynamic<'a> {
    pub fn of(file: &'a Loaded) -> Self {
        let header = (file.headers.iter()).find(|h| h.p_type(Le) == elf::PT_DYNAMIC);
        let count = header.map(|h| h.p_filesz(Le) as usize / size_of::<Dyn64<Le>>());
        let entries = table(file, header.map(|h| h.p_vaddr(Le)), count);
        Self { file, entries }
    }

    pub fn tag(&self, tag: u32) -> Option<u64> {
        let entries = self
            .entries
            .iter()
            .map(|e| (e.d_tag.get(Le), e.d_val.get(Le)));
        let mut used = entries.take_while(|&(own, _)| own != u64::from(elf::DT_NULL));
        used.find_map(|(own, value)| (own == u64::from(tag)).then_some(value))
    }

    pub fn symbols(&self) -> &'a [Sym64<Le>] {
        let bytes = |tag| Some(self.file.rest(self.tag(tag)?));
        let gnu = || GnuHashTable::<Header>::parse(Le, bytes(elf::DT_GNU_HASH)?).ok();
        let classic = || HashTable::<Header>::parse(Le, bytes(elf::DT_HASH)?).ok();
        let count = (classic().map(|hash| hash.symbol_table_length()))
            .or_else(|| gnu()?.symbol_table_length(Le));
        table(
            self.file,
            self.tag(elf::DT_SYMTAB),
            count.map(|n| n as usize),
        )
    }

    /// Those with an addend of their own, so not the packed ones.
    pub fn relocations(&self) -> impl Iterator<Item = &'a Rela64<Le>> {
        self.relocation_tables().into_iter().flatten()
    }

    /// Each of those with what it became in a file made from this one, which may have more.
    pub fn relocations_in<'b>(
        &self,
        other: &Dynamic<'b>,
    ) -> impl Iterator<Item = (&'a Rela64<Le>, &'b Rela64<Le>)> + use<'a, 'b> {
        let tables = self.relocation_tables().into_iter();
        (tables.zip(other.relocation_tables())).flat_map(|(own, theirs)| own.iter().zip(theirs))
    }

    fn relocation_tables(&self) -> [&'a [Rela64<Le>]; 2] {
        let tables = [
            (elf::DT_RELA, elf::DT_RELASZ),
            (elf::DT_JMPREL, elf::DT_PLTRELSZ),
        ];
        tables.map(|(at, size)| {
            let count = self.tag(size).map(|n| n as usize / size_of::<Rela64<Le>>());
            table(self.file, self.tag(at), count)
        })
    }
}

/// The slot that the code at `at` jumps through, if it is a PLT entry or works like one.
pub fn slot_behind(file: &Loaded, at: u64) -> Option<u64> {
    let mut first = file.instruction(at)?;
    if first.mnemonic() == "ENDBR64" {
        first = file.instruction(first.end())?;
    }
    first.rip_target().filter(|_| first.mnemonic() == "JMP")
}
