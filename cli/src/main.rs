//! The `harden` command.

mod output;
mod scan;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    /// The form of the result
    #[arg(long, global = true, value_enum, default_value_t)]
    format: output::Format,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Count copies of a known secret in a running process
    Scan(scan::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let result = match &cli.command {
        Command::Scan(args) => scan::run(args, cli.format),
    };
    result.unwrap_or_else(|error| {
        eprintln!("harden: {error:#}");
        ExitCode::from(2)
    })
}
