//! The words and the listing layout that the reports share.

use harden_gadget_check::inspect::{Class, HazardKind, Line, Site};
use harden_gadget_check::{Proof, SEQUENCE_LENGTH};

use crate::Summary;

pub(super) fn class(class: Class) -> &'static str {
    match class {
        Class::Instruction => "a real instruction",
        Class::SpansInstructions => "spans instructions",
        Class::Immediate => "in an immediate",
        Class::Displacement => "in a displacement",
        Class::ModrmSib => "in a ModRM or SIB byte",
        Class::Data => "in data",
        Class::Padding => "in padding",
        Class::Unknown => "in bytes of unknown use",
    }
}

pub(super) fn proof(proof: Proof) -> &'static str {
    match proof {
        Proof::Harden(_) => "a harden gate",
        Proof::Erim => "an ERIM gate",
        Proof::GuardedXrstor => "guarded",
    }
}

/// Such as "WRPKRU at 0x1234, spans instructions, in sm3_compress". Not yet safe to print.
pub(super) fn site(site: &Site) -> String {
    let (kind, vaddr) = (site.finding.kind, site.finding.vaddr);
    let what = site.proof.map_or(class(site.class), proof);
    match site.function.as_ref().or(site.section.as_ref()) {
        Some(place) => format!("{kind} at {vaddr:#x}, {what}, in {place}"),
        None => format!("{kind} at {vaddr:#x}, {what}"),
    }
}

pub(super) const SEQUENCE_FIX: &str = "Remove it with `harden degadget`.";

/// What the hazard means, and the fix.
pub(super) fn hazard(kind: HazardKind) -> (&'static str, &'static str) {
    match kind {
        HazardKind::ExecutableStack => (
            "The stack is executable, so bytes that no scan has seen can run.",
            "Link with -z noexecstack.",
        ),
        HazardKind::WritableCode => (
            "Code is writable, so it can change after the scan.",
            "Keep writable and executable memory apart.",
        ),
        HazardKind::TextRelocations => (
            "Text relocations let the loader change code after the scan.",
            "Compile with -fPIC, and link with -z text.",
        ),
    }
}

/// A line's bytes in hexadecimal: those before the sequence, in it, and after it.
pub(super) fn split_bytes(line: &Line, site: &Site) -> [String; 3] {
    let index = |vaddr: u64| (vaddr.saturating_sub(line.vaddr) as usize).min(line.bytes.len());
    let vaddr = site.finding.vaddr;
    let (start, end) = (index(vaddr), index(vaddr + SEQUENCE_LENGTH as u64));
    let bytes = &line.bytes;
    [&bytes[..start], &bytes[start..end], &bytes[end..]].map(|part| {
        let pairs: Vec<_> = part.iter().map(|byte| format!("{byte:02x}")).collect();
        pairs.join(" ")
    })
}

/// A listing in plain text, with the sequence in brackets.
pub(super) fn listing(site: &Site) -> Vec<String> {
    let bytes = |line| {
        let [before, within, after] = split_bytes(line, site);
        match (before.is_empty(), within.is_empty()) {
            (_, true) => format!(" {before}{after}"),
            (true, false) => format!("[{within}]{after}"),
            (false, false) => format!(" {before}[{within}]{after}"),
        }
    };
    let column: Vec<_> = site.listing.iter().map(bytes).collect();
    let width = column.iter().map(String::len).max().unwrap_or(0);
    let lines = site.listing.iter().zip(&column).map(|(line, bytes)| {
        let text = format!("{:8x} {bytes:width$}  {}", line.vaddr, line.text);
        text.trim_end().to_owned()
    });
    lines.collect()
}

pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(super) fn summary(summary: &Summary) -> String {
    let optional = [
        (summary.hazards, count(summary.hazards, "hazard")),
        (summary.safe, format!("{} safe", summary.safe)),
        (
            summary.baselined,
            format!("{} in the baseline", summary.baselined),
        ),
        (
            summary.absent,
            format!("{} gone since the baseline", summary.absent),
        ),
        (summary.skipped, count(summary.skipped, "file") + " skipped"),
        (summary.errors, count(summary.errors, "error")),
    ];
    let mut text = format!(
        "{} scanned: {}",
        count(summary.scanned, "file"),
        count(summary.r#unsafe, "unsafe sequence")
    );
    for (_, part) in optional.iter().filter(|(number, _)| *number > 0) {
        text += ", ";
        text += part;
    }
    text
}
