//! The scan with all that a person needs to judge a sequence: what its bytes are to the program,
//! where they belong, and whether the file can make more code later.

mod class;
mod frames;
mod go;
mod hazard;
mod layout;
mod listing;
mod symbols;

use std::io;

use serde::Serialize;

pub use class::Class;
pub use hazard::{Hazard, HazardKind};
pub use listing::Line;

use crate::headers::Headers;
use crate::{Code, Error, Finding, Proof, Region, Source, mapping, safety, source};
use class::Classifier;
use layout::{Layout, Place};

/// Sequences after this many in one file get no listing.
const MOST_LISTINGS: usize = 1000;

/// A sequence and its surroundings.
#[derive(Clone, Debug, Serialize)]
pub struct Site {
    #[serde(flatten)]
    pub finding: Finding,
    pub class: Class,
    #[serde(rename = "gate", serialize_with = "name_proof")]
    pub proof: Option<Proof>,
    /// The function or the data object that holds it.
    pub function: Option<String>,
    pub section: Option<String>,
    pub listing: Vec<Line>,
    /// What it looks like with every address left out, so that it is the same after relinking.
    #[serde(skip)]
    pub shape: String,
}

fn name_proof<S: serde::Serializer>(proof: &Option<Proof>, out: S) -> Result<S::Ok, S::Error> {
    proof.map(Proof::name).serialize(out)
}

#[derive(Clone, Debug, Default)]
pub struct Inspection {
    pub sites: Vec<Site>,
    pub hazards: Vec<Hazard>,
}

/// Examines all that loading this ELF file makes executable.
pub fn elf(file: &dyn Source) -> Result<Inspection, Error> {
    let tables = source::tables(file);
    let headers = Headers::parse(&tables)?;
    if headers.is_debug_only() {
        return Err(Error::DebugOnly);
    }
    let code = Code::new(file, mapping::executable(&headers, file.size())?);
    let findings = crate::scan_file(&code)?;
    let layout = (!findings.is_empty()).then(|| Layout::new(headers));
    Ok(Inspection {
        sites: describe(&code, findings, layout.as_ref(), 0)?,
        hazards: hazard::of(&headers)?,
    })
}

/// One executable mapping of a process.
pub struct Mapped<'a> {
    pub region: Region,
    /// Where the mapping starts in its file.
    pub file_offset: u64,
    /// That file. It only explains the bytes in memory, which may differ from its own.
    pub file: Option<&'a dyn Source>,
}

/// Examines a mapping of the process whose executable memory is `code`. A gate is trusted only if
/// the words that it compares with are at addresses that are `read_only`.
pub fn memory(
    code: &Code,
    mapped: &Mapped,
    read_only: impl Fn(u64) -> bool,
) -> Result<Vec<Site>, Error> {
    let mut found = Vec::new();
    code.search(&mapped.region, &mut found)?;
    let mut findings = Vec::new();
    for (vaddr, kind) in found {
        let proof = safety::prove(code, vaddr, kind)?.filter(|proof| match proof {
            Proof::Harden(words) => words.iter().all(|&word| read_only(word)),
            Proof::Erim | Proof::GuardedXrstor => true,
        });
        let finding = Finding {
            offset: (mapped.file_offset).wrapping_add(vaddr - mapped.region.vaddr),
            vaddr,
            kind,
            safe: proof.is_some(),
        };
        findings.push((finding, proof));
    }
    let file = mapped.file.filter(|_| !findings.is_empty());
    let tables = file.map(source::tables);
    let headers = tables.as_ref().and_then(|data| Headers::parse(data).ok());
    let layout = headers.map(Layout::new);
    let linked_at = (layout.as_ref()).and_then(|layout| layout.page_address(mapped.file_offset));
    let bias = mapped.region.vaddr.wrapping_sub(linked_at.unwrap_or(0));
    let layout = layout.as_ref().filter(|_| linked_at.is_some());
    Ok(describe(code, findings, layout, bias)?)
}

/// `bias` is what the addresses of `code` add to those of `layout`.
fn describe(
    code: &Code,
    findings: Vec<(Finding, Option<Proof>)>,
    layout: Option<&Layout>,
    bias: u64,
) -> io::Result<Vec<Site>> {
    let mut classifier = Classifier::new(code);
    let mut sites = Vec::with_capacity(findings.len());
    for (finding, proof) in findings {
        let layout = layout.filter(|layout| layout.may_place(sites.len()));
        let place = layout.map_or_else(Place::default, |layout| layout.place(&finding, bias));
        let (class, around) = classifier.classify(finding.vaddr, &place.contents)?;
        let listing = match &around[..] {
            _ if sites.len() >= MOST_LISTINGS => Vec::new(),
            [] => listing::of_bytes(code, finding.vaddr)?,
            instructions => listing::of_instructions(instructions),
        };
        sites.push(Site {
            shape: class::shape(class, &around, finding.vaddr, place.symbol.is_none()),
            finding,
            class,
            proof,
            function: place.symbol,
            section: place.section,
            listing,
        });
    }
    Ok(sites)
}
