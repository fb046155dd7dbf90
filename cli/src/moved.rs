//! `harden move`: moves every function of one file, and protects nothing.

use std::collections::HashMap;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use harden_elf::{Image, abi, printable};
use harden_rewriter::moved::{Moved, move_functions};
use serde::Serialize;

use crate::one_file::{self, Args};
use crate::output::{self, Format};
use crate::progress::Progress;
use crate::replace::Replacement;

#[derive(Serialize)]
struct Report {
    schema: u32,
    input: String,
    output: String,
    functions: usize,
    left: Vec<Left>,
}

/// A function of which some part may still run where it was.
#[derive(Serialize)]
struct Left {
    vaddr: u64,
    symbol: Option<String>,
    reason: &'static str,
    #[serde(skip)]
    explanation: &'static str,
}

pub fn run(args: &Args, format: Format, progress: &Progress) -> Result<ExitCode> {
    let input = Image::open(&args.input)?;
    let replacement = Replacement::check(&args.output, &args.input)?;

    progress.step("Moving functions");
    let moved = move_functions(&input)?;
    let report = Report::new(args, &input, &moved);
    let bytes = match one_file::loses_libraries(&input, &replacement) {
        true => one_file::keep_libraries_in_reach(moved.bytes, &input)?,
        false => moved.bytes,
    };
    one_file::write(args, replacement, &bytes, progress)?;
    output::print(format, &report, |out| report.write(out))?;
    Ok(ExitCode::SUCCESS)
}

impl Report {
    fn new(args: &Args, input: &Image, moved: &Moved) -> Self {
        let symbols = input.dynamic_symbols().iter().chain(input.static_symbols());
        let functions = symbols.filter(|s| s.defined && s.kind == abi::STT_FUNC);
        let names: HashMap<_, _> = functions.map(|s| (s.value, &s.name)).collect();
        let left = moved.left.iter().map(|(entry, obstacle)| {
            let (reason, explanation) = obstacle.words();
            Left {
                vaddr: entry.0,
                symbol: names.get(entry).map(|&name| name.clone()),
                reason,
                explanation,
            }
        });
        Self {
            schema: 1,
            input: args.input.to_string_lossy().into_owned(),
            output: args.output.to_string_lossy().into_owned(),
            functions: moved.functions,
            left: left.collect(),
        }
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for left in &self.left {
            let name = (left.symbol.as_deref())
                .map_or(String::new(), |name| format!(" ({})", printable(name)));
            writeln!(out, "{:#x}{name}: {}", left.vaddr, left.explanation)?;
        }
        writeln!(
            out,
            "Wrote {}; functions wholly moved: {} of {}",
            printable(&self.output),
            self.functions - self.left.len(),
            self.functions
        )
    }
}
