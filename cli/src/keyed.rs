//! The option `--keyed-heap`, for the main command and for `show`.

use anyhow::{Result, ensure};
use harden_analysis::Target;
use harden_analysis::plan::keyed::Scope;

#[derive(clap::Args)]
pub struct Keying {
    /// Give each heap object a key, and check accesses against it
    #[arg(long, value_enum, value_name = "SCOPE", num_args = 0..=1, require_equals = true, default_missing_value = "secrets")]
    pub keyed_heap: Option<Covered>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Covered {
    /// The protected heap
    Secrets,
    /// Every allocation of the program and its libraries; this needs no trace and no crypto
    All,
}

impl Keying {
    /// `None` if the heap is not keyed.
    pub fn scope(&self, target: &Target, is_masked: bool) -> Result<Option<Scope>> {
        let Some(covered) = self.keyed_heap else {
            return Ok(None);
        };
        ensure!(
            !is_masked && target.sandboxed.is_empty(),
            "--keyed-heap: cannot be combined with {}; leave out one of the two",
            if is_masked { "--mask" } else { "--sandbox" }
        );
        let scope = match covered {
            Covered::Secrets => Scope::Secrets,
            Covered::All => Scope::All,
        };
        scope.check(target)?;
        Ok(Some(scope))
    }
}
