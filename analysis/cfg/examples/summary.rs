//! Prints what recovery finds in each file named on the command line, and how long it takes.

use std::path::Path;
use std::time::Instant;

use harden_cfg::{Cfg, Evidence, StackArguments};
use harden_elf::Image;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for path in std::env::args().skip(1) {
        let image = Image::open(Path::new(&path))?;
        let started = Instant::now();
        let cfg = Cfg::recover(&image)?;
        println!("{path}: {:?} in {:.0?}", cfg.summary(), started.elapsed());

        let started = Instant::now();
        let callable = cfg.functions().iter().filter(|function| function.callable);
        let arguments: Vec<_> = callable
            .map(|f| cfg.stack_arguments(&image, f.entry))
            .collect();
        let count = |wanted| arguments.iter().filter(|&&found| found == wanted).count();
        println!(
            "  {} callable: {} without stack arguments, {} unbounded, in {:.0?}",
            arguments.len(),
            count(StackArguments::Bytes(0)),
            count(StackArguments::Unbounded),
            started.elapsed()
        );
        let presumed = cfg
            .functions()
            .iter()
            .filter(|f| f.evidence == Evidence::Pointer);
        let presumed: Vec<_> = presumed.map(|function| function.entry).collect();
        println!("  known only from a pointer: {presumed:?}");
    }
    Ok(())
}
