//! Counts the copies of known secrets, and of values derived from them, in a running process.
//!
//! The process is paused only while [`process`] copies its memory and registers. After that,
//! [`secrets`] expands each input into the byte strings that a crypto library would hold,
//! [`search`] finds them in the snapshot, and [`report`] sorts them into exposed and protected.

mod error;
mod needles;
mod process;
mod report;
mod search;
mod secrets;
mod spec;

pub use error::Error;
pub use report::{Location, Report, Row, SecretSummary, ThreadSummary};
pub use spec::Spec;

/// What to look for, and where.
pub struct Request {
    pub pid: i32,
    pub secrets: Vec<Spec>,
    /// Unlocks encrypted keys. It is not itself searched for.
    pub passphrase: Option<Spec>,
    /// The shortest run of a secret's bytes that counts as a copy in memory.
    pub min_length: usize,
}

pub fn scan(request: &Request) -> Result<Report, Error> {
    let passphrases = match &request.passphrase {
        Some(spec) => secrets::passphrases(&spec.read()?),
        None => Vec::new(),
    };
    // A mistyped path should not cost a production server a pause.
    request.secrets.iter().try_for_each(Spec::check)?;
    let snapshot = process::snapshot(request.pid)?;

    // Read only now, so that a growing key log covers every connection in the snapshot.
    let mut inputs = Vec::new();
    for spec in &request.secrets {
        inputs.extend(spec.read()?);
    }
    let secrets = secrets::expand(&inputs, &passphrases, &snapshot)?;
    Ok(Report::new(&snapshot, &secrets, request.min_length))
}

/// For the bytes of a name that someone else chose.
fn printable(name: &[u8]) -> String {
    harden_elf::printable(&String::from_utf8_lossy(name))
}
