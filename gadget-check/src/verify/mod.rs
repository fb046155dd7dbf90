//! Checks a file that harden wrote, with a decoder and an ELF reader that did not write it.
//!
//! The file records what each edit replaced. The edits are checked and undone from the last to the
//! first, which leaves the stock code with the domain's stubs beside it. Those are matched against
//! the known shapes, and what still differs from the stock file must be a branch or an address that
//! leads to the same function as before. `docs/verify.md` lists the checks.

mod dynamic;
mod edits;
mod embedded;
mod equivalence;
mod fingerprint;
mod gates;
mod liveness;
mod loaded;
mod machine;
mod masking;
mod operation;
mod plan;
mod record;
mod shapes;
mod stock;
mod stubs;
mod template;
mod value;
mod variables;

use std::fmt;

use serde::Serialize;

use embedded::Embedded;
pub use fingerprint::fingerprint;
use loaded::Loaded;
use plan::Membership;

/// A file to check, and what it can be checked against.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub bytes: &'a [u8],
    /// The file that it was made from.
    pub stock: Option<&'a [u8]>,
    /// The runtime of the same output, whose table says where each gate leads.
    pub runtime: Option<&'a [u8]>,
}

/// What was looked at, and what is wrong.
#[derive(Debug, Default, Serialize)]
pub struct Verdict {
    pub gates: usize,
    pub guarded_xrstors: usize,
    pub stubs: usize,
    pub rewritten_instructions: usize,
    pub retargeted_instructions: usize,
    pub masked_instructions: usize,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Serialize)]
pub struct Problem {
    pub check: Check,
    pub vaddr: Option<u64>,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    Sequence,
    Gate,
    Stub,
    Instruction,
    Data,
    Mask,
    Record,
    Bundle,
    Source,
}

/// Why a file cannot be checked. The caller knows the file's name and adds it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Scan(#[from] crate::Error),
    #[error("is in a format that this version of harden does not know; upgrade harden")]
    Version,
}

impl From<object::read::Error> for Error {
    fn from(error: object::read::Error) -> Self {
        Self::Scan(error.into())
    }
}

impl From<harden_limits::Exceeded> for Error {
    fn from(error: harden_limits::Exceeded) -> Self {
        Self::Scan(error.into())
    }
}

impl Verdict {
    /// Adds a problem that has no address.
    pub fn fail(&mut self, check: Check, text: impl Into<String>) {
        self.problems.push(Problem {
            check,
            vaddr: None,
            text: text.into(),
        });
    }

    fn fail_at(&mut self, check: Check, at: u64, text: impl Into<String>) {
        self.problems.push(Problem {
            check,
            vaddr: Some(at),
            text: text.into(),
        });
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.vaddr {
            Some(at) => write!(f, "at {at:#x}: {}", self.text),
            None => f.write_str(&self.text),
        }
    }
}

pub fn verify(subject: Subject) -> Result<Verdict, Error> {
    let mut verdict = Verdict::default();
    let findings = crate::scan_elf(subject.bytes)?;
    let mut file = Loaded::parse(subject.bytes)?;
    let stock = subject.stock.map(Loaded::parse).transpose()?;
    let membership = Membership::of(&file)?;
    let embedded = Embedded::of(&file)?;
    let runtime = embedded.as_ref().map(|_| subject.bytes).or(subject.runtime);

    gates::check(
        &file,
        &findings,
        membership.as_ref(),
        embedded.as_ref(),
        &mut verdict,
    );
    if let Some(embedded) = &embedded {
        embedded.check_and_remove(&mut file, &mut verdict);
    }
    edits::check_and_undo(&mut file, stock.as_ref(), &mut verdict)?;
    masking::check_and_remove(&mut file, &mut verdict)?;
    variables::check_and_undo(&mut file, stock.as_ref(), &mut verdict)?;
    let stubs = membership.map_or_else(Default::default, |own| {
        stubs::check(&file, &own, runtime, &mut verdict)
    });
    if let Some(stock) = &stock {
        stock::check(&file, stock, &stubs, &mut verdict);
    }
    Ok(verdict)
}
