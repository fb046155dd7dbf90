//! The result for one file. Its serialised form is an element of `files` in the JSON report.

use std::fmt::Display;

use harden_gadget_check::inspect::{Hazard, Inspection, Site};
use harden_gadget_check::{Error, Kind};
use serde::Serialize;

/// Where a file was found.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Origin {
    /// As the user would name it. `!/` leads into an archive.
    pub path: String,
    /// The package or archive that holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub package: Option<String>,
    /// The part of `path` below the folder that was named, or inside the innermost archive.
    #[serde(skip)]
    pub relative: String,
    /// How much of `path` names a file on disk.
    #[serde(skip)]
    pub on_disk: usize,
}

impl Origin {
    pub(crate) fn new(path: String, relative: String) -> Self {
        Self {
            on_disk: path.len(),
            path,
            package: None,
            relative,
        }
    }

    pub(crate) fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Skipped,
    Error,
}

/// A sequence or a hazard, with the fields that the ledger fills in.
#[derive(Clone, Debug, Serialize)]
pub struct Judged<T> {
    #[serde(flatten)]
    pub what: T,
    pub fingerprint: String,
    /// Whether the baseline accepts it.
    pub baselined: bool,
}

impl Judged<Site> {
    pub(crate) fn rule(&self) -> &'static str {
        rule_of(self.what.finding.kind)
    }
}

pub(crate) fn rule_of(kind: Kind) -> &'static str {
    match kind {
        Kind::Wrpkru => "wrpkru",
        Kind::Xrstor => "xrstor",
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    #[serde(flatten)]
    pub origin: Origin,
    pub status: Status,
    /// Why it was skipped, or what went wrong and how to put it right.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub findings: Vec<Judged<Site>>,
    pub hazards: Vec<Judged<Hazard>>,
}

impl Entry {
    pub(crate) fn of(origin: Origin, result: Result<Inspection, Error>) -> Self {
        fn unjudged<T>(what: T) -> Judged<T> {
            Judged {
                what,
                fingerprint: String::new(),
                baselined: false,
            }
        }
        match result {
            Ok(Inspection { sites, hazards }) => Self {
                origin,
                status: Status::Ok,
                reason: None,
                findings: sites.into_iter().map(unjudged).collect(),
                hazards: hazards.into_iter().map(unjudged).collect(),
            },
            Err(why @ (Error::Foreign | Error::NotAProgram | Error::DebugOnly)) => {
                Self::skipped(origin, why)
            }
            Err(error) => Self::error(origin, error),
        }
    }

    pub(crate) fn skipped(origin: Origin, reason: impl Display) -> Self {
        Self {
            origin,
            status: Status::Skipped,
            reason: Some(reason.to_string()),
            findings: Vec::new(),
            hazards: Vec::new(),
        }
    }

    pub(crate) fn error(origin: Origin, reason: impl Display) -> Self {
        Self {
            status: Status::Error,
            ..Self::skipped(origin, reason)
        }
    }

    /// Scanned, with nothing to report.
    pub fn is_clean(&self) -> bool {
        self.status == Status::Ok && self.findings.is_empty() && self.hazards.is_empty()
    }
}
