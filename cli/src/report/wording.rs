//! The sentences and rows that the text and the page both show.

use harden_analysis::plan::Reason;
use harden_elf::printable;

use super::{Allocation, Keyed, Masking, Report, Sandbox, Table};
use crate::output::counted;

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

    pub(super) fn mode_text(&self) -> Option<String> {
        if self.lockdown {
            return Some(LOCKDOWN.to_owned());
        }
        let more = match self.sandbox {
            Some(_) => ", and nothing is closed to the sandbox once there is a second thread",
            None => "",
        };
        self.fallback.as_ref().map(|_| format!("{FALLBACK}{more}"))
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
            .filter(|table| !table.rows.is_empty())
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
}

pub fn chains(count: usize) -> String {
    counted(count, "call chain")
}

pub fn callers_of(site: &Allocation) -> String {
    match site.always {
        true => "any caller".to_owned(),
        false => chains(site.protected_chains),
    }
}

pub fn why_protected(site: &Allocation) -> &'static str {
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
