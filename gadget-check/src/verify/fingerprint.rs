//! A hash of what a file loads, which `strip` leaves as it is.

use object::LittleEndian as Le;
use object::elf;
use object::read::elf::ProgramHeader;
use sha2::{Digest, Sha256};

use super::Error;
use super::loaded::Loaded;

/// The program headers that change what the loader does. `strip` may reorder or merge the others.
const DIRECTIONS: [u32; 6] = [
    elf::PT_INTERP,
    elf::PT_DYNAMIC,
    elf::PT_TLS,
    elf::PT_GNU_EH_FRAME,
    elf::PT_GNU_STACK,
    elf::PT_GNU_RELRO,
];

/// Covers the entry point, and the address, permissions and bytes of each loaded section. A file
/// without sections cannot be stripped, and is hashed whole.
pub fn fingerprint(bytes: &[u8]) -> Result<String, Error> {
    let file = Loaded::parse(bytes)?;
    let mut hash = Sha256::new();
    let mut add = |numbers: &[u64], bytes: &[u8]| {
        numbers.iter().for_each(|n| hash.update(n.to_le_bytes()));
        hash.update(bytes);
    };
    add(
        &[file.entry],
        if file.sections.is_empty() { bytes } else { &[] },
    );
    for kind in DIRECTIONS {
        for header in file.headers.iter().filter(|h| h.p_type(Le) == kind) {
            let flags = header.p_flags(Le) & elf::PF_X;
            add(&[kind.into(), flags.into(), header.p_vaddr(Le)], &[]);
        }
    }
    let mut ranges: Vec<_> = file.sections.iter().map(|s| s.range.clone()).collect();
    ranges.sort_by_key(|range| (range.start, range.end));
    let mut hashed = 0;
    for range in ranges {
        let flags = file.segment(range.start).map_or(0, |s| s.flags);
        let stored = file.read(range.clone()).unwrap_or_default();
        // Sections may overlap.
        hashed += stored.len() as u64;
        harden_limits::MAPPED_COPIES.check_multiple(hashed, bytes.len() as u64)?;
        add(&[range.start, range.end, flags.into()], &stored);
    }
    Ok(format!("{:x}", hash.finalize()))
}
