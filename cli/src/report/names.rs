//! Says where an address lies, as well as a stripped file allows.

use harden_elf::{Image, Symbol, Vaddr, abi};

pub struct Names<'a>(Vec<&'a Symbol>);

impl<'a> Names<'a> {
    pub fn of(image: &'a Image) -> Self {
        let all = image.dynamic_symbols().iter().chain(image.static_symbols());
        let mut functions: Vec<_> = all
            .filter(|s| s.defined && s.kind == abi::STT_FUNC)
            .collect();
        functions.sort_by_key(|symbol| symbol.value);
        Self(functions)
    }

    /// The function that holds the address if it has a name, or else the last one before it.
    pub fn near(&self, at: Vaddr) -> Option<String> {
        let symbol = self.0[..self.0.partition_point(|symbol| symbol.value <= at)].last()?;
        let offset = at - symbol.value;
        let relation = if offset <= symbol.size { "" } else { "after " };
        Some(match offset {
            0 => symbol.name.clone(),
            _ => format!("{relation}{}+{offset:#x}", symbol.name),
        })
    }
}
