//! The examples in `--help`, and `harden man` and `harden completions`, which derive from it.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::output::{self, Format};

pub const MAIN: &str = "\
Examples:
  harden /usr/sbin/nginx -o nginx.protected
  harden /usr/bin/ccrypt -o ccrypt --secret file:key --run '{} -e -k key < plain'
  harden /usr/sbin/nginx -o nginx.staging --on-violation log
  harden setuid-program -o program --libs-path /usr/local/lib/program.libs
  harden show /usr/sbin/nginx
  harden verify nginx.protected

Exit status:
  0 done or clean, 1 findings, 2 the job could not be done";

pub const TRACE: &str = "\
Examples:
  harden trace /usr/bin/ccrypt -o ccrypt.json --secret file:key --run '{} -e -k key < plain'
  harden /usr/bin/ccrypt -o ccrypt --profile ccrypt.json";

pub const SHOW: &str = "\
Examples:
  harden show /usr/sbin/nginx
  harden show nginx.protected --report nginx.html
  harden show nginx.staging.violations";

pub const AUDIT: &str = "\
Examples:
  harden audit /usr/lib
  harden audit package.deb --format sarif
  harden audit --pid 1234";

pub const DEGADGET: &str = "\
Examples:
  harden degadget /usr/lib/x86_64-linux-gnu/libnettle.so.8 -o libnettle.so.8";

pub const MOVE: &str = "\
Examples:
  harden move /usr/bin/sort -o sort.moved";

pub const VERIFY: &str = "\
Examples:
  harden verify nginx.protected
  harden verify ccrypt --secret file:key --run '{} -e -k key < plain'";

pub const SCAN: &str = "\
Examples:
  harden scan --pid 1234 --secret file:server.key";

pub const SDK: &str = "\
Examples:
  harden sdk /opt/harden";

pub const COMPLETIONS: &str = "\
Examples:
  harden completions bash > ~/.local/share/bash-completion/completions/harden
  harden completions fish > ~/.config/fish/completions/harden.fish";

pub const MAN: &str = "\
Examples:
  harden man | man -l -
  harden man > /usr/local/share/man/man1/harden.1";

fn print(bytes: &[u8]) -> Result<ExitCode> {
    output::print(Format::Text, &(), |out| out.write_all(bytes))?;
    Ok(ExitCode::SUCCESS)
}

pub fn completions(shell: Shell) -> Result<ExitCode> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Cli::command(), "harden", &mut script);
    print(&script)
}

/// A command's options and examples, under the heading that is already written.
fn describe(command: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    let mut options = Vec::new();
    Man::new(command.clone()).render_options_section(&mut options)?;
    for line in String::from_utf8_lossy(&options).lines() {
        if !line.starts_with(".SH") {
            writeln!(page, "{line}")?;
        }
    }
    let examples = command.get_after_help().unwrap_or_default().to_string();
    unfilled(&examples).to_writer(page)
}

fn unfilled(text: &str) -> Roff {
    let mut roff = Roff::new();
    roff.control("PP", []).control("nf", []);
    roff.text([roman(text)]).control("fi", []);
    roff
}

fn heading(title: &str, page: &mut Vec<u8>) -> io::Result<()> {
    Roff::new().control("SH", [title]).to_writer(page)
}

/// One page for all commands, so that it is one file to install.
pub fn man() -> Result<ExitCode> {
    let mut main = crate::Cli::command().disable_help_subcommand(true);
    // Until the parser is built, commands lack the global options, which need only one mention.
    let commands: Vec<Command> = main.get_subcommands().cloned().collect();
    let usage = main.render_usage().to_string();
    let mut page = Vec::new();
    let man = Man::new(main.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    heading("SYNOPSIS", &mut page)?;
    unfilled(&usage).to_writer(&mut page)?;
    heading("OPTIONS", &mut page)?;
    describe(&main, &mut page)?;
    for command in commands {
        let name = format!("harden {}", command.get_name());
        heading(&name.to_uppercase(), &mut page)?;
        let mut command = command.bin_name(name).disable_help_flag(true);
        let about = command.get_about().unwrap_or_default().to_string();
        Roff::new().text([roman(about)]).to_writer(&mut page)?;
        unfilled(&command.render_usage().to_string()).to_writer(&mut page)?;
        describe(&command, &mut page)?;
    }
    print(&page)
}
