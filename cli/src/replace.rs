//! Puts one file in place whole, with its input's mode, or leaves what was there.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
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
        // Only a trial: a kill during the slow work would leave it behind.
        staging_folder(folder, output)?;
        Ok(Self {
            output,
            folder,
            input: fs::metadata(input).with_context(|| shown(input))?,
        })
    }

    /// The output is no program, but a file that anyone may read if the umask allows.
    pub fn write_data(self, bytes: &[u8]) -> Result<()> {
        self.put(|staged| {
            let mut file = File::create_new(staged)?;
            file.write_all(bytes)?;
            // A network file system tells of a full disk only now.
            file.sync_all()
        })
    }

    pub fn is_in(&self, folder: &Path) -> bool {
        is_same_file(self.folder, folder)
    }

    /// Returns whether a set-ID bit was left out.
    pub fn write(self, bytes: &[u8]) -> Result<bool> {
        self.put(|staged| {
            write_file(staged, bytes, 0o600)?;
            copy_mode(&self.input, staged)
        })
    }

    fn put<T>(&self, write: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
        let staging = staging_folder(self.folder, self.output)?;
        let staged = staging.path().join("output");
        let _uninterrupted = interrupt::hold_off();
        write(&staged)
            .and_then(|result| fs::rename(&staged, self.output).and(Ok(result)))
            .with_context(|| {
                let at = shown(self.output);
                format!("{at}: cannot be written; check the free space and the permissions")
            })
    }
}
