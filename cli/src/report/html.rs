//! A report as one page that loads nothing else and runs no script.

use std::fmt::{self, Write};

use harden_audit::report::escape;

use super::domains::{Colour, Map};
use super::wording::{callers_of, why_protected};
use super::{Report, Table};

const STYLE: &str = include_str!("page.css");
const COLOURS: [(Colour, &str, &str); 5] = [
    (
        Colour::LongTerm,
        "long-term",
        "Long-term domain, on traced calls",
    ),
    (
        Colour::LongTermReachable,
        "reachable",
        "Long-term domain, on calls never seen",
    ),
    (Colour::Connection, "connection", "Connection domain"),
    (Colour::NeverSeen, "unseen", "Connection domain, never seen"),
    (Colour::Outside, "outside", "Outside the domains"),
];

/// Each row of a map stands for this many bytes, unless that would take too many rows.
const ROW_BYTES: u64 = 128 << 10;
const MOST_ROWS: u64 = 32;

fn table<const N: usize>(
    out: &mut String,
    heads: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> fmt::Result {
    out.push_str("<table><thead><tr>");
    heads
        .iter()
        .try_for_each(|head| write!(out, "<th>{head}</th>"))?;
    out.push_str("</tr></thead><tbody>\n");
    for row in rows {
        out.push_str("<tr>");
        row.iter()
            .try_for_each(|cell| write!(out, "<td>{}</td>", escape(cell)))?;
        out.push_str("</tr>\n");
    }
    writeln!(out, "</tbody></table>")
}

fn folded(
    out: &mut String,
    title: &str,
    body: impl FnOnce(&mut String) -> fmt::Result,
) -> fmt::Result {
    write!(out, "<details><summary>{}</summary>", escape(title))?;
    body(out)?;
    writeln!(out, "</details>")
}

fn draw(out: &mut String, map: &Map) -> fmt::Result {
    let first = map.ranges.iter().map(|range| range.0).min().unwrap_or(0);
    let size = map
        .ranges
        .iter()
        .map(|range| range.1.saturating_sub(first))
        .max()
        .unwrap_or(0);
    let row_bytes = ROW_BYTES.max(size.div_ceil(MOST_ROWS)).min(size.max(1));
    let (name, rows) = (escape(&map.file), size.div_ceil(row_bytes));
    writeln!(
        out,
        "<h3>{name} <small>{} KB of code from {first:#x}</small></h3>",
        size >> 10
    )?;
    write!(
        out,
        "<svg role=\"img\" aria-label=\"Map of {name}\" height=\"{}\" viewBox=\"0 0 {row_bytes} {rows}\" \
         preserveAspectRatio=\"none\">",
        rows * 14
    )?;
    for &(start, end, colour) in &map.ranges {
        let (_, class, meaning) = COLOURS
            .iter()
            .find(|known| known.0 == colour)
            .ok_or(fmt::Error)?;
        let (mut at, last) = (start - first, end.saturating_sub(first));
        while at < last {
            let (row, x) = (at / row_bytes, at % row_bytes);
            let width = (last - at).min(row_bytes - x);
            writeln!(
                out,
                "<rect class=\"{class}\" x=\"{x}\" y=\"{row}\" width=\"{width}\" height=\".86\">\
                 <title>{start:#x} to {end:#x}: {meaning}</title></rect>"
            )?;
            at += width;
        }
    }
    writeln!(out, "</svg>")
}

impl Report {
    pub fn to_html(&self) -> Result<String, fmt::Error> {
        let mut page = String::new();
        let out = &mut page;
        let input = escape(&self.input.path);
        writeln!(
            out,
            "<!doctype html><html lang=\"en\"><meta charset=\"utf-8\">\
             <meta http-equiv=\"Content-Security-Policy\" \
             content=\"default-src 'none'; style-src 'unsafe-inline'\">\
             <meta name=\"viewport\" content=\"width=device-width\">\
             <title>harden: {input}</title><style>{STYLE}</style><h1>{input}</h1>"
        )?;
        writeln!(out, "<p>{}</p>", escape(&self.headline()))?;
        if let Some(mask) = &self.mask {
            writeln!(out, "<p>{}</p>", escape(&mask.summary()))?;
        }
        for warning in self.warning_lines() {
            writeln!(out, "<p class=\"warning\">{}</p>", escape(&warning))?;
        }
        for Table { title, heads, rows } in self.tables() {
            writeln!(out, "<h2>{}</h2>", escape(title))?;
            table(out, heads, rows)?;
        }
        self.add_shares(out)?;
        out.push_str("<h2>Map</h2><ul class=\"legend\">");
        for (_, class, meaning) in COLOURS {
            write!(out, "<li><i class=\"{class}\"></i>{meaning}</li>")?;
        }
        out.push_str("</ul>");
        self.domains.map.iter().try_for_each(|map| draw(out, map))?;
        self.add_unseen(out)?;
        self.add_gates(out)?;
        self.add_allocations(out)?;
        Ok(page + "</html>\n")
    }

    fn add_shares(&self, out: &mut String) -> fmt::Result {
        out.push_str("<h2>Code that runs with each domain open</h2>");
        table(
            out,
            ["Domain", "Along", "Functions", "Memory instructions"],
            self.share_rows(),
        )
    }

    fn add_unseen(&self, out: &mut String) -> fmt::Result {
        out.push_str("<h2>Never seen</h2>");
        let libraries = self.libraries.iter().map(|library| {
            let of = |seen: usize, all: usize| format!("{} of {all}", all.saturating_sub(seen));
            [
                library.soname.clone(),
                of(library.functions_seen, library.functions),
                of(library.gates_seen, library.gates),
            ]
        });
        table(out, ["Library", "Functions", "Ways in"], libraries)?;
        table(
            out,
            ["Count", "May reach long-term secrets outside a gate"],
            self.rule_rows(),
        )
    }

    fn add_gates(&self, out: &mut String) -> fmt::Result {
        out.push_str("<h2>Gates</h2>");
        let inner = &self.domains.inner_gates;
        folded(out, &format!("{} inside the code", inner.len()), |out| {
            let rows = inner.iter().map(|gate| {
                [
                    gate.at.address(),
                    gate.effect(),
                    gate.why().to_owned(),
                    gate.route(),
                ]
            });
            table(out, ["Place", "Effect", "Reason", "Near"], rows)
        })?;
        for library in &self.libraries {
            for (reason, entries) in &library.entries {
                let title = format!(
                    "{} into {}: {}",
                    entries.len(),
                    library.soname,
                    reason.replace('_', " ")
                );
                let addresses: Vec<String> = entries.iter().map(|at| format!("{at:#x}")).collect();
                folded(out, &title, |out| {
                    write!(out, "<p><code>{}</code></p>", addresses.join(" "))
                })?;
            }
        }
        Ok(())
    }

    fn add_allocations(&self, out: &mut String) -> fmt::Result {
        out.push_str("<h2>Allocations</h2>");
        folded(out, &format!("{} sites", self.allocations.len()), |out| {
            let rows = self.allocations.iter().map(|site| {
                [
                    format!("{}+{:#x}", site.library, site.vaddr),
                    site.heap.name().to_owned(),
                    why_protected(site).to_owned(),
                    callers_of(site),
                    site.unprotected_chains.to_string(),
                    site.near.clone().unwrap_or_default(),
                ]
            });
            table(
                out,
                [
                    "Site",
                    "Heap",
                    "Reason",
                    "Protected for",
                    "Chains left ordinary",
                    "Near",
                ],
                rows,
            )
        })
    }
}
