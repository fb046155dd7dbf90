//! `harden scan`: counts the copies of known secrets in a running process.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use harden_scan::{Report, Request, Spec};

use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    /// The process to examine; it is paused while its memory is copied
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..))]
    pid: i32,
    /// A private key, TLS key log or raw secret: file:GLOB, env:NAME or stdin; repeatable
    #[arg(long = "secret", value_name = "SPEC", required = true)]
    secrets: Vec<OsString>,
    /// Where to read the passphrase of encrypted keys, in the same forms
    #[arg(long, value_name = "SPEC")]
    passphrase: Option<OsString>,
    /// The shortest run of a secret's bytes that counts as a copy in memory
    #[arg(long, value_name = "BYTES", default_value_t = 16)]
    #[arg(value_parser = clap::value_parser!(u8).range(8..=16))]
    min_length: u8,
}

pub fn run(args: &Args, format: Format) -> anyhow::Result<ExitCode> {
    let parse = |spec: &OsString| Spec::parse(spec);
    let report = harden_scan::scan(&Request {
        pid: args.pid,
        secrets: args.secrets.iter().map(parse).collect::<Result<_, _>>()?,
        passphrase: args.passphrase.as_ref().map(parse).transpose()?,
        min_length: args.min_length.into(),
    })?;
    for warning in &report.warnings {
        eprintln!("harden: warning: {warning}");
    }
    let mut out = io::stdout().lock();
    if format == Format::Json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)
    } else {
        write_text(&mut out, &report)
    }
    .context("cannot write the result")?;
    Ok(ExitCode::from(u8::from(report.exposed > 0)))
}

fn write_text(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let mut table = vec![["STATE", "COPIES", "SECRET", "FORM", "PLACE"].map(String::from)];
    table.extend(report.rows.iter().map(|row| {
        let (state, place) = match (row.protected, row.protection_key) {
            (false, _) => ("exposed", row.place.clone()),
            (true, None) => ("protected", row.place.clone()),
            (true, Some(0)) => ("protected", format!("{} (closed)", row.place)),
            (true, Some(key)) => ("protected", format!("{} (key {key})", row.place)),
        };
        let copies = row.copies.to_string();
        [
            state.into(),
            copies,
            row.secret.clone(),
            row.form.clone(),
            place,
        ]
    }));
    if !report.rows.is_empty() {
        let width = |column: usize| {
            let lengths = table.iter().map(|line| line[column].chars().count());
            lengths.max().unwrap_or(0)
        };
        let [a, b, c, d] = [0, 1, 2, 3].map(width);
        for [state, copies, secret, form, place] in &table {
            writeln!(
                out,
                "{state:a$}  {copies:>b$}  {secret:c$}  {form:d$}  {place}"
            )?;
        }
        writeln!(out)?;
    }
    for thread in report.threads.iter().filter(|t| !t.open_keys.is_empty()) {
        let keys: Vec<_> = thread.open_keys.iter().map(u8::to_string).collect();
        writeln!(
            out,
            "thread {} has keys open: {}",
            thread.tid,
            keys.join(", ")
        )?;
    }
    writeln!(
        out,
        "process {} ({}): {} exposed, {} protected",
        report.pid, report.command, report.exposed, report.protected
    )
}
