//! Warnings about sequences in the libraries that an output loads from the system.

use harden_analysis::{C_LIBRARY, DYNAMIC_LINKER, shown};
use harden_elf::Image;
use harden_gadget_check::{Kind, scan_elf};

use crate::analyse::Analysis;

/// A line for each library that is neither bundled nor free of unsafe sequences.
pub fn warnings(analysis: &Analysis) -> impl Iterator<Item = String> {
    (analysis.target.images().skip(1))
        .filter(|image| !analysis.bundled().any(|file| file.1.path() == image.path()))
        // The runtime deals with these two, and names whatever it has to leave in them.
        .filter(|image| !matches!(image.soname(), Some(C_LIBRARY | DYNAMIC_LINKER)))
        .filter_map(warning)
}

fn warning(image: &Image) -> Option<String> {
    let name = shown(image.path());
    let findings = match scan_elf(image.bytes()) {
        Ok(findings) => findings,
        Err(error) => return Some(format!("{name}: not checked for sequences: {error}")),
    };
    let counts = [Kind::Wrpkru, Kind::Xrstor].into_iter().filter_map(|kind| {
        let unsafe_ones = findings.iter().filter(|f| f.kind == kind && !f.safe);
        let count = unsafe_ones.count();
        (count > 0).then(|| format!("{count} {kind}"))
    });
    let counts = counts.collect::<Vec<_>>().join(", ");
    (!counts.is_empty()).then(|| {
        format!(
            "{name}: not bundled, and holds unsafe sequences ({counts}) with which reused code \
             could open the keys; make a copy with `harden degadget`, and load that instead"
        )
    })
}
