//! A report for people. Every name in it came from a file, and is printed as text.

use std::io::{self, Write};
use std::path::Path;

use harden_analysis::plan::Reason;
use harden_analysis::shown;
use harden_elf::printable;

use super::{Allocation, Library, Report};

impl Report {
    pub fn warning_lines(&self) -> impl Iterator<Item = String> {
        self.warnings.iter().map(|warning| {
            let (file, text) = (&warning.file, &warning.text);
            printable(&match &warning.imports[..] {
                [] => format!("{file}: {text}"),
                imports => format!("{file} imports {}: {text}", imports.join(", ")),
            })
        })
    }

    fn protected_sites(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations.iter().filter(|a| a.protected_chains > 0)
    }

    /// What the main command prints.
    pub fn write_summary(&self, out: &mut dyn Write, output: &Path) -> io::Result<()> {
        let output = shown(output);
        let sonames: Vec<String> = self
            .libraries
            .iter()
            .map(|l| printable(&l.soname))
            .collect();
        writeln!(out, "Wrote {output} and {output}.libs/")?;
        writeln!(
            out,
            "Domain {}: {}; {} gates, {} protected allocation sites; stray sequences removed: {}",
            printable(&self.domain),
            sonames.join(", "),
            self.libraries.iter().map(|l| l.gates).sum::<usize>(),
            self.protected_sites().count(),
            self.removed_sequences.len()
        )
    }

    /// What `show` prints.
    pub fn write_details(&self, out: &mut dyn Write) -> io::Result<()> {
        let (input, domain) = (printable(&self.input.path), printable(&self.domain));
        if self.kind == "output" {
            let version = printable(&self.harden_version);
            writeln!(
                out,
                "Hardened from {input} by harden {version}, with the domain {domain}."
            )?;
        } else {
            writeln!(out, "{input} would be protected with the domain {domain}.")?;
        }
        for library in &self.libraries {
            write_library(out, library)?;
        }

        writeln!(
            out,
            "\nProtected allocation sites ({})",
            self.protected_sites().count()
        )?;
        for site in self.protected_sites() {
            let callers = match site.always {
                true => "any caller".to_owned(),
                false => chains(site.protected_chains),
            };
            write_site(out, site, &callers)?;
        }
        if self.stream_buffers {
            writeln!(
                out,
                "  and the buffer of each file that the libraries open for reading"
            )?;
        }
        let mut left = self
            .allocations
            .iter()
            .filter(|a| a.unprotected_chains > 0)
            .peekable();
        if left.peek().is_some() {
            writeln!(
                out,
                "\nLeft in ordinary memory, because a program reads them or a peer fills them"
            )?;
        }
        for site in left {
            write_site(out, site, &chains(site.unprotected_chains))?;
        }

        if !self.removed_sequences.is_empty() {
            writeln!(out, "\nRemoved sequences")?;
        }
        for fix in &self.removed_sequences {
            let line = format!(
                "{}+{:#x}: {} ({}): {}",
                fix.file, fix.vaddr, fix.kind, fix.class, fix.remedy
            );
            writeln!(out, "  {}", printable(&line))?;
        }
        if !self.warnings.is_empty() {
            writeln!(out, "\nWarnings")?;
        }
        self.warning_lines()
            .try_for_each(|line| writeln!(out, "  {line}"))
    }
}

fn chains(count: usize) -> String {
    format!("{count} call chain{}", if count == 1 { "" } else { "s" })
}

fn write_library(out: &mut dyn Write, library: &Library) -> io::Result<()> {
    let Library {
        functions,
        functions_seen,
        gates,
        gates_seen,
        ..
    } = library;
    writeln!(
        out,
        "\n{} from {}",
        printable(&library.soname),
        printable(&library.source.path)
    )?;
    writeln!(
        out,
        "  functions  {functions}, all inside the domain; {} never seen in the trace",
        functions.saturating_sub(*functions_seen)
    )?;
    writeln!(
        out,
        "  gates      {gates}; {} inferred from the code alone",
        gates.saturating_sub(*gates_seen)
    )?;
    writeln!(
        out,
        "  secrets    {} loads, {} stores, {} functions' frames, {} pages of globals",
        library.secret_loads,
        library.secret_stores,
        library.functions_with_secret_frames,
        library.protected_global_pages
    )
}

fn write_site(out: &mut dyn Write, site: &Allocation, callers: &str) -> io::Result<()> {
    let why = match (site.reason, site.long_term, site.connection) {
        (Reason::HeldSecrets, true, true) => "held both kinds of secret",
        (Reason::HeldSecrets, true, false) => "held long-term secrets",
        (Reason::HeldSecrets, ..) => "held connection secrets",
        (Reason::Wiped, ..) => "inferred: wiped",
        (Reason::SecureHeap, ..) => "inferred: secure heap",
        (Reason::SecureHeapUnseen, ..) => "never seen: secure heap",
    };
    let place = printable(&format!("{}+{:#x}", site.library, site.vaddr));
    let near = printable(site.near.as_deref().unwrap_or_default());
    let line = format!("  {place:<24} {why:<25} {callers:<15} {near}");
    writeln!(out, "{}", line.trim_end())
}
