//! Presents a log of violations, for someone to decide whether the next build should allow them.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use harden_analysis::violations::{Loan, Location, Log, Violation};
use harden_analysis::{digest, shown};
use harden_elf::{Image, Vaddr, printable};
use serde_json::json;

use crate::output::{self, Format};
use crate::report::Names;

/// The stock files, by their names in the log. They are found if the log lies where it does by
/// default, beside its output, and they are still the same.
fn stock_files(log: &Path) -> Vec<(String, Image)> {
    let Ok(report) = crate::bundle::report(&log.with_extension("libs")) else {
        return Vec::new();
    };
    let open = |(name, path, sha256): (&str, &Path, &str)| {
        let image = Image::open(path).ok()?;
        (digest(image.bytes()) == sha256).then(|| (name.to_owned(), image))
    };
    report.sources().filter_map(open).collect()
}

fn describe(Location(file, at): &Location, names: &[(&str, Names)]) -> String {
    let own = names.iter().find(|(name, _)| name == file);
    let near = own.and_then(|(_, names)| names.near(Vaddr(*at)));
    let file = if file.is_empty() { "the input" } else { file };
    printable(format!("{file}+{at:#x}  {}", near.unwrap_or_default()).trim_end())
}

fn write_violation(
    out: &mut dyn Write,
    violation: &Violation,
    names: &[(&str, Names)],
) -> io::Result<()> {
    writeln!(
        out,
        "\n{} the {} of the {} domain; {}",
        if violation.wrote { "Wrote to" } else { "Read" },
        printable(if violation.mapping {
            "mappings"
        } else {
            &violation.memory
        }),
        violation.domain.name(),
        if violation.admitted {
            "a rule for unseen paths allows it"
        } else {
            "it would abort"
        }
    )?;
    for (depth, call) in violation.calls.iter().enumerate() {
        let role = if depth == 0 { "at" } else { "called by" };
        writeln!(out, "  {role:<11}{}", describe(call, names))?;
    }
    if let Some(object) = &violation.object {
        let site = describe(&object.site, names);
        writeln!(
            out,
            "  object     byte {} of {}, allocated at {site}",
            object.offset, object.size
        )?;
    }
    Ok(())
}

fn write_loan(out: &mut dyn Write, loan: &Loan, names: &[(&str, Names)]) -> io::Result<()> {
    let (memory, role) = match loan.memory.as_str() {
        "heap" => ("heap", "made by"),
        "stack" => ("stack", "frame of"),
        _ => ("memory", ""),
    };
    let verb = if loan.wrote { "wrote to" } else { "read" };
    writeln!(
        out,
        "\nThe sandbox {verb} the program's {memory}; it would abort"
    )?;
    for (depth, call) in loan.calls.iter().enumerate() {
        let role = ["at", role].get(depth).copied().unwrap_or("called by");
        writeln!(out, "  {role:<11}{}", describe(call, names))?;
    }
    Ok(())
}

pub fn show(path: &Path, log: &Log, format: Format) -> Result<()> {
    let result = json!({"schema": 1, "kind": "violations", "violations": log.violations, "sandbox": log.loans, "heap": log.heap});
    output::print(format, &result, |out| {
        let (count, path_shown) = (
            log.violations.len() + log.loans.len() + log.heap.len(),
            shown(path),
        );
        let admitted = log.violations.iter().filter(|v| v.admitted).count();
        if count == 0 {
            return writeln!(out, "{path_shown}: no violations");
        }
        writeln!(
            out,
            "{path_shown}: {} would abort, and {admitted} pass by a rule",
            count - admitted
        )?;
        let files = stock_files(path);
        let names: Vec<_> = files
            .iter()
            .map(|(name, image)| (name.as_str(), Names::of(image)))
            .collect();
        (log.violations.iter())
            .try_for_each(|violation| write_violation(out, violation, &names))?;
        (log.loans.iter()).try_for_each(|loan| write_loan(out, loan, &names))?;
        for error in &log.heap {
            let at = describe(&error.calls[0], &names);
            let kind = printable(&error.error);
            writeln!(
                out,
                "\nThe keyed heap found a bug, which no profile allows: {kind}\n  at         {at}"
            )?;
        }
        writeln!(
            out,
            "\n--profile with this log allows each of these. Delete the line of any that is a bug."
        )
    })
}
