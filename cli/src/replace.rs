//! Puts one file in place whole, with its input's mode, or leaves what was there.

use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use harden_analysis::shown;

use crate::interrupt;
use crate::privileges::copy_mode;
use crate::publish::{folder_of, is_same_file, name_of_output, staging_folder, write_file};

pub struct Replacement<'a> {
    output: &'a Path,
    folder: &'a Path,
    input: Metadata,
    staging: tempfile::TempDir,
}

impl<'a> Replacement<'a> {
    /// Finds what would stop the writing before the slow work starts.
    pub fn check(output: &'a Path, input: &Path) -> Result<Self> {
        let at = shown(output);
        ensure!(
            !is_same_file(input, output),
            "{at}: is also the input, and inputs are never changed; choose another name for -o"
        );
        name_of_output(output)?;
        let folder = folder_of(output);
        Ok(Self {
            output,
            folder,
            input: fs::metadata(input).with_context(|| shown(input))?,
            staging: staging_folder(folder, output)?,
        })
    }

    /// The output is no program, but a file that anyone may read if the umask allows.
    pub fn write_data(self, bytes: &[u8]) -> Result<()> {
        let staged = self.staging.path().join("output");
        let _uninterrupted = interrupt::hold_off();
        fs::write(&staged, bytes)
            .and_then(|()| fs::rename(&staged, self.output))
            .with_context(|| self.unwritable())
    }

    fn unwritable(&self) -> String {
        let at = shown(self.output);
        format!("{at}: cannot be written; check the free space and the permissions")
    }

    pub fn is_in(&self, folder: &Path) -> bool {
        is_same_file(self.folder, folder)
    }

    /// Returns whether a set-ID bit was left out.
    pub fn write(self, bytes: &[u8]) -> Result<bool> {
        let staged = self.staging.path().join("output");
        let steps = || -> io::Result<bool> {
            let _uninterrupted = interrupt::hold_off();
            write_file(&staged, bytes, 0o600)?;
            let lacks_bit = copy_mode(&self.input, &staged)?;
            fs::rename(&staged, self.output)?;
            Ok(lacks_bit)
        };
        steps().with_context(|| self.unwritable())
    }
}
