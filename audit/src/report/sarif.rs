//! The SARIF 2.1.0 report.
//!
//! Code scanning services raise an alert for every result, whatever its kind. So safe sequences
//! are left out, and those in the baseline are marked as suppressed.

use std::fmt::Write as _;
use std::io::{self, Write};

use harden_elf::printable;
use harden_gadget_check::Kind;
use harden_gadget_check::SEQUENCE_LENGTH;
use harden_gadget_check::inspect::{Hazard, HazardKind, Site};
use serde_json::{Value, json};

use super::{Elements, Report, VERSION, to_json, wording};
use crate::entry::{Judged, Origin, rule_of};
use crate::{Entry, Status, Summary};

const SCHEMA: &str =
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";
const FINGERPRINT: &str = "harden/v1";

pub struct Sarif {
    has_baseline: bool,
    results: Elements,
    notifications: Vec<Value>,
}

impl Sarif {
    pub fn new(has_baseline: bool) -> Self {
        Self {
            has_baseline,
            results: Elements::default(),
            notifications: Vec::new(),
        }
    }

    fn result<T>(&self, rule: &str, text: &str, origin: &Origin, found: &Judged<T>) -> Value {
        let mut result = json!({
            "ruleId": rule,
            "level": "error",
            "message": message(origin, text),
            "locations": [location(origin)],
            "fingerprints": {FINGERPRINT: found.fingerprint},
            "partialFingerprints": {FINGERPRINT: found.fingerprint},
            "properties": {"path": origin.path},
        });
        if self.has_baseline {
            result["baselineState"] = json!(if found.baselined { "unchanged" } else { "new" });
            let suppression = found.baselined.then(|| json!({"kind": "external"}));
            result["suppressions"] = Value::from_iter(suppression);
        }
        result
    }

    fn sequence(&self, origin: &Origin, found: &Judged<Site>) -> Value {
        let site = &found.what;
        let mut result = self.result(found.rule(), &wording::site(site), origin, found);
        result["properties"]["class"] = json!(site.class);
        result["properties"]["listing"] = json!(wording::listing(site));
        let location = &mut result["locations"][0];
        let physical = &mut location["physicalLocation"];
        physical["address"] = json!({"absoluteAddress": site.finding.vaddr});
        // An offset in a member says nothing about the archive that the location names.
        if origin.on_disk == origin.path.len() {
            physical["region"] =
                json!({"byteOffset": site.finding.offset, "byteLength": SEQUENCE_LENGTH});
        }
        if let Some(name) = &site.function {
            location["logicalLocations"] = json!([{"name": name}]);
        }
        result
    }

    fn hazard(&self, origin: &Origin, found: &Judged<Hazard>) -> Value {
        let kind = found.what.kind;
        self.result(kind.name(), wording::hazard(kind).0, origin, found)
    }
}

impl Report for Sarif {
    fn start(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let tool = json!({"driver": {"name": "harden", "version": VERSION, "rules": rules()}});
        write!(
            out,
            r#"{{"$schema":"{SCHEMA}","version":"2.1.0","runs":[{{"tool":{tool},"results":["#
        )
    }

    fn add(&mut self, out: &mut dyn Write, entry: Entry) -> io::Result<()> {
        let origin = &entry.origin;
        if let Some(reason) = entry
            .reason
            .as_ref()
            .filter(|_| entry.status == Status::Error)
        {
            self.notifications.push(json!({
                "level": "error",
                "message": message(origin, reason),
                "locations": [location(origin)],
            }));
        }
        for found in entry.findings.iter().filter(|f| !f.what.finding.safe) {
            let result = self.sequence(origin, found);
            self.results.add(out, &result)?;
        }
        for found in &entry.hazards {
            let result = self.hazard(origin, found);
            self.results.add(out, &result)?;
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
        let invocation = to_json(&json!({
            "executionSuccessful": summary.errors == 0,
            "exitCode": summary.exit_status(),
            "toolExecutionNotifications": self.notifications,
            "properties": {"summary": summary},
        }))?;
        writeln!(out, "\n],\"invocations\":[{invocation}]}}]}}")
    }
}

fn rules() -> Vec<Value> {
    let rule = |id: &str, meaning: &str, fix: &str| {
        json!({
            "id": id,
            "shortDescription": {"text": meaning},
            "fullDescription": {"text": format!("{meaning} {fix}")},
            "help": {"text": fix},
            "defaultConfiguration": {"level": "error"},
            "properties": {"tags": ["security"]},
        })
    };
    let sequences = [Kind::Wrpkru, Kind::Xrstor].map(|kind| {
        let meaning = format!("A jump to this {kind} sequence can open every protection key.");
        rule(rule_of(kind), &meaning, wording::SEQUENCE_FIX)
    });
    let hazards = HazardKind::ALL.map(|kind| {
        let (meaning, fix) = wording::hazard(kind);
        rule(kind.name(), meaning, fix)
    });
    sequences.into_iter().chain(hazards).collect()
}

/// In a message, brackets would make a link and braces a placeholder.
fn message(origin: &Origin, text: &str) -> Value {
    let mut plain = String::new();
    for character in printable(&format!("{}: {text}", origin.path)).chars() {
        match character {
            '[' | ']' | '\\' => plain.push('\\'),
            '{' | '}' => plain.push(character),
            _ => {}
        }
        plain.push(character);
    }
    json!({"text": plain})
}

/// The file on disk, which for a member is its archive.
fn location(origin: &Origin) -> Value {
    let path = origin.path[..origin.on_disk].trim_start_matches("./");
    let mut uri = String::from(if path.starts_with('/') { "file://" } else { "" });
    for byte in path.bytes() {
        if byte.is_ascii_alphanumeric() || b"-._~/".contains(&byte) {
            uri.push(byte.into());
        } else {
            let _ = write!(uri, "%{byte:02X}");
        }
    }
    json!({"physicalLocation": {"artifactLocation": {"uri": uri}}})
}
