//! Gives each finding its fingerprint, looks it up in the baseline, and keeps the totals.
//!
//! A fingerprint holds no address and no root folder, so it survives a rebuild and a move. Findings
//! that are alike in all else are numbered: a baseline that accepts two does not accept a third.

use std::collections::{HashMap, HashSet};

use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::baseline::{Accepted, Baseline};
use crate::entry::{Entry, Status};

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Summary {
    pub scanned: u64,
    pub skipped: u64,
    pub errors: u64,
    /// Unsafe sequences that the baseline does not accept.
    pub r#unsafe: u64,
    /// Hazards that the baseline does not accept.
    pub hazards: u64,
    pub safe: u64,
    pub baselined: u64,
    /// Findings of the baseline that were not seen.
    pub absent: u64,
}

impl Summary {
    pub fn exit_status(&self) -> u8 {
        if self.errors > 0 {
            2
        } else {
            u8::from(self.r#unsafe + self.hazards > 0)
        }
    }
}

pub struct Ledger {
    /// What the baseline accepts and has not been seen yet.
    awaited: HashSet<String>,
    accepts_all: bool,
    occurrences: HashMap<[u8; 16], u32>,
    recorded: Option<Baseline>,
    summary: Summary,
}

impl Ledger {
    /// When `recording`, it collects a new baseline, which accepts everything unless there is an
    /// old one to judge by.
    pub fn new(baseline: Option<Baseline>, recording: bool) -> Self {
        Self {
            accepts_all: recording && baseline.is_none(),
            awaited: (baseline.into_iter().flat_map(|b| b.accepted))
                .map(|accepted| accepted.fingerprint)
                .collect(),
            occurrences: HashMap::new(),
            recorded: recording.then(Baseline::default),
            summary: Summary::default(),
        }
    }

    pub fn judge(&mut self, entry: &mut Entry) {
        *match entry.status {
            Status::Ok => &mut self.summary.scanned,
            Status::Skipped => &mut self.summary.skipped,
            Status::Error => &mut self.summary.errors,
        } += 1;
        let path = without_version(&entry.origin.relative);
        for found in &mut entry.findings {
            let (site, rule) = (&found.what, found.rule());
            let function = site.function.as_deref().map(without_clone_suffix);
            let proof = site.proof.map_or("", |proof| proof.name());
            found.fingerprint = self.fingerprint(&[
                path,
                rule,
                site.class.name(),
                function.or(site.section.as_deref()).unwrap_or_default(),
                &site.shape,
                proof,
            ]);
            if site.finding.safe {
                self.summary.safe += 1;
                continue;
            }
            found.baselined = self.accepts(Accepted {
                path: path.into(),
                rule: rule.into(),
                class: Some(site.class.name().into()),
                function: function.map(Into::into),
                fingerprint: found.fingerprint.clone(),
            });
            self.summary.r#unsafe += u64::from(!found.baselined);
        }
        for found in &mut entry.hazards {
            let rule = found.what.kind.name();
            found.fingerprint = self.fingerprint(&[path, rule]);
            found.baselined = self.accepts(Accepted {
                path: path.into(),
                rule: rule.into(),
                class: None,
                function: None,
                fingerprint: found.fingerprint.clone(),
            });
            self.summary.hazards += u64::from(!found.baselined);
        }
    }

    fn fingerprint(&mut self, parts: &[&str]) -> String {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update((part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        let mut hash = [0; 16];
        hash.copy_from_slice(&hasher.finalize()[..16]);
        let occurrence = self.occurrences.entry(hash).or_default();
        *occurrence += 1;
        format!("{:032x}:{occurrence}", u128::from_be_bytes(hash))
    }

    fn accepts(&mut self, finding: Accepted) -> bool {
        let is_accepted = self.awaited.remove(&finding.fingerprint) || self.accepts_all;
        self.summary.baselined += u64::from(is_accepted);
        if let Some(recorded) = &mut self.recorded {
            recorded.accepted.insert(finding);
        }
        is_accepted
    }

    /// The totals, and the new baseline if one was being recorded.
    pub fn close(mut self) -> (Summary, Option<Baseline>) {
        self.summary.absent = self.awaited.len() as u64;
        (self.summary, self.recorded)
    }
}

/// `libz.so.1.2.13` and `libz.so.1.3` are one library. The first number is part of its identity.
fn without_version(path: &str) -> &str {
    let is_numeric = |text: &str| text.bytes().all(|b| b.is_ascii_digit() || b == b'.');
    match path.rsplit_once(".so.") {
        Some((_, version)) if is_numeric(version) => {
            let minor = version.find('.').map_or(0, |dot| version.len() - dot);
            &path[..path.len() - minor]
        }
        _ => path,
    }
}

/// Compilers number the copies that they make of a function, differently in each build.
fn without_clone_suffix(name: &str) -> &str {
    let marks = [
        " [clone ",
        ".llvm.",
        ".lto_priv.",
        ".constprop.",
        ".isra.",
        ".part.",
    ];
    let end = marks.iter().filter_map(|mark| name.find(mark)).min();
    &name[..end.unwrap_or(name.len())]
}
