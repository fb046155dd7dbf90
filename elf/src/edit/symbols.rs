//! Changes what exports, imports and relocated pointers refer to.

use super::{Editor, Outcome, refuse};
use crate::records::{RELA_SIZE, SYMBOL_SIZE, put, u16_at, u32_at, u64_at, words};
use crate::{Cause, Error, Relocation, RelocationRecord, Symbol, Vaddr, abi, printable};

impl<'a> Editor<'a> {
    /// Points an export at another address, in the input or in an added section.
    pub fn set_symbol_value(&mut self, index: usize, value: Vaddr, size: u64) -> Result<(), Error> {
        self.attempt(|editor| {
            let symbol = editor.symbol(index)?;
            let name = printable(&symbol.name);
            if !symbol.defined || symbol.kind == abi::STT_TLS {
                return refuse(format!(
                    "{name} is an import or thread-local, so it has no address to change"
                ));
            }
            if !editor
                .memory
                .loads
                .iter()
                .any(|load| (load.vaddr..load.end()).contains(&value))
            {
                return refuse(format!(
                    "{name} cannot point at {value}, which is in no segment"
                ));
            }
            // An added section may take the address of a table that has yet to move, so it wins.
            let section = editor
                .sections
                .overlapping(&(value..value + 1))
                .pop()
                .filter(|_| editor.sections.present);
            let record = editor.symbol_record(index)?;
            let section = match (section, u16_at(record, 6)) {
                (Some(section), _) => section as u16,
                // The loader only tells absolute symbols from the rest.
                (None, abi::SHN_ABS) => 1,
                (None, unchanged) => unchanged,
            };
            put(record, 6, section.to_le_bytes());
            put(record, 8, value.0.to_le_bytes());
            put(record, 16, size.to_le_bytes());
            Ok(())
        })
    }

    /// Makes an import ask for another name, of any version.
    pub fn rename_import(&mut self, index: usize, name: &str) -> Result<(), Error> {
        self.attempt(|editor| {
            let symbol = editor.symbol(index)?;
            if symbol.defined {
                return refuse(format!(
                    "{} is defined here, not imported",
                    printable(&symbol.name)
                ));
            }
            let offset = editor.add_string(name)?;
            put(editor.symbol_record(index)?, 0, offset.to_le_bytes());
            if let Some(versions) = editor.image.dynamic(abi::DT_VERSYM) {
                let version = editor.original_mut(Vaddr(versions) + 2 * index as u64, 2)?;
                put(version, 0, abi::VER_NDX_GLOBAL.to_le_bytes());
            }
            editor.rehash(index, name)
        })
    }

    /// Makes a relative relocation, packed or not, produce another address.
    pub fn set_relative_target(
        &mut self,
        relocation: &Relocation,
        target: Vaddr,
    ) -> Result<(), Error> {
        self.attempt(|editor| {
            if !matches!(
                relocation.kind,
                abi::R_X86_64_RELATIVE | abi::R_X86_64_IRELATIVE
            ) {
                return refuse(format!(
                    "the relocation at {} is not relative",
                    relocation.at
                ));
            }
            if let RelocationRecord::Rela(record) = relocation.record {
                put(
                    editor.original_mut(record, RELA_SIZE)?,
                    16,
                    target.0.to_le_bytes(),
                );
                // GNU ld repeats the addend in the word itself, where tools read it.
                let repeated = editor
                    .image
                    .read(relocation.at, 8)
                    .map(|word| u64_at(word, 0));
                if repeated != Some(relocation.addend as u64) {
                    return Ok(());
                }
            }
            put(
                editor.original_mut(relocation.at, 8)?,
                0,
                target.0.to_le_bytes(),
            );
            Ok(())
        })
    }

    fn symbol(&self, index: usize) -> Outcome<&'a Symbol> {
        match self.image.dynamic_symbols().get(index) {
            Some(symbol) if index > 0 => Ok(symbol),
            _ => refuse(format!("it has no dynamic symbol {index}")),
        }
    }

    fn symbol_record(&mut self, index: usize) -> Outcome<&mut [u8]> {
        let table = Vaddr(self.image.dynamic(abi::DT_SYMTAB).unwrap_or_default());
        self.original_mut(table + (index * SYMBOL_SIZE) as u64, SYMBOL_SIZE)
    }

    /// GNU ld hashes imports whose address is taken. The stored hash and the Bloom filter must agree
    /// with the new name. The bucket may stay wrong, since a lookup has no use for an import.
    fn rehash(&mut self, index: usize, name: &str) -> Outcome {
        let Some(table) = self.image.dynamic(abi::DT_GNU_HASH).map(Vaddr) else {
            return Ok(());
        };
        let damaged = || Cause::corrupt("the symbol hash table is damaged");
        let header = self.image.read(table, 16).ok_or_else(damaged)?;
        let [buckets, first, filter_words, shift] =
            [0, 4, 8, 12].map(|at| u32_at(header, at) as usize);
        let hashed = first
            ..(crate::dynamic::hashed_symbols(self.image).ok_or_else(damaged)? as usize)
                .min(self.image.dynamic_symbols().len());
        if !hashed.contains(&index) {
            return Ok(());
        }
        self.image
            .read(table + 16, 8 * filter_words)
            .filter(|filter| !filter.is_empty() && shift < 32)
            .ok_or_else(damaged)?;
        let chain = self.original_mut(
            table + (16 + 8 * filter_words + 4 * (buckets + index - first)) as u64,
            4,
        )?;
        put(
            chain,
            0,
            (abi::gnu_hash(name.as_bytes()) & !1 | u32_at(chain, 0) & 1).to_le_bytes(),
        );

        let mut filter = vec![0u64; filter_words];
        for index in hashed {
            let offset = u32_at(self.symbol_record(index)?, 0);
            let name = self
                .strings()?
                .get(offset as usize..)
                .and_then(|rest| rest.split(|&b| b == 0).next());
            let hash = abi::gnu_hash(name.ok_or_else(damaged)?);
            filter[hash as usize / 64 % filter_words] |=
                1 << (hash % 64) | 1 << ((hash >> shift) % 64);
        }
        self.original_mut(table + 16, 8 * filter_words)?
            .copy_from_slice(&words(&filter));
        Ok(())
    }
}
