//! The options that an output records. They come from the parser, so that none can be forgotten.

use clap::parser::ValueSource;
use clap::{Arg, CommandFactory};

/// These change nothing in the files.
const UNRECORDED: [&str; 4] = ["output", "report", "format", "quiet"];
/// A workload's command may spell out a secret, and anybody may read the record.
const WITHHELD: &str = "run";

/// Each as `--NAME` or `--NAME=VALUE`, in the order of `--help`.
pub fn given() -> Vec<String> {
    let mut command = crate::Cli::command();
    let matches = command.get_matches_mut();
    let words = |option: &Arg| -> Option<Vec<String>> {
        let (id, name) = (option.get_id().as_str(), option.get_long()?);
        let mut ids = matches.ids();
        if UNRECORDED.contains(&name)
            || !ids.any(|known| known == id)
            || matches.value_source(id)? != ValueSource::CommandLine
        {
            return None;
        }
        let words = matches.get_raw(id)?.map(|value| match name {
            WITHHELD => format!("--{name}=..."),
            _ if option.get_action().takes_values() => format!("--{name}={}", value.display()),
            _ => format!("--{name}"),
        });
        Some(words.collect())
    };
    command
        .get_arguments()
        .filter_map(words)
        .flatten()
        .collect()
}
