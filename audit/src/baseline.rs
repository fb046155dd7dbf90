//! The file of findings that have been accepted.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

const SCHEMA: u64 = 1;
const KIND: &str = "audit-baseline";

/// Only the fingerprint is compared. The rest is for whoever reviews a change to the file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Accepted {
    pub path: String,
    pub rule: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub function: Option<String>,
    pub fingerprint: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Baseline {
    schema: u64,
    kind: String,
    pub(crate) accepted: BTreeSet<Accepted>,
}

#[derive(Debug, thiserror::Error)]
pub enum BaselineError {
    #[error("not a baseline; name a file that --write-baseline made")]
    OtherFile,
    #[error("a damaged baseline ({0}); repair it, or make it again with --write-baseline")]
    Damaged(serde_json::Error),
    #[error(
        "a baseline with schema {0}, and this version reads {SCHEMA}; \
         make it again with --write-baseline"
    )]
    Schema(u64),
}

impl Default for Baseline {
    fn default() -> Self {
        Self {
            schema: SCHEMA,
            kind: KIND.into(),
            accepted: BTreeSet::new(),
        }
    }
}

impl Baseline {
    pub fn parse(bytes: &[u8]) -> Result<Self, BaselineError> {
        #[derive(Deserialize)]
        struct Version {
            schema: u64,
        }
        // Editors on Windows add a byte order mark.
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        // One that a merge has left unparsable is still a baseline, and may be replaced.
        let start = String::from_utf8_lossy(&bytes[..bytes.len().min(256)]);
        let says_so = start.contains(&format!("\"{KIND}\""));
        let whole = serde_json::from_slice::<Self>(bytes);
        if !whole.as_ref().map_or(says_so, |whole| whole.kind == KIND) {
            return Err(BaselineError::OtherFile);
        }
        match serde_json::from_slice(bytes) {
            Ok(Version { schema }) if schema != SCHEMA => Err(BaselineError::Schema(schema)),
            _ => whole.map_err(BaselineError::Damaged),
        }
    }

    pub fn to_json(&self) -> String {
        let text = serde_json::to_string_pretty(self).expect("strings and numbers serialise");
        crate::report::inert_json(&text) + "\n"
    }
}
