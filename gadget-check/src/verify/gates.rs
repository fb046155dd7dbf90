//! Checks every WRPKRU and XRSTOR sequence that a file has.

use super::embedded::Embedded;
use super::loaded::Loaded;
use super::plan::Membership;
use super::{Check, Verdict, shapes, template};
use crate::{Finding, Kind};

const PAGE: u64 = 4096;

pub fn check(
    file: &Loaded,
    findings: &[Finding],
    membership: Option<&Membership>,
    embedded: Option<&Embedded>,
    verdict: &mut Verdict,
) {
    // A runtime inside the file has sealed values of its own.
    let mut first_masks = [None; 2];
    let part_of = |at| usize::from(embedded.is_some_and(|runtime| runtime.range.contains(&at)));
    for finding in findings {
        let (at, kind) = (finding.vaddr, finding.kind);
        if !finding.safe {
            verdict.fail_at(Check::Sequence, at, format!("an unsafe {kind} sequence"));
        } else if kind == Kind::Xrstor {
            verdict.guarded_xrstors += 1;
        } else {
            verdict.gates += 1;
            // Outside a plan, the gate is the program's own, and its shape its author's choice.
            if membership.is_some()
                && let Err(cause) = check_gate(file, at, &mut first_masks[part_of(at)])
            {
                verdict.fail_at(Check::Gate, at, cause);
            }
        }
    }
    let has_runtime = embedded.is_some() || membership.is_some_and(Membership::is_runtime);
    if has_runtime && verdict.gates == 0 {
        verdict.fail(Check::Gate, "the runtime has no gate");
    }
}

fn check_gate(file: &Loaded, at: u64, first_mask: &mut Option<u64>) -> Result<(), &'static str> {
    let (mask, expected) = template::matches(file, at, shapes::GATE)
        .and_then(|gate| gate.get("mask").zip(gate.get("expected")))
        .ok_or("the gate is not of harden's shape")?;
    let is_sealed = mask == *first_mask.get_or_insert(mask)
        && mask / PAGE == expected / PAGE
        && mask != expected
        && file.is_data(mask);
    (is_sealed.then_some(())).ok_or("the gate does not compare PKRU with the sealed values")
}
