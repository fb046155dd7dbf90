//! `harden trace`, and what `harden show` says of its profiles.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use harden_analysis::profile::workload::{Held, Holder, TracedFile};
use harden_analysis::profile::{Place, Workload};
use harden_elf::printable;
use serde::Serialize;

use crate::loading::Loading;
use crate::output::{self, Format};
use crate::progress::Progress;
use crate::replace::Replacement;
use crate::workload;

const SHOWN_CALLS: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// The program to trace
    input: PathBuf,
    /// Where to write the profile
    #[arg(short, long, value_name = "PROFILE")]
    output: PathBuf,
    #[command(flatten)]
    workload: workload::Args,
    #[command(flatten)]
    loading: Loading,
}

pub fn run(args: &Args, format: Format, progress: &Progress) -> Result<ExitCode> {
    ensure!(
        !args.workload.is_empty(),
        "there is nothing to trace; give --run '{{}} ARGUMENTS', and --secret or --sandbox"
    );
    let mut target = args.loading.load(args.loading.open(&args.input)?)?;
    let replacement = Replacement::check(&args.output, &args.input)?;
    let workload = args.workload.record(&mut target, &args.loading, progress)?;
    replacement.write_data(&workload.to_json())?;
    progress.finish();
    show(&workload, format)?;
    Ok(ExitCode::SUCCESS)
}

#[derive(Serialize)]
struct Summary<'a> {
    schema: u32,
    kind: &'static str,
    files: &'a [TracedFile],
    secrets: Vec<&'a String>,
    public: Vec<&'a String>,
    blocks: usize,
    holders: Vec<SecretHolder>,
    outlets: Vec<Outlet<'a>>,
    sandboxed: Vec<&'a String>,
}

#[derive(Serialize)]
struct SecretHolder {
    kind: &'static str,
    at: Vec<String>,
    /// It held a plain copy, and not only derived bytes.
    copy: bool,
}

#[derive(Serialize)]
struct Outlet<'a> {
    to: &'a str,
    at: Vec<String>,
    copy: bool,
    bytes: u64,
}

fn named(workload: &Workload, places: &[Place]) -> Vec<String> {
    let name = |at: &Place| format!("{}+{:#x}", workload.files[at.member()].name, at.address().0);
    places.iter().map(name).collect()
}

fn describe(workload: &Workload, holder: &Holder, held: Held) -> SecretHolder {
    let range = |file: usize, (low, high): (u64, u64)| {
        vec![format!("{}+{low:#x}..{high:#x}", workload.files[file].name)]
    };
    let (kind, at) = match holder {
        Holder::Heap { calls, .. } => ("heap", named(workload, calls)),
        Holder::Pool { calls, .. } => ("pool", named(workload, calls)),
        Holder::Mapping { calls } => ("mapping", named(workload, calls)),
        Holder::Stream { calls } => ("stream", named(workload, calls)),
        Holder::StandardInput => ("standard-input", Vec::new()),
        Holder::Frame(at) => ("frame", named(workload, &[*at])),
        Holder::SystemFrame => ("system-frame", Vec::new()),
        Holder::Global { file, bytes } => ("global", range(*file, *bytes)),
        Holder::ThreadLocal { file, bytes } => ("thread-local", range(*file, *bytes)),
        Holder::Environment(name) => ("environment", vec![name.clone()]),
        Holder::Other(what) => ("other", vec![what.clone()]),
    };
    SecretHolder {
        kind,
        at,
        copy: held.copy,
    }
}

fn shortened(places: &[String]) -> String {
    let more = if places.len() > SHOWN_CALLS {
        " < ..."
    } else {
        ""
    };
    printable(&places[..places.len().min(SHOWN_CALLS)].join(" < ")) + more
}

fn nature(is_copy: bool) -> &'static str {
    if is_copy { "copy" } else { "derived" }
}

impl Summary<'_> {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for (file, index) in self.files.iter().zip(0..) {
            let start = if index == 0 {
                "Profile of"
            } else {
                "      with"
            };
            writeln!(
                out,
                "{start} {} ({})",
                printable(&file.name),
                printable(&file.sha256)
            )?;
        }
        for (option, specs) in [
            ("secret", &self.secrets),
            ("public", &self.public),
            ("sandbox", &self.sandboxed),
        ] {
            (specs.iter())
                .try_for_each(|spec| writeln!(out, "  --{option} {}", printable(spec)))?;
        }
        writeln!(out, "Blocks of own code that ran: {}", self.blocks)?;
        writeln!(out, "Memory that held secrets: {}", self.holders.len())?;
        for holder in &self.holders {
            let (nature, at) = (nature(holder.copy), shortened(&holder.at));
            writeln!(
                out,
                "{}",
                format!("  {:<15}{nature:<8}{at}", holder.kind).trim_end()
            )?;
        }
        writeln!(
            out,
            "Sent out, and public from there: {}",
            self.outlets.len()
        )?;
        self.outlets.iter().try_for_each(|outlet| {
            let what = if outlet.copy {
                "bytes with a PLAIN COPY"
            } else {
                "derived bytes"
            };
            let (to, at) = (printable(outlet.to), shortened(&outlet.at));
            writeln!(out, "  {} {what} to {to}, at {at}", outlet.bytes)
        })
    }
}

pub fn show(workload: &Workload, format: Format) -> Result<()> {
    let secret = workload.holders.iter().filter(|(_, held)| held.is_secret());
    let outlets = workload.outlets.iter().map(|(outlet, &bytes)| Outlet {
        to: &outlet.to,
        at: named(workload, &outlet.at),
        copy: outlet.copy,
        bytes,
    });
    let summary = Summary {
        schema: 1,
        kind: "workload",
        files: &workload.files,
        secrets: workload.secrets.iter().collect(),
        public: workload.public.iter().collect(),
        blocks: workload.blocks.len(),
        holders: (secret.map(|(holder, &held)| describe(workload, holder, held))).collect(),
        outlets: outlets.collect(),
        sandboxed: workload.loans.sandboxed.iter().flatten().collect(),
    };
    output::print(format, &summary, |out| summary.write(out))
}
