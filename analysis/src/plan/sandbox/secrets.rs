//! Finds where a loan and a secret meet. The sandbox closes the domains, so a library never gets one.

use anyhow::{Result, bail};
use harden_elf::printable;

use super::files::Files;
use super::frames::Frame;
use crate::Target;
use crate::plan::{Program, Warning};
use crate::profile::Place;
use crate::profile::workload::Holder;

fn check_untouched(target: &Target, files: &Files) -> Result<()> {
    let workload = files.workload;
    let secret = workload.holders.iter().filter(|(_, held)| held.is_secret());
    // A frame is also touched for the arguments that it passes.
    let mut secret = secret
        .map(|(holder, _)| holder)
        .filter(|h| !matches!(h, Holder::Frame(_)));
    let is_touched = |holder: &Holder| {
        let mut touches = workload.touches.get(holder).into_iter().flatten();
        workload.loans.lent.contains(holder) || touches.any(|touch| files.has_gates(touch[0]))
    };
    if secret.any(is_touched) || workload.workers.iter().any(|&at| files.has_gates(at)) {
        bail!(
            "--sandbox {}: the workloads gave it secrets, and the sandbox would close those to it; \
             mark what it is given with --public, or leave out --sandbox",
            printable(&target.sandboxed.names().join(" --sandbox "))
        );
    }
    Ok(())
}

/// Warns of the frames that a path which no workload took may put on the keyed stack.
pub fn check(
    target: &Target,
    files: &Files,
    program: &Program,
    frames: &[Frame],
) -> Result<Vec<Warning>> {
    check_untouched(target, files)?;
    let mut warnings = Vec::new();
    for frame in frames.iter().filter(|frame| !frame.variables.is_empty()) {
        let (file, entry) = files.named(frame.entry);
        let holds_secret = files.workload.holders.iter().any(|(holder, held)| {
            let Holder::Frame(at) = holder else {
                return false;
            };
            let is_here = frame.code.iter().any(|code| code.contains(&at.address()));
            held.is_secret() && at.member() == frame.entry.member() && is_here
        });
        if holds_secret {
            bail!(
                "{}: the function at {entry} has a secret in its frame, and lends a variable there \
                 to the sandbox, which cannot reach it; leave out --sandbox or that --secret",
                printable(&file)
            );
        }
        let bytes = files
            .code(frame.entry.member())
            .map(|(image, _)| image.bytes());
        let own = program
            .files
            .iter()
            .position(|own| Some(own.image.bytes()) == bytes);
        let inside = own.map(|own| Place::new(target.members.len() + own, entry));
        if inside.is_some_and(|at| program.inside.contains(&at)) {
            warnings.push(Warning::new(
                file,
                format!(
                    "the function at {entry} lends a variable to the sandbox, and may run on the \
                     stack for secrets; the library's access is then a violation"
                ),
            ));
        }
    }
    Ok(warnings)
}
