//! Chooses the pages of a library's own data that get the connection domain's key.

use std::collections::BTreeSet;
use std::ops::Range;

use harden_elf::{Image, PAGE_SIZE, Vaddr, abi};

use crate::profile::Place;
use crate::sets::overlap;
use crate::{Profile, Target};

#[derive(Default)]
pub struct Globals {
    pub pages: Vec<Place>,
    /// Pages that hold secrets and must stay ordinary, each with the cause.
    pub unprotected: Vec<(Place, &'static str)>,
}

/// Why code outside the domain may use a page, going by the file alone.
fn outside_use(image: &Image, page: &Range<u64>) -> Option<&'static str> {
    let exports_data = image.dynamic_symbols().iter().any(|symbol| {
        let start = symbol.value.0;
        symbol.defined
            && symbol.kind == abi::STT_OBJECT
            && overlap(&(start..start.saturating_add(symbol.size)), page)
    });
    let dynamic = image.segment(abi::PT_DYNAMIC).map(|s| s.vaddr.0..s.end().0);
    let arrays = [
        (abi::DT_INIT_ARRAY, abi::DT_INIT_ARRAYSZ),
        (abi::DT_FINI_ARRAY, abi::DT_FINI_ARRAYSZ),
    ];
    let arrays = arrays.into_iter().filter_map(|(start, size)| {
        let start = image.dynamic(start)?;
        Some(start..start.saturating_add(image.dynamic(size)?))
    });
    if exports_data {
        Some("an exported variable")
    } else if arrays.chain(dynamic).any(|table| overlap(&table, page)) {
        Some("a table of the dynamic linker's")
    } else {
        None
    }
}

pub fn plan(target: &Target, profile: &Profile, is_masked: bool) -> Globals {
    let page_of = |word: &Place| {
        let address = word.address().0;
        Place::new(word.member(), Vaddr(address - address % PAGE_SIZE))
    };
    let touched: BTreeSet<Place> = profile.touched_globals.iter().map(page_of).collect();
    let secret: BTreeSet<Place> = (profile.secret_globals.iter())
        .filter(|(word, held)| {
            held.is_secret(target.model_of(word.member()).shortest_secret, is_masked)
        })
        .map(|(word, _)| page_of(word))
        .collect();
    let mut globals = Globals::default();
    for page in secret {
        let start = page.address().0;
        let image = &target.members[page.member()].image;
        let read_by_program = touched
            .contains(&page)
            .then_some("data that the program reads");
        match read_by_program.or_else(|| outside_use(image, &(start..start + PAGE_SIZE))) {
            Some(cause) => globals.unprotected.push((page, cause)),
            None => globals.pages.push(page),
        }
    }
    globals
}
