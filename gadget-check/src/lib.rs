//! Finds WRPKRU and XRSTOR sequences, independently of the rewriter.
//!
//! Either instruction can open every protection key, and a jump may land on any byte. So the scan
//! ignores instruction boundaries and sections, and reads all that the loader maps executable.

mod code;
mod headers;
pub mod inspect;
mod mapping;
mod safety;
mod sequence;
mod source;
pub mod verify;
pub mod xed;

use std::collections::HashMap;
use std::io;

use serde::Serialize;

pub use code::{Code, Region};
pub use safety::Proof;
pub use sequence::{Kind, LENGTH as SEQUENCE_LENGTH};
pub use source::{FileSource, Source};

use headers::Headers;

/// A sequence in executable memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// The file offset of its first byte.
    pub offset: u64,
    /// The link-time address of its first byte.
    pub vaddr: u64,
    pub kind: Kind,
    /// Whether it is a gate, which goes on only if it wrote the expected value, or an XRSTOR that
    /// traps if it loaded PKRU.
    pub safe: bool,
}

/// Why a file cannot be scanned. The caller knows the file's name and adds it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not a 64-bit little-endian ELF file, or a damaged one ({0}); copy or rebuild it")]
    Malformed(#[from] object::read::Error),
    #[error("not built for x86-64")]
    Foreign,
    #[error("an object file or a core dump, which no loader maps")]
    NotAProgram,
    #[error("holds only debug information")]
    DebugOnly,
    #[error("has no loadable segment; name an executable or a shared library")]
    NotLoadable,
    #[error("the segment at {vaddr:#x} {problem}; copy or rebuild the file")]
    BadSegment { vaddr: u64, problem: &'static str },
    #[error(
        "holds more than {} sequences, too many to list; keep that data out of executable memory",
        harden_limits::SEQUENCES
    )]
    TooMany,
    #[error(transparent)]
    TooLarge(#[from] harden_limits::Exceeded),
    #[error("cannot be read ({0}); try again when nothing is changing it")]
    Unreadable(#[from] io::Error),
}

/// Every sequence that loading this ELF file makes executable, in address order.
pub fn scan_elf(bytes: &[u8]) -> Result<Vec<Finding>, Error> {
    let tables = source::tables(&bytes);
    let regions = mapping::executable(&Headers::parse(&tables)?, bytes.size())?;
    let findings = scan_file(&Code::new(&bytes, regions))?;
    Ok(findings.into_iter().map(|(finding, _)| finding).collect())
}

fn scan_file(code: &Code) -> Result<Vec<(Finding, Option<Proof>)>, Error> {
    let mut findings = Vec::new();
    let mut found = Vec::new();
    for region in code.regions() {
        code.search(region, &mut found)?;
        for &(vaddr, kind) in &found[findings.len()..] {
            let proof = safety::prove(code, vaddr, kind)?;
            let finding = Finding {
                offset: region.offset + (vaddr - region.vaddr),
                vaddr,
                kind,
                safe: proof.is_some(),
            };
            findings.push((finding, proof));
        }
    }
    distrust_aliased_gates(&mut findings);
    Ok(findings)
}

/// A gate finds its expected value by distance. Where segments share a file page, a gate can be
/// mapped at a second address, and there it would compare PKRU with some other memory.
fn distrust_aliased_gates(findings: &mut [(Finding, Option<Proof>)]) {
    let mut mapped = HashMap::<u64, usize>::new();
    for (finding, _) in findings.iter() {
        *mapped.entry(finding.offset).or_default() += 1;
    }
    for (finding, proof) in findings {
        if matches!(proof, Some(Proof::Harden(_))) && mapped[&finding.offset] > 1 {
            (finding.safe, *proof) = (false, None);
        }
    }
}
