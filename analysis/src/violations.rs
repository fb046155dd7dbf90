//! The log that a program writes under `--on-violation log`: one JSON object on each line.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::{Target, digest, shown};

const START: &str = "{\"kind\":\"harden-violation";
const SCHEMA: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Domain {
    Connection,
    LongTerm,
}

impl Domain {
    pub fn name(self) -> &'static str {
        match self {
            Self::Connection => "connection",
            Self::LongTerm => "long-term",
        }
    }
}

/// A file's name, which is empty for the input, and an address in it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Location(pub String, pub u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Object {
    pub size: u64,
    pub offset: u64,
    /// The return address of the call that allocated it.
    pub site: Location,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Violation {
    #[serde(skip_serializing)]
    sources: String,
    pub domain: Domain,
    pub wrote: bool,
    /// A rule for unseen paths allows it, so it would not have ended the process.
    pub admitted: bool,
    /// `heap`, `stack` or `globals`.
    pub memory: String,
    /// It is a mapping, which `memory` counts as `globals`.
    #[serde(default)]
    pub mapping: bool,
    pub object: Option<Object>,
    /// The instruction, and then return addresses.
    pub calls: Vec<Location>,
}

/// An access by sandboxed code to memory that it was not lent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loan {
    #[serde(skip_serializing)]
    sources: String,
    pub wrote: bool,
    /// `heap`, `stack` or `other`.
    pub memory: String,
    /// The instruction, and then the calls that allocated the object, or one by the frame's function.
    pub calls: Vec<Location>,
}

/// An error that the keyed heap found. It is a bug, so no plan allows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeapError {
    pub error: String,
    pub wrote: bool,
    /// Only the instruction.
    pub calls: Vec<Location>,
}

#[derive(Clone, Default)]
pub struct Log {
    /// One for each domain and call chain, in the order of the file.
    pub violations: Vec<Violation>,
    pub loans: Vec<Loan>,
    pub heap: Vec<HeapError>,
}

fn without_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

fn parse_line(line: &[u8], log: &mut Log) -> Result<()> {
    #[derive(Deserialize)]
    struct Header {
        kind: String,
        schema: u32,
    }
    let damaged = |_| anyhow!("is not a record of a violation; delete the line");
    let Header { kind, schema } = serde_json::from_slice(line).map_err(damaged)?;
    ensure!(
        schema == SCHEMA,
        "has schema {schema}, and this version reads {SCHEMA}; upgrade harden"
    );
    let calls = match kind.as_str() {
        "harden-violations" => return Ok(()),
        "harden-violation-of-sandbox" => {
            let loan: Loan = serde_json::from_slice(line).map_err(damaged)?;
            let count = loan.calls.len();
            log.loans.push(loan);
            count
        }
        "harden-violation-of-heap" => {
            let error: HeapError = serde_json::from_slice(line).map_err(damaged)?;
            let count = error.calls.len();
            log.heap.push(error);
            count
        }
        _ => {
            let violation: Violation = serde_json::from_slice(line).map_err(damaged)?;
            let count = violation.calls.len();
            log.violations.push(violation);
            count
        }
    };
    ensure!(calls > 0, "names no instruction; delete the line");
    Ok(())
}

impl Log {
    /// Whether a file's first bytes are those of a log.
    pub fn is_log(bytes: &[u8]) -> bool {
        without_mark(bytes)
            .trim_ascii_start()
            .starts_with(START.as_bytes())
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut all = Self::default();
        let lines = without_mark(bytes).split(|&byte| byte == b'\n');
        for (line, number) in lines.map(<[u8]>::trim_ascii).zip(1..) {
            if !line.is_empty() {
                parse_line(line, &mut all).with_context(|| format!("line {number}"))?;
            }
        }
        let mut log = Self::default();
        log.add(all);
        Ok(log)
    }

    /// Each process logs a chain once, so several may have logged the same.
    pub fn add(&mut self, other: Self) {
        self.violations.extend(other.violations);
        let mut seen = std::collections::BTreeSet::new();
        (self.violations).retain(|v| seen.insert((v.sources.clone(), v.domain, v.calls.clone())));
        self.heap.extend(other.heap);
        let mut seen = std::collections::BTreeSet::new();
        self.heap.retain(|error| seen.insert(error.calls.clone()));
        self.loans.extend(other.loans);
        let mut seen = std::collections::BTreeSet::new();
        (self.loans).retain(|loan| seen.insert((loan.sources.clone(), loan.calls.clone())));
    }

    /// Addresses mean nothing in another build of a file.
    pub fn check_sources(&self, target: &Target) -> Result<()> {
        let expected = target.sources();
        let input = digest(target.input.bytes());
        // An output that was made with fewer models names only some of the files.
        let fits = |sources: &str| {
            let mut theirs = sources.split(' ');
            (theirs.clone()).all(|hash| expected.split(' ').any(|ours| ours == hash))
                && theirs.any(|hash| input.starts_with(hash))
        };
        let of_loans = self.loans.iter().map(|loan| &loan.sources);
        let mut all = self.violations.iter().map(|v| &v.sources).chain(of_loans);
        let Some(stale) = all.find(|sources| !fits(sources)) else {
            return Ok(());
        };
        let is_named = |hash: &str| stale.split(' ').any(|start| hash.starts_with(start));
        let changed = target.members.iter().find(|m| !is_named(&m.sha256));
        let name = match changed {
            _ if !is_named(&input) => shown(target.input.path()),
            Some(member) => shown(member.image.path()),
            None => "a library that is no longer protected".to_owned(),
        };
        bail!("was recorded with another build of {name}; delete it, and stage the new build")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORD: &str = r#"{"kind":"harden-violation","schema":1,"sources":"a","domain":"long-term","wrote":false,"admitted":false,"memory":"heap","object":null,"calls":[["",16]]}"#;

    #[test]
    fn an_edited_log_reads_the_same() {
        let text = format!("\u{feff}\r\n{RECORD} \r\n\r\n{RECORD}");
        assert!(Log::is_log(text.as_bytes()));
        assert_eq!(Log::parse(text.as_bytes()).unwrap().violations.len(), 1);
    }

    #[test]
    fn a_damaged_line_is_named() {
        let text = format!("{RECORD}\n{}", &RECORD[..60]);
        let error = Log::parse(text.as_bytes()).err().unwrap();
        assert!(format!("{error:#}").starts_with("line 2: is not a record"));
    }
}
