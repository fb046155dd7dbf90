//! `--report FILE`: a report as JSON or HTML, put in place whole.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use harden_analysis::shown;
use tempfile::TempDir;

use super::Report;
use crate::interrupt;
use crate::publish::{folder_of, is_same_file, write_file};

const STAGED: &str = "report";

pub struct ReportFile {
    path: PathBuf,
    is_html: bool,
}

/// A report that nobody sees yet.
pub struct Staged {
    file: ReportFile,
    folder: TempDir,
}

impl ReportFile {
    /// Finds what would stop the writing before the slow work starts.
    pub fn check<'a>(path: &Path, mut in_use: impl Iterator<Item = &'a PathBuf>) -> Result<Self> {
        let at = shown(path);
        let extension = path
            .extension()
            .map(|end| end.to_string_lossy().to_lowercase());
        let is_html = match extension.as_deref() {
            Some("json") => false,
            Some("html" | "htm") => true,
            _ => bail!("{at}: its name does not tell the report's form; end it in .json or .html"),
        };
        ensure!(
            fs::metadata(path).map_or(true, |file| file.is_file())
                && !in_use.any(|other| other == path || is_same_file(other, path)),
            "{at}: is in use for something else; choose another name for --report"
        );
        let file = Self {
            path: path.to_owned(),
            is_html,
        };
        // Only a trial: a kill during the slow work would leave it behind.
        file.staging_folder()?;
        Ok(file)
    }

    fn staging_folder(&self) -> Result<TempDir> {
        interrupt::temporary_folder(folder_of(&self.path)).map_err(|error| {
            let (at, cause) = (shown(&self.path), error.kind());
            anyhow!(
                "{at}: cannot be written ({cause}); name a file in a writable folder for --report"
            )
        })
    }

    pub fn stage(self, report: &Report) -> Result<Staged> {
        let text = match self.is_html {
            true => report.to_html()?,
            false => serde_json::to_string_pretty(report)? + "\n",
        };
        let folder = self.staging_folder()?;
        let _uninterrupted = interrupt::hold_off();
        write_file(&folder.path().join(STAGED), text.as_bytes(), 0o644)
            .with_context(|| self.unwritable())?;
        Ok(Staged { file: self, folder })
    }

    fn unwritable(&self) -> String {
        let at = shown(&self.path);
        format!("{at}: cannot be written; check the free space")
    }
}

impl Staged {
    pub fn place(self) -> Result<()> {
        let _uninterrupted = interrupt::hold_off();
        fs::rename(self.folder.path().join(STAGED), &self.file.path)
            .with_context(|| self.file.unwritable())
    }
}
