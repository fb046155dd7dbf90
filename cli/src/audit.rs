//! `harden audit`: reports WRPKRU and XRSTOR sequences.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use harden_analysis::shown;
use harden_audit::{
    Baseline, BaselineError, Entry, Exclusions, Ledger, Limits, Options, Report, Status, report,
};
use harden_elf::printable;
use harden_limits::{self as limits, ReadError};

use crate::interrupt;
use crate::output::Format;
use crate::progress::Progress;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct Args {
    /// ELF files, folders, .deb and .rpm packages or tar archives; - is standard input
    #[arg(value_name = "PATH", group = "target")]
    paths: Vec<PathBuf>,
    /// Audit the executable memory of this process instead
    #[arg(long, group = "target", value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Fail only on findings that this file does not accept
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Write a baseline that accepts every finding of this run
    #[arg(long, value_name = "FILE")]
    write_baseline: Option<PathBuf>,
    /// Leave out files, folders and archive members whose name or path matches; repeatable
    #[arg(long = "exclude", value_name = "GLOB")]
    exclusions: Vec<String>,
    /// Refuse an archive that unpacks to more bytes than this; K, M, G or T may follow
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    #[arg(default_value = limits::UNPACKED_BYTES)]
    max_unpacked: u64,
    /// Refuse archives and compressions that are nested deeper than this
    #[arg(long, value_name = "LEVELS", default_value_t = limits::ARCHIVE_DEPTH)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=64))]
    max_depth: u32,
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = text[digits.len()..].to_ascii_uppercase();
    let unit = unit.trim_end_matches("IB").trim_end_matches('B');
    let power = ["", "K", "M", "G", "T"].iter().position(|&u| u == unit);
    (digits.parse::<u64>().ok().zip(power))
        .and_then(|(number, power)| number.checked_mul(1 << (10 * power)))
        .ok_or("give a whole number of bytes, or one such as 512M or 20G")
}

pub fn run(args: &Args, format: Format, progress: &Progress) -> Result<ExitCode> {
    return_large_blocks();
    let options = Options {
        exclusions: Exclusions::new(&args.exclusions).map_err(|(glob, error)| {
            anyhow!(
                "--exclude {}: {}; correct the glob",
                printable(glob),
                error.msg
            )
        })?,
        limits: Limits {
            unpacked: args.max_unpacked,
            depth: args.max_depth,
        },
    };
    let baseline = args.baseline.as_deref().map(read_baseline).transpose()?;
    let destination = args
        .write_baseline
        .as_deref()
        .map(destination)
        .transpose()?;
    let mut report: Box<dyn Report> = match format {
        Format::Text => Box::<report::Text>::default(),
        Format::Json => Box::<report::Json>::default(),
        Format::Sarif => Box::new(report::Sarif::new(
            baseline.is_some() || destination.is_some(),
        )),
        Format::Html => Box::<report::Html>::default(),
    };
    let mut ledger = Ledger::new(baseline, destination.is_some());

    let is_watched = io::stdout().is_terminal();
    // A spinner would wipe out a line that is not finished yet.
    let has_spinner = !is_watched || format == Format::Text;
    if has_spinner && io::stderr().is_terminal() {
        progress.step("Auditing");
    }
    let mut out = BufWriter::new(io::stdout().lock());
    let mut written = report.start(&mut out);
    let emit = |mut entry: Entry| {
        ledger.judge(&mut entry);
        if has_spinner {
            progress.spin(|| printable(&entry.origin.path));
        }
        if let (Status::Error, Some(reason)) = (entry.status, &entry.reason) {
            progress.error(&printable(&format!("{}: {reason}", entry.origin.path)));
        }
        if written.is_ok() && is_watched && !entry.is_clean() {
            written = progress.above(|| report.add(&mut out, entry).and_then(|()| out.flush()));
        } else if written.is_ok() {
            written = report.add(&mut out, entry);
        }
    };
    match args.pid {
        Some(pid) => harden_audit::process(pid, &options, emit),
        None => harden_audit::paths(&args.paths, &options, emit),
    }
    progress.finish();

    let (summary, recorded) = ledger.close();
    let written = written.and_then(|()| report.finish(&mut out, &summary));
    match written.and_then(|()| out.flush()) {
        // The reader has seen enough, and the exit status still covers everything.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        other => other.context("cannot write to standard output")?,
    }
    if summary.scanned == 0 && summary.errors == 0 {
        progress.warn("no x86-64 program or library was found, so nothing was scanned");
    }
    if let Some((path, baseline)) = destination.zip(recorded) {
        if summary.errors > 0 {
            bail!(
                "{}: not written, since the audit is incomplete; put right or --exclude the files above",
                shown(&path)
            );
        }
        write_baseline(&path, &baseline)
            .with_context(|| format!("{}: cannot write the baseline", shown(&path)))?;
    }
    Ok(ExitCode::from(summary.exit_status()))
}

/// glibc otherwise raises this threshold as it goes, and each thread then keeps as much memory as
/// its largest symbol table took.
fn return_large_blocks() {
    // SAFETY: this only sets a parameter of the allocator.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20) };
}

fn read_baseline(path: &Path) -> Result<Baseline> {
    let bytes = limits::read_stream(path, limits::BASELINE).map_err(|error| match error {
        ReadError::Io(_) => anyhow!(
            "{}: {error}; make the baseline with --write-baseline",
            shown(path)
        ),
        _ => anyhow!("{}: {error}", shown(path)),
    })?;
    Baseline::parse(&bytes).map_err(|e| anyhow!("{}: {}", shown(path), printable(&e.to_string())))
}

/// Where the baseline will go. A slip on the command line must not replace an input.
fn destination(path: &Path) -> Result<PathBuf> {
    let Ok(real) = fs::canonicalize(path) else {
        let absolute = std::path::absolute(path)?;
        if !absolute.parent().is_some_and(Path::is_dir) {
            bail!(
                "{}: its folder does not exist; create that first",
                shown(path)
            );
        }
        return Ok(absolute);
    };
    let is_other = |bytes: Vec<u8>| {
        !bytes.is_empty() && matches!(Baseline::parse(&bytes), Err(BaselineError::OtherFile))
    };
    let is_other = match limits::read(&real, limits::BASELINE) {
        Err(ReadError::Io(error)) => return Err(error).with_context(|| shown(path)),
        read => read.map_or(true, is_other),
    };
    if is_other {
        bail!(
            "{}: exists and is not a baseline; choose another name",
            shown(path)
        );
    }
    Ok(real)
}

fn write_baseline(path: &Path, baseline: &Baseline) -> io::Result<()> {
    let _uninterrupted = interrupt::hold_off();
    let mut file = tempfile::Builder::new()
        .prefix(".harden-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(path))?;
    file.write_all(baseline.to_json().as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
