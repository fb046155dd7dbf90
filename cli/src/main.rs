//! The `harden` command.

mod analyse;
mod audit;
mod bundle;
mod degadget;
mod interrupt;
mod keyed;
mod leaks;
mod loading;
mod lockdown;
mod manual;
mod masking;
mod moved;
mod one_file;
mod options;
mod output;
mod privileges;
mod progress;
mod protect;
mod publish;
mod replace;
mod report;
mod review;
mod scan;
mod sdk;
mod show;
mod standby;
mod swap;
mod trace;
mod unbundled;
mod verify;
mod workload;

use std::process::ExitCode;

use clap::Parser;

use progress::Progress;

/// Keeps the keys of a prebuilt x86-64 Linux program in memory that the program cannot read.
#[derive(Parser)]
#[command(version, after_help = manual::MAIN, arg_required_else_help = true)]
#[command(subcommand_negates_reqs = true)]
#[command(
    override_usage = "harden [OPTIONS] <INPUT> -o <OUTPUT>\n       harden [OPTIONS] <COMMAND>"
)]
struct Cli {
    #[command(flatten)]
    protect: Option<protect::Args>,
    /// The form of the result
    #[arg(long, global = true, value_enum, default_value_t)]
    format: output::Format,
    /// Print no progress
    #[arg(long, short, global = true)]
    quiet: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Record where secrets go under your workloads, for later use with --profile
    #[command(after_help = manual::TRACE)]
    Trace(trace::Args),
    /// Say what would be protected in a stock file, or what an output, a profile or a log holds
    #[command(after_help = manual::SHOW)]
    Show(show::Args),
    /// Report WRPKRU and XRSTOR sequences in files, folders, packages, archives or a process
    #[command(after_help = manual::AUDIT)]
    Audit(audit::Args),
    /// Remove the WRPKRU and XRSTOR sequences of one file, and add no runtime
    #[command(after_help = manual::DEGADGET)]
    Degadget(one_file::Args),
    /// Move every function of one file and protect nothing, to try the rewriter by itself
    #[command(after_help = manual::MOVE)]
    Move(one_file::Args),
    /// Check an output again: gates, moved code, sequences, bundled files and their sources.
    /// With --run, also list the writes that leak secrets through memory encryption
    #[command(after_help = manual::VERIFY)]
    Verify(verify::Args),
    /// Count copies of a known secret in a running process
    #[command(after_help = manual::SCAN)]
    Scan(scan::Args),
    /// Write the C library for page groups, with its header and its pkg-config file
    #[command(after_help = manual::SDK)]
    Sdk(sdk::Args),
    /// Print the script that completes harden's commands and options in a shell
    #[command(after_help = manual::COMPLETIONS)]
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
    /// Print the man page
    #[command(after_help = manual::MAN)]
    Man,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let progress = Progress::new(cli.quiet);
    let result = match (&cli.command, &cli.protect) {
        (Some(Command::Audit(args)), None) => audit::run(args, cli.format, &progress),
        _ if matches!(cli.format, output::Format::Sarif | output::Format::Html) => Err(
            anyhow::anyhow!("only `harden audit` has that format; give --format text or json"),
        ),
        (Some(Command::Trace(args)), None) => trace::run(args, cli.format, &progress),
        (Some(Command::Show(args)), None) => show::run(args, cli.format, &progress),
        (Some(Command::Degadget(args)), None) => degadget::run(args, cli.format, &progress),
        (Some(Command::Move(args)), None) => moved::run(args, cli.format, &progress),
        (Some(Command::Verify(args)), None) => verify::run(args, cli.format, &progress),
        (Some(Command::Scan(args)), None) => scan::run(args, cli.format),
        (Some(Command::Sdk(args)), None) => sdk::run(args, cli.format),
        (Some(Command::Completions { shell }), None) => manual::completions(*shell),
        (Some(Command::Man), None) => manual::man(),
        (None, Some(args)) => protect::run(args, cli.format, &progress),
        _ => Err(anyhow::anyhow!(
            "give either INPUT -o OUTPUT or a command; see `harden --help`"
        )),
    };
    interrupt::yield_if_interrupted();
    result.unwrap_or_else(|error| {
        progress.fail(&format!("{error:#}"));
        ExitCode::from(2)
    })
}
