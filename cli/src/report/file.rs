//! `--report FILE`: a report as JSON or HTML, put in place whole.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use harden_analysis::shown;
use tempfile::TempDir;

use super::Report;
use crate::interrupt;
use crate::publish::{folder_of, is_same_file, write_file};

pub struct ReportFile {
    path: PathBuf,
    is_html: bool,
    staging: TempDir,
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
        let staging = interrupt::temporary_folder(folder_of(path));
        Ok(Self {
            path: path.to_owned(),
            is_html,
            staging: staging.map_err(|error| {
                let cause = error.kind();
                anyhow!("{at}: cannot be written ({cause}); name a file in a writable folder for --report")
            })?,
        })
    }

    /// Writes the report where nobody sees it yet.
    pub fn stage(self, report: &Report) -> Result<Self> {
        let text = match self.is_html {
            true => report.to_html()?,
            false => serde_json::to_string_pretty(report)? + "\n",
        };
        let _uninterrupted = interrupt::hold_off();
        write_file(&self.staged(), text.as_bytes(), 0o644).with_context(|| self.unwritable())?;
        Ok(self)
    }

    pub fn place(self) -> Result<()> {
        let _uninterrupted = interrupt::hold_off();
        fs::rename(self.staged(), &self.path).with_context(|| self.unwritable())
    }

    fn staged(&self) -> PathBuf {
        self.staging.path().join("report")
    }

    fn unwritable(&self) -> String {
        let at = shown(&self.path);
        format!("{at}: cannot be written; check the free space")
    }
}
