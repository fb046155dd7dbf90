//! Puts one file in place whole, with its input's mode, or leaves what was there.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use harden_analysis::shown;

use crate::interrupt;
use crate::publish::{folder_of, is_same_file, name_of_output, staging_folder, write_file};

const SET_USER: u32 = 0o4000;
const SET_GROUP: u32 = 0o2000;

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

    /// Returns whether a set-ID bit was left out. Under another owner or group, it would grant
    /// rights that the input did not.
    pub fn write(self, bytes: &[u8]) -> Result<bool> {
        let staged = self.staging.path().join("output");
        let steps = || -> io::Result<bool> {
            let _uninterrupted = interrupt::hold_off();
            write_file(&staged, bytes, 0o600)?;
            let own = fs::metadata(&staged)?;
            let unless_same = |bit, ours, theirs| if ours == theirs { 0 } else { bit };
            let foreign = unless_same(SET_USER, own.uid(), self.input.uid())
                | unless_same(SET_GROUP, own.gid(), self.input.gid());
            let mode = self.input.mode() & 0o7777;
            fs::set_permissions(&staged, Permissions::from_mode(mode & !foreign))?;
            fs::rename(&staged, self.output)?;
            Ok(mode & foreign != 0)
        };
        steps().with_context(|| self.unwritable())
    }
}
