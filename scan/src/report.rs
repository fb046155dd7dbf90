//! Sorts the copies in a snapshot into exposed and protected. Holds no byte of a secret.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::needles::WORD;
use crate::process::Snapshot;
use crate::search::{Hit, Index};
use crate::secrets::Secrets;

/// The result of a scan. All its text is safe to print.
#[derive(Debug, Serialize)]
pub struct Report {
    pub schema: u32,
    pub pid: i32,
    pub command: String,
    pub exposed: usize,
    pub protected: usize,
    /// Exposed rows come first.
    pub rows: Vec<Row>,
    pub threads: Vec<ThreadSummary>,
    pub secrets: Vec<SecretSummary>,
    pub scanned_bytes: usize,
    pub warnings: Vec<String>,
}

/// The copies of one form of one secret in one kind of place.
#[derive(Debug, Serialize)]
pub struct Row {
    pub secret: String,
    pub form: String,
    /// A mapping's name, `anonymous` or `registers`.
    pub place: String,
    /// The mapping's key; none for registers.
    pub protection_key: Option<u8>,
    pub protected: bool,
    pub copies: usize,
    pub locations: Vec<Location>,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Location {
    Memory {
        address: u64,
        length: usize,
    },
    Register {
        tid: i32,
        register: String,
        length: usize,
    },
}

#[derive(Debug, Serialize)]
pub struct ThreadSummary {
    pub tid: i32,
    /// The keys, other than 0, whose memory this thread could read when it was paused.
    pub open_keys: Vec<u8>,
}

/// What an input was taken to be.
#[derive(Clone, Debug, Serialize)]
pub struct SecretSummary {
    pub name: String,
    pub kind: String,
}

/// The fields that tell rows apart, in the order that rows are listed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RowKey<'a> {
    protected: bool,
    input: usize,
    form: String,
    place: &'a str,
    protection_key: Option<u8>,
}

impl Report {
    pub(crate) fn new(snapshot: &Snapshot, secrets: &Secrets, min_length: usize) -> Self {
        let rows: Vec<Row> = locate(snapshot, &Index::new(&secrets.needles), min_length)
            .into_iter()
            .map(|(key, locations)| Row {
                secret: secrets.summaries[key.input].name.clone(),
                form: key.form,
                place: key.place.into(),
                protection_key: key.protection_key,
                protected: key.protected,
                copies: locations.len(),
                locations,
            })
            .collect();
        let total = |protected| {
            let rows = rows.iter().filter(|row| row.protected == protected);
            rows.map(|row| row.copies).sum()
        };
        let mut warnings = [&snapshot.warnings[..], &secrets.warnings].concat();
        if rows.is_empty() {
            warnings.push(
                "no copy at all was found; check that this process uses these secrets".into(),
            );
        }
        let threads = snapshot.threads.iter().map(|thread| ThreadSummary {
            tid: thread.tid,
            open_keys: thread.open_keys.clone(),
        });
        Self {
            schema: 1,
            pid: snapshot.pid,
            command: snapshot.command.clone(),
            exposed: total(false),
            protected: total(true),
            rows,
            threads: threads.collect(),
            secrets: secrets.summaries.clone(),
            scanned_bytes: snapshot
                .regions
                .iter()
                .map(|region| region.bytes.len())
                .sum(),
            warnings,
        }
    }
}

fn locate<'a>(
    snapshot: &'a Snapshot,
    index: &Index,
    min_length: usize,
) -> BTreeMap<RowKey<'a>, Vec<Location>> {
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    let mut record = |copy: &Hit, place, protection_key, protected, location| {
        let key = RowKey {
            protected,
            input: copy.needle.input,
            form: copy.needle.form.to_string(),
            place,
            protection_key,
        };
        rows.entry(key).or_default().push(location);
    };
    for region in &snapshot.regions {
        for copy in index.copies(&region.bytes, min_length) {
            let location = Location::Memory {
                address: region.address + copy.range.start as u64,
                length: copy.range.len(),
            };
            let key = region.protection_key;
            let protected = key != 0 || region.closed;
            record(&copy, region.name.as_str(), Some(key), protected, location);
        }
    }
    for thread in &snapshot.threads {
        let in_domain = thread
            .open_keys
            .iter()
            .any(|key| snapshot.keys_in_use.contains(key));
        for register in &thread.registers {
            // A general register holds one word, so one word has to count.
            for copy in index.copies(&register.bytes, WORD) {
                let location = Location::Register {
                    tid: thread.tid,
                    register: register.name.clone(),
                    length: copy.range.len(),
                };
                record(&copy, "registers", None, in_domain, location);
            }
        }
    }
    rows
}
