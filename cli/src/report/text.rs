//! A report for people. Every name in it came from a file, and is printed as text.

use std::io::{self, Write};
use std::path::Path;

use harden_analysis::shown;
use harden_elf::printable;

use super::wording::{callers_of, chains, why_protected};
use super::{Allocation, Keyed, Library, Report, Sandbox, Table};

impl Report {
    fn write_heap_options(&self, out: &mut dyn Write) -> io::Result<()> {
        let sandbox = self.sandbox.iter().map(Sandbox::summary);
        let mut lines = sandbox.chain(self.keyed_heap.iter().map(Keyed::summary));
        lines.try_for_each(|line| writeln!(out, "{}", printable(&line)))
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
        if let Some(summary) = self.program.summary() {
            writeln!(out, "{summary}")?;
        }
        if let Some(mask) = &self.mask {
            writeln!(out, "{}", mask.summary())?;
        }
        self.write_heap_options(out)?;
        if let Some(mode) = self.mode_text() {
            writeln!(out, "{mode}")?;
        }
        if self.libraries.is_empty() {
            return Ok(());
        }
        writeln!(
            out,
            "Model {}: {}; {} gates into them and {} inside, {} protected allocation sites; stray sequences removed: {}",
            printable(&self.models.join(", ")),
            sonames.join(", "),
            self.libraries.iter().map(|l| l.gates).sum::<usize>(),
            self.domains.inner_gates.len(),
            self.protected_sites().count(),
            self.removed_sequences.len()
        )
    }

    fn write_domains(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "\nCode that runs with each domain open")?;
        let heads = ["domain", "along", "functions", "memory instructions"].map(String::from);
        for [domain, along, functions, memory] in [heads].into_iter().chain(self.share_rows()) {
            writeln!(out, "  {domain:<12}{along:<18}{functions:<16}{memory}")?;
        }
        writeln!(
            out,
            "\nMay reach long-term secrets outside a gate, by the rules for unseen paths"
        )?;
        for [count, rule] in self.rule_rows() {
            writeln!(out, "  {count:>6} {rule}")?;
        }
        if !self.domains.open_callbacks.is_empty() {
            writeln!(
                out,
                "\nCallbacks that handle long-term secrets are called from"
            )?;
        }
        for caller in &self.domains.open_callbacks {
            write_line(out, &format!("{:<24} {}", caller.address(), caller.name()))?;
        }
        Ok(())
    }

    fn write_inner_gates(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(
            out,
            "\nGates inside the code ({})",
            self.domains.inner_gates.len()
        )?;
        self.domains.inner_gates.iter().try_for_each(|gate| {
            let (place, effect, why) = (gate.at.address(), gate.effect(), gate.why());
            write_line(
                out,
                &format!("{place:<24} {effect:<31} {why:<25} {}", gate.route()),
            )
        })
    }

    fn write_libraries(&self, out: &mut dyn Write) -> io::Result<()> {
        self.write_domains(out)?;
        for library in &self.libraries {
            write_library(out, library)?;
        }
        self.write_inner_gates(out)?;

        writeln!(
            out,
            "\nProtected allocation sites ({})",
            self.protected_sites().count()
        )?;
        for site in self.protected_sites() {
            write_site(out, site, &callers_of(site))?;
        }
        if self.stream_buffers {
            writeln!(
                out,
                "  and the buffer of each file that the libraries open for reading"
            )?;
        }
        let shared = self
            .allocations
            .iter()
            .filter(|a| a.chains_left_in_connection > 0);
        for (index, site) in shared.enumerate() {
            if index == 0 {
                writeln!(
                    out,
                    "\nLeft in the connection domain, because a protocol library touches them"
                )?;
            }
            write_site(out, site, &chains(site.chains_left_in_connection))?;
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
        Ok(())
    }

    /// What `show` prints.
    pub fn write_details(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{}", self.headline())?;
        if !self.options.is_empty() {
            writeln!(out, "Options: {}", printable(&self.options.join(" ")))?;
        }
        if let Some(mask) = &self.mask {
            writeln!(out, "{}", printable(&mask.summary()))?;
        }
        self.write_heap_options(out)?;
        for Table { title, rows, .. } in self.tables() {
            writeln!(out, "\n{title} ({})", rows.len())?;
            for [kind, state, place] in rows {
                write_line(out, &format!("{kind:<24} {state:<21} {place}"))?;
            }
        }
        if !self.libraries.is_empty() {
            self.write_libraries(out)?;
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
        "  functions  {functions}, all behind gates; {} never seen in the trace",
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

fn write_line(out: &mut dyn Write, line: &str) -> io::Result<()> {
    writeln!(out, "  {}", printable(line.trim_end()))
}

fn write_site(out: &mut dyn Write, site: &Allocation, callers: &str) -> io::Result<()> {
    let place = format!("{}+{:#x}", site.library, site.vaddr);
    let (heap, why) = (site.heap.name(), why_protected(site));
    let near = site.near.as_deref().unwrap_or_default();
    write_line(
        out,
        &format!("{place:<24} {heap:<10} {why:<25} {callers:<15} {near}"),
    )
}
