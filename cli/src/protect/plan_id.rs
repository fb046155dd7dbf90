//! Names all that the runtime's tables and the libraries' stubs depend on.

use anyhow::Result;
use harden_analysis::digest;
use harden_runtime::builds::{self, Part};

use super::{Args, OnViolation};
use crate::analyse::Analysis;

/// As `runtime/tables.h` expects.
const PLAN_ID_SIZE: usize = 32;

pub fn plan_id(analysis: &Analysis, args: &Args) -> Result<String> {
    let Analysis {
        target,
        profile,
        workload,
        plan,
        log,
    } = analysis;
    let build = |parts: &[Part]| builds::library(parts).map(digest);
    let logs_violations = args.on_violation == OnViolation::Log;
    let models: String = target.models.iter().map(|m| m.text.as_str()).collect();
    let parts = [
        &profile.to_json(),
        &serde_json::to_vec(&(&log.violations, logs_violations))?,
        &serde_json::to_vec(workload)?,
        models.as_bytes(),
        builds::library(&[Part::Plain])?,
        harden_runtime::embedded::LIBRARY,
        env!("CARGO_PKG_VERSION").as_bytes(),
    ];
    let mut named = parts.map(digest).concat();
    if let Some(generator) = plan.mask {
        named += generator.name();
        named += &build(&[Part::Masked])?;
    }
    if args.fallback.is_some() {
        named += &build(&[Part::Plain, Part::Fallback])?;
    }
    if args.lockdown {
        named += &build(&[Part::Plain, Part::Lockdown])?;
    }
    if let Some(scope) = plan.keyed_scope() {
        named += scope.name();
        named += &build(&[Part::Keyed, Part::KeyedAll, Part::Fallback])?;
    }
    if !target.sandboxed.is_empty() {
        named.extend(target.sandboxed.names());
        named += &digest(&serde_json::to_vec(&log.loans)?);
        named += &build(&[Part::Plain, Part::Sandbox])?;
    }
    Ok(digest(named.as_bytes())[..PLAN_ID_SIZE].to_owned())
}
