//! The report as one page that needs no other file.
//!
//! Every name passes through `escape`, and the script never turns text into markup. Without the
//! script the page is still whole, and only cannot be filtered.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use harden_elf::printable;
use harden_gadget_check::inspect::Site;

use super::{Report, VERSION, wording};
use crate::entry::Origin;
use crate::{Entry, Status, Summary, owners};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";
const NO_PACKAGE: &str = "(no package)";
const MOST_BARS: usize = 12;
/// Up to this many listings start open.
const MOST_OPEN: usize = 20;

/// The charts come first and need every finding, so entries that are not clean are kept.
#[derive(Default)]
pub struct Html {
    entries: Vec<Entry>,
}

/// A sequence or a hazard.
struct Row<'a> {
    origin: &'a Origin,
    package: &'a str,
    state: &'static str,
    class: &'static str,
    title: String,
    site: Option<&'a Site>,
}

impl Report for Html {
    fn add(&mut self, _: &mut dyn Write, entry: Entry) -> io::Result<()> {
        if !entry.is_clean() {
            self.entries.push(entry);
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
        let scanned = || self.entries.iter().filter(|e| e.status == Status::Ok);
        let loose = scanned().filter(|entry| entry.origin.package.is_none());
        let owners = owners::of(loose.map(|entry| entry.origin.path.as_str()));
        let rows: Vec<_> = scanned()
            .flat_map(|entry| {
                let origin = &entry.origin;
                let package = origin.package.as_ref().or(owners.get(origin.path.as_str()));
                rows(entry, package.map_or(NO_PACKAGE, String::as_str))
            })
            .collect();

        let verdict = ["Passed", "Failed", "Incomplete"][usize::from(summary.exit_status())];
        writeln!(
            out,
            "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>Gadget audit: {verdict}</title>\n<style>\n{STYLE}</style>\n<body>\n\
             <h1>Gadget audit <span class=\"verdict {verdict}\">{verdict}</span></h1>\n\
             <p id=\"summary\">{}.</p>",
            wording::summary(summary)
        )?;
        self.write_unscanned(out, Status::Error, "Errors")?;
        if !rows.is_empty() {
            writeln!(out, "<div class=\"charts\">")?;
            write_chart(out, "class", rows.iter().map(|row| (row.class, row.state)))?;
            write_chart(out, "package", rows.iter().map(|r| (r.package, r.state)))?;
            writeln!(out, "</div>\n<h2>Findings</h2>")?;
            write_filters(out, &rows)?;
            for row in &rows {
                write_row(out, row, rows.len() <= MOST_OPEN)?;
            }
        }
        self.write_unscanned(out, Status::Skipped, "Skipped")?;
        writeln!(
            out,
            "<footer>harden {VERSION}</footer>\n<script>\n{SCRIPT}</script>\n</body>\n</html>"
        )
    }
}

impl Html {
    fn write_unscanned(&self, out: &mut dyn Write, status: Status, title: &str) -> io::Result<()> {
        let entries: Vec<_> = self.entries.iter().filter(|e| e.status == status).collect();
        if entries.is_empty() {
            return Ok(());
        }
        let open = if status == Status::Error { " open" } else { "" };
        writeln!(
            out,
            "<details class=\"unscanned\" id=\"{}\"{open}><summary>{title} ({})</summary><ul>",
            title.to_lowercase(),
            entries.len()
        )?;
        for entry in entries {
            let reason = escape(entry.reason.as_deref().unwrap_or_default());
            writeln!(
                out,
                "<li><code>{}</code>: {reason}</li>",
                escape(&entry.origin.path)
            )?;
        }
        writeln!(out, "</ul></details>")
    }
}

fn rows<'a>(entry: &'a Entry, package: &'a str) -> impl Iterator<Item = Row<'a>> {
    let origin = &entry.origin;
    let hazards = entry.hazards.iter().map(move |found| {
        let (meaning, fix) = wording::hazard(found.what.kind);
        Row {
            origin,
            package,
            state: if found.baselined {
                "baselined"
            } else {
                "hazard"
            },
            class: found.what.kind.name(),
            title: format!("{meaning} {fix}"),
            site: None,
        }
    });
    hazards.chain(entry.findings.iter().map(move |found| Row {
        origin,
        package,
        state: match (found.what.finding.safe, found.baselined) {
            (true, _) => "safe",
            (false, true) => "baselined",
            (false, false) => "unsafe",
        },
        class: found.what.class.name(),
        title: wording::site(&found.what),
        site: Some(&found.what),
    }))
}

/// A bar for each of the most common values of a field, divided by state.
fn write_chart<'a>(
    out: &mut dyn Write,
    field: &str,
    values: impl Iterator<Item = (&'a str, &'a str)>,
) -> io::Result<()> {
    let mut counts = BTreeMap::<&str, BTreeMap<&str, usize>>::new();
    for (value, state) in values {
        *counts.entry(value).or_default().entry(state).or_default() += 1;
    }
    let mut bars: Vec<_> = (counts.iter())
        .map(|(value, states)| (states.values().sum::<usize>(), value, states))
        .collect();
    bars.sort_by_key(|bar| std::cmp::Reverse(bar.0));
    let longest = bars.first().map_or(1, |bar| bar.0);
    writeln!(out, "<section id=\"by-{field}\"><h2>By {field}</h2>")?;
    for (total, value, states) in bars.iter().take(MOST_BARS) {
        let value = escape(value);
        write!(
            out,
            "<button class=\"bar\" data-field=\"{field}\" value=\"{value}\" title=\"{value}\">\
             <span class=\"name\">{value}</span><span class=\"track\">"
        )?;
        for (state, count) in states.iter().rev() {
            let width = 100.0 * *count as f64 / longest as f64;
            write!(
                out,
                "<span class=\"{state}\" style=\"width:{width:.1}%\" title=\"{count} {state}\"></span>"
            )?;
        }
        writeln!(out, "</span><span class=\"total\">{total}</span></button>")?;
    }
    if bars.len() > MOST_BARS {
        writeln!(
            out,
            "<p class=\"note\">and {} more</p>",
            bars.len() - MOST_BARS
        )?;
    }
    writeln!(out, "</section>")
}

fn write_filters(out: &mut dyn Write, rows: &[Row]) -> io::Result<()> {
    writeln!(
        out,
        "<div id=\"filters\"><label>Search <input id=\"search\" type=\"search\" \
         placeholder=\"path, function or address\"></label>"
    )?;
    let fields: [(&str, BTreeSet<&str>); 3] = [
        ("State", rows.iter().map(|row| row.state).collect()),
        ("Class", rows.iter().map(|row| row.class).collect()),
        ("Package", rows.iter().map(|row| row.package).collect()),
    ];
    for (label, values) in fields {
        let id = label.to_lowercase();
        write!(
            out,
            "<label>{label} <select id=\"{id}\"><option value=\"\">all</option>"
        )?;
        for value in values.into_iter().map(escape) {
            write!(out, "<option value=\"{value}\">{value}</option>")?;
        }
        writeln!(out, "</select></label>")?;
    }
    writeln!(out, "<output id=\"shown\" class=\"note\"></output></div>")
}

fn write_row(out: &mut dyn Write, row: &Row, may_be_open: bool) -> io::Result<()> {
    let Row { state, class, .. } = row;
    let open = if may_be_open && *state == "unsafe" {
        " open"
    } else {
        ""
    };
    write!(
        out,
        "<details class=\"finding\" data-state=\"{state}\" data-class=\"{class}\" \
         data-package=\"{}\"{open}><summary><span class=\"state {state}\">{state}</span> \
         <code class=\"path\">{}</code> <span class=\"title\">{}</span></summary>",
        escape(row.package),
        escape(&row.origin.path),
        escape(&row.title)
    )?;
    write!(out, "<p class=\"note\">Package: {}", escape(row.package))?;
    if let Some(site) = row.site {
        write!(out, ". File offset: {:#x}</p><table>", site.finding.offset)?;
        for line in &site.listing {
            let [before, mut within, after] = wording::split_bytes(line, site);
            if !within.is_empty() {
                within = format!("<mark>{within}</mark>");
            }
            let (vaddr, text) = (line.vaddr, escape(&line.text));
            write!(
                out,
                "<tr><td>{vaddr:x}<td>{before} {within} {after}<td>{text}</tr>"
            )?;
        }
        write!(out, "</table>")?;
    }
    writeln!(out, "</details>")
}

/// Keeps a name from a file as text, in an element or a quoted attribute.
pub fn escape(text: &str) -> String {
    (printable(text).replace('&', "&amp;"))
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}
