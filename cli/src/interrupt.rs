//! Leaves no temporary folder and no half-replaced output after Ctrl-C or SIGTERM.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use tempfile::TempDir;

/// What a shell reports for a command that Ctrl-C ended.
const EXIT_INTERRUPTED: i32 = 130;

static TEMPORARY: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// An interruption waits until the result is dropped.
pub fn hold_off() -> MutexGuard<'static, Vec<PathBuf>> {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        // Without a handler the signal still ends the process, only less tidily.
        ctrlc::set_handler(|| {
            let folders = hold_off();
            for folder in folders.iter() {
                fs::remove_dir_all(folder).ok();
            }
            std::process::exit(EXIT_INTERRUPTED);
        })
        .ok();
    });
    TEMPORARY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A private folder in `parent` that is removed when dropped, or on an interruption.
pub fn temporary_folder(parent: &Path) -> io::Result<TempDir> {
    let mut folders = hold_off();
    let folder = tempfile::Builder::new()
        .prefix(".harden-")
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .tempdir_in(parent)?;
    folders.push(folder.path().to_owned());
    Ok(folder)
}
