//! Moves secret variables to pages of their own.

use std::ops::Range;

use anyhow::{Result, ensure};
use harden_analysis::plan::variables::Variables;
use harden_elf::{Editor, Image, Vaddr};

/// The whole pages that the variables went to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placed {
    pub pages: Vec<Range<Vaddr>>,
    /// Counted from the thread pointer.
    pub thread_pages: Option<Range<i64>>,
}

pub fn apply(_editor: &mut Editor, _image: &Image, variables: &Variables) -> Result<Placed> {
    ensure!(variables.moved.is_empty(), "variables cannot be moved");
    Ok(Placed::default())
}
