//! Reports WRPKRU and XRSTOR sequences in files, archives and processes.
//!
//! [`paths`] and [`process`] produce an [`Entry`] for each ELF file, a [`Ledger`] judges it against
//! the baseline, and a [`Report`] writes it. Entries stream through, so memory does not grow with
//! their number.

mod archive;
mod baseline;
mod entry;
mod exclude;
mod file;
mod ledger;
mod names;
mod owners;
mod process;
pub mod report;
mod walk;

pub use archive::Limits;
pub use baseline::{Baseline, BaselineError};
pub use entry::{Entry, Status};
pub use exclude::Exclusions;
pub use file::stream;
pub use ledger::{Ledger, Summary};
pub use process::process;
pub use report::Report;
pub use walk::paths;

/// What to leave out of an audit.
pub struct Options {
    pub exclusions: Exclusions,
    pub limits: Limits,
}
