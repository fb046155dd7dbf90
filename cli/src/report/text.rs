//! A report for people. Every name in it came from a file, and is printed as text.

use std::io::{self, Write};
use std::path::Path;

use harden_analysis::plan::Reason;
use harden_analysis::shown;
use harden_elf::printable;

use super::{Allocation, Keyed, Library, Masking, Report, Sandbox, Table};

const FALLBACK: &str = "Without protection keys it uses page permissions: while any thread is \
                        inside a domain, that domain is open to all threads";

const LOCKDOWN: &str = "It is locked down: the system calls that bypass protection keys fail, in it \
                        and in every program that it starts";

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

    fn mode_text(&self) -> Option<String> {
        if self.lockdown {
            return Some(LOCKDOWN.to_owned());
        }
        let more = match self.sandbox {
            Some(_) => ", and nothing is closed to the sandbox once there is a second thread",
            None => "",
        };
        self.fallback.as_ref().map(|_| format!("{FALLBACK}{more}"))
    }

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

    pub(super) fn headline(&self) -> String {
        let Self {
            input,
            domain,
            harden_version,
            ..
        } = self;
        let means = match self.models.len() {
            _ if self.libraries.is_empty()
                && self.program.files.is_empty()
                && self.keyed_heap.is_some() =>
            {
                "a keyed heap".to_owned()
            }
            _ if self.libraries.is_empty() => "a workload's profile".to_owned(),
            0 | 1 => format!("the model {domain}"),
            _ => format!("the models {}", self.models.join(", ")),
        };
        printable(&match self.kind.as_str() {
            "output" => format!(
                "Hardened from {} by harden {harden_version}, with {means}.{}",
                input.path,
                self.mode_text()
                    .map_or(String::new(), |text| format!(" {text}."))
            ),
            _ => format!("{} would be protected with {means}.", input.path),
        })
    }

    /// Those that have rows.
    pub(super) fn tables(&self) -> impl Iterator<Item = Table> {
        let own = self.program.tables().into_iter();
        own.chain(self.mask.iter().flat_map(Masking::tables))
            .chain(self.sandbox.iter().flat_map(Sandbox::tables))
            .chain(self.keyed_heap.iter().map(Keyed::table))
            .filter(|table| !table.2.is_empty())
    }

    /// A domain, a kind of path, and the functions and memory instructions along those.
    pub(super) fn share_rows(&self) -> impl Iterator<Item = [String; 4]> {
        self.domains.domains.iter().flat_map(|share| {
            [
                ("traced calls", share.traced),
                ("all direct calls", share.reachable),
            ]
            .map(|(along, amount)| {
                let [functions, memory] = self.domains.percentages(amount);
                [
                    share.name.name().to_owned(),
                    along.to_owned(),
                    format!("{} ({functions:.1}%)", amount.functions),
                    format!("{} ({memory:.1}%)", amount.memory_instructions),
                ]
            })
        })
    }

    pub(super) fn rule_rows(&self) -> [[String; 2]; 3] {
        let rules = &self.domains.unseen_rules;
        [
            (
                rules.handlers,
                "pairs of a function and a site whose objects it touched in the trace",
            ),
            (rules.never_seen, "basic blocks that never ran"),
            (
                rules.key_operations,
                "functions that start an operation on a key, or never ran",
            ),
        ]
        .map(|(count, rule)| [count.to_string(), rule.to_owned()])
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
        for (title, _, rows) in self.tables() {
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

pub(super) fn callers_of(site: &Allocation) -> String {
    match site.always {
        true => "any caller".to_owned(),
        false => chains(site.protected_chains),
    }
}

pub(super) fn why_protected(site: &Allocation) -> &'static str {
    match (site.reason, site.long_term, site.connection) {
        (Reason::HeldSecrets, true, true) => "held both kinds of secret",
        (Reason::HeldSecrets, true, false) => "held long-term secrets",
        (Reason::HeldSecrets, ..) => "held connection secrets",
        (Reason::Wiped, ..) => "inferred: wiped",
        (Reason::SecureHeap, ..) => "inferred: secure heap",
        (Reason::SecureHeapUnseen, ..) => "never seen: secure heap",
        (Reason::Scratch, ..) => "inferred: maps scratch memory",
    }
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
