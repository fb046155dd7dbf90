//! The report for a terminal. Clean files are only counted.

use std::io::{self, Write};

use harden_elf::printable;

use super::{Report, wording};
use crate::{Entry, Status, Summary};

#[derive(Default)]
pub struct Text {
    has_entries: bool,
}

impl Report for Text {
    fn add(&mut self, out: &mut dyn Write, entry: Entry) -> io::Result<()> {
        if entry.is_clean() {
            return Ok(());
        }
        self.has_entries = true;
        writeln!(out, "{}", printable(&entry.origin.path))?;
        let mut say = |label: &str, text: &str| writeln!(out, "  {label:9} {}", printable(text));
        if let Some(reason) = &entry.reason {
            let is_error = entry.status == Status::Error;
            say(if is_error { "error" } else { "skipped" }, reason)?;
        }
        for hazard in &entry.hazards {
            let (meaning, fix) = wording::hazard(hazard.what.kind);
            let label = if hazard.baselined {
                "baselined"
            } else {
                "hazard"
            };
            let place = hazard.what.vaddr.map(|vaddr| format!(" at {vaddr:#x}"));
            let (kind, place) = (hazard.what.kind.name(), place.unwrap_or_default());
            say(label, &format!("{kind}{place}. {meaning} {fix}"))?;
        }
        for found in &entry.findings {
            let title = wording::site(&found.what);
            if found.what.finding.safe {
                say("safe", &title)?;
            } else if found.baselined {
                say("baselined", &title)?;
            } else {
                say("unsafe", &title)?;
                for line in wording::listing(&found.what) {
                    say("", &line)?;
                }
            }
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
        let gap = if self.has_entries { "\n" } else { "" };
        writeln!(out, "{gap}{}", wording::summary(summary))
    }
}
