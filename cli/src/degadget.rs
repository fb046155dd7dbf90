//! `harden degadget`: removes the WRPKRU and XRSTOR sequences of one file, and adds no runtime.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use harden_analysis::shown;
use harden_elf::{Image, Vaddr, abi, printable};
use harden_gadget_check::verify::Subject;
use harden_rewriter::gadgets::{Class, Degadgeted, Fix, Remedy, remove_gadgets_except};
use serde::Serialize;

use crate::one_file::{self, Args};
use crate::output::{self, Format};
use crate::progress::Progress;
use crate::replace::Replacement;
use crate::verify;

#[derive(Serialize)]
struct Report {
    schema: u32,
    input: String,
    output: String,
    changed: bool,
    removed_sequences: Vec<Removed>,
    /// The addresses of the real instructions, by what became of them.
    guarded: Vec<u64>,
    neutralised: Vec<u64>,
    /// The `pkey_alloc` system calls that now fail.
    refused_allocations: Vec<u64>,
    /// The gates and guarded instructions that the input already had.
    kept: Vec<u64>,
}

#[derive(Serialize)]
struct Removed {
    vaddr: u64,
    kind: String,
    class: String,
    remedy: String,
    /// The symbol that holds it.
    symbol: Option<String>,
}

pub fn run(args: &Args, format: Format, progress: &Progress) -> Result<ExitCode> {
    let input = Image::open(&args.input)?;
    let replacement = Replacement::check(&args.output, &args.input)?;

    progress.step("Removing sequences");
    let found = harden_gadget_check::scan_elf(input.bytes()).with_context(|| shown(&args.input))?;
    let safe = found.iter().filter(|finding| finding.safe);
    let kept: Vec<_> = safe.map(|finding| Vaddr(finding.vaddr)).collect();
    let mut clean = remove_gadgets_except(&input, &kept)?;
    if kept.len() < found.len() || !clean.fixes.is_empty() {
        if one_file::loses_libraries(&input, &replacement) {
            clean = keep_libraries_in_reach(clean, &input, &kept)?;
        }
        progress.step("Verifying");
        let subject = Subject {
            bytes: &clean.bytes,
            stock: Some(input.bytes()),
            runtime: None,
        };
        verify::before_writing(&args.input, subject)?;
    }
    one_file::write(args, replacement, &clean.bytes, progress)?;

    let report = Report::new(args, &input, &clean, &kept);
    if !report.neutralised.is_empty() {
        progress.warn(&format!(
            "{}: its WRPKRU instructions now do nothing, so it can no longer open or close \
             protection keys of its own",
            shown(&args.output)
        ));
    }
    output::print(format, &report, |out| report.write(out))?;
    Ok(ExitCode::SUCCESS)
}

fn keep_libraries_in_reach(clean: Degadgeted, input: &Image, kept: &[Vaddr]) -> Result<Degadgeted> {
    let bytes = one_file::keep_libraries_in_reach(clean.bytes, input)?;
    // The tables that have moved may now share a page with code.
    let again = remove_gadgets_except(&Image::parse(input.path(), bytes)?, kept)?;
    Ok(Degadgeted {
        bytes: again.bytes,
        fixes: [clean.fixes, again.fixes].concat(),
        ..clean
    })
}

fn symbol_at(image: &Image, at: Vaddr) -> Option<String> {
    let symbols = image.dynamic_symbols().iter().chain(image.static_symbols());
    let mut placed = symbols.filter(|s| s.defined && s.kind != abi::STT_TLS);
    let holder = placed.find(|s| s.value <= at && at - s.value < s.size);
    holder.map(|symbol| symbol.name.clone())
}

impl Report {
    fn new(args: &Args, input: &Image, clean: &Degadgeted, kept: &[Vaddr]) -> Self {
        let fixes = &clean.fixes;
        let real = |remedy| {
            let is_wanted = |fix: &&Fix| fix.class == Class::Instruction && fix.remedy == remedy;
            fixes.iter().filter(is_wanted).map(|f| f.vaddr.0).collect()
        };
        let removed = fixes.iter().map(|fix| Removed {
            vaddr: fix.vaddr.0,
            kind: fix.kind.to_string(),
            class: fix.class.to_string(),
            remedy: fix.remedy.to_string(),
            symbol: symbol_at(input, fix.vaddr),
        });
        Self {
            schema: 1,
            input: args.input.to_string_lossy().into_owned(),
            output: args.output.to_string_lossy().into_owned(),
            changed: !fixes.is_empty(),
            removed_sequences: removed.collect(),
            guarded: real(Remedy::Guarded),
            neutralised: real(Remedy::Neutralised),
            refused_allocations: clean.refused_allocations.iter().map(|at| at.0).collect(),
            kept: kept.iter().map(|at| at.0).collect(),
        }
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for fix in &self.removed_sequences {
            let place = (fix.symbol.as_deref())
                .map_or(String::new(), |name| format!(" in {}", printable(name)));
            let Removed { vaddr, kind, .. } = fix;
            writeln!(
                out,
                "{kind} at {vaddr:#x}{place} ({}): {}",
                fix.class, fix.remedy
            )?;
        }
        for at in &self.refused_allocations {
            writeln!(
                out,
                "pkey_alloc at {at:#x} now fails, as on a machine without keys"
            )?;
        }
        let output = printable(&self.output);
        if !self.changed {
            return writeln!(out, "Wrote {output}, an exact copy: no unsafe sequence");
        }
        writeln!(
            out,
            "Wrote {output}; unsafe sequences removed: {}; real instructions among them: {} \
             guarded, {} neutralised",
            self.removed_sequences.len(),
            self.guarded.len(),
            self.neutralised.len()
        )
    }
}
