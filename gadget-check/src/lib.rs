//! Finds WRPKRU and XRSTOR sequences, independently of the rewriter.
//!
//! Either instruction can open every protection key, and a jump may land on any byte. So the scan
//! ignores instruction boundaries and sections, and reads all that the loader maps executable.

mod mapping;
mod sequence;
pub mod verify;
pub mod xed;

use std::collections::HashMap;

use serde::Serialize;

pub use sequence::Kind;

/// A sequence in executable memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// The file offset of its first byte.
    pub offset: u64,
    /// The link-time address of its first byte.
    pub vaddr: u64,
    pub kind: Kind,
    /// Whether it is a gate, which traps unless it wrote the expected value, or an XRSTOR that
    /// traps if it loaded PKRU.
    pub safe: bool,
}

/// Why a file cannot be scanned. The caller knows the file's name and adds it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not a 64-bit little-endian ELF file, or a damaged one: {0}")]
    Malformed(#[from] object::read::Error),
    #[error("not built for x86-64")]
    Foreign,
    #[error("has no loadable segment; name an executable or a shared library")]
    NotLoadable,
    #[error("the segment at {vaddr:#x} {problem}; copy or rebuild the file")]
    BadSegment { vaddr: u64, problem: &'static str },
}

/// Every sequence that loading this ELF file makes executable, in address order.
pub fn scan_elf(bytes: &[u8]) -> Result<Vec<Finding>, Error> {
    let mappings = mapping::executable(bytes)?;
    let mut findings = Vec::new();
    for (index, mapping) in mappings.iter().enumerate() {
        for start in memchr::memchr_iter(sequence::ESCAPE, mapping.bytes) {
            let code = mapping::bytes_from(&mappings[index..], start);
            if let Some(kind) = sequence::classify(code.clone()) {
                findings.push(Finding {
                    offset: mapping.offset + start as u64,
                    vaddr: mapping.vaddr + start as u64,
                    kind,
                    safe: sequence::is_safe(kind, code),
                });
            }
        }
    }
    distrust_aliased_gates(&mut findings);
    Ok(findings)
}

/// A gate finds its expected value by distance. Where segments share a file page, a gate can be
/// mapped at a second address, and there it would compare PKRU with some other memory.
fn distrust_aliased_gates(findings: &mut [Finding]) {
    let mut mapped = HashMap::<u64, usize>::new();
    for finding in findings.iter() {
        *mapped.entry(finding.offset).or_default() += 1;
    }
    for finding in findings.iter_mut().filter(|f| f.kind == Kind::Wrpkru) {
        finding.safe &= mapped[&finding.offset] == 1;
    }
}
