//! Puts `OUTPUT` and `OUTPUT.libs/` in place together, or leaves what was there.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use harden_analysis::linked::is_static;
use harden_analysis::shown;
use harden_elf::Image;
use harden_rewriter::domain::Output;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::analyse::Analysis;
use crate::interrupt;
use crate::privileges::Privileges;
use crate::report::{MANIFEST, Report};
use crate::standby::with_repair;
use crate::swap::Swap;

const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// The names of the output and of its folder while they are staged.
const MAIN: &str = "main";
const LIBRARIES: &str = "libs";

pub struct Destination {
    output: PathBuf,
    parent: PathBuf,
    folder_name: String,
    /// Where the folder will be installed, if not beside the output.
    libs_path: Option<String>,
    privileges: Privileges,
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

pub fn is_same_file(a: &Path, b: &Path) -> bool {
    identity(a).is_some_and(|first| Some(first) == identity(b))
}

/// The folder that holds a file, also where the path is a bare name.
pub fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|p| !p.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// Refuses a path where no regular file can be put.
pub fn name_of_output(output: &Path) -> Result<&OsStr> {
    // `file_name` overlooks a final `/` or `/.`.
    let whole = output.as_os_str().as_encoded_bytes();
    (output.file_name())
        .filter(|name| whole.ends_with(name.as_encoded_bytes()))
        .filter(|_| fs::metadata(output).map_or(true, |file| file.is_file()))
        .with_context(|| {
            format!(
                "{}: is not a regular file; name a file for -o",
                shown(output)
            )
        })
}

pub fn write_file(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(bytes)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.sync_all()
}

pub fn staging_folder(parent: &Path, output: &Path) -> Result<tempfile::TempDir> {
    interrupt::temporary_folder(parent).map_err(|error| {
        anyhow!(
            "{}: cannot be written ({}); name a file in a writable folder for -o",
            shown(output),
            error.kind()
        )
    })
}

fn check_libs_path(path: &Path) -> Result<String> {
    let plain: PathBuf = path.components().collect();
    let text = (plain.to_str()).filter(|text| !text.contains('$'));
    let text = text.filter(|_| plain.is_absolute() && plain.file_name().is_some());
    text.map(str::to_owned).with_context(|| {
        format!(
            "{}: ld.so cannot be given this folder; give --libs-path an absolute path below /, in \
             UTF-8 and without `$`",
            shown(path)
        )
    })
}

/// Two runs for one output must not mix their files. The lock is the folder's, so that it leaves no
/// file; since anything may hold or refuse it, the wait is bounded.
fn wait_for_other_runs(parent: &File) {
    let deadline = Instant::now() + LONGEST_WAIT;
    while flock(parent, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK)
        && Instant::now() < deadline
    {
        thread::sleep(Duration::from_millis(10));
    }
}

/// No system call replaces two names, so the folder goes back unless the file has followed it.
fn settle(staging: &Path, swap: &Swap) -> io::Result<()> {
    let main = staging.join(MAIN);
    if main.try_exists()? {
        swap.undo()?;
        // It goes first, so that a second attempt undoes nothing in a half-removed folder.
        fs::remove_file(main)?;
    }
    fs::remove_dir_all(staging).ok();
    Ok(())
}

impl Destination {
    /// Finds what would stop the writing before the slow work starts.
    pub fn check(output: &Path, input: &Image, libs_path: Option<&Path>) -> Result<Self> {
        let privileges = Privileges::of(input.path())?;
        if let (Some(kind), None, false) = (privileges.kind(), libs_path, is_static(input)) {
            bail!(
                "{}: {kind}, so ld.so ignores $ORIGIN and would not load its libraries from beside \
                 it; give --libs-path the absolute place where they will be installed",
                shown(input.path())
            );
        }
        let at = shown(output);
        let name = name_of_output(output)?
            .to_str()
            .filter(|name| !name.contains('$'))
            .ok_or_else(|| {
                anyhow!("{at}: ld.so cannot be given this name; choose one in UTF-8, without `$`")
            })?;
        let destination = Self {
            output: output.to_owned(),
            parent: folder_of(output).to_owned(),
            folder_name: format!("{name}.libs"),
            libs_path: libs_path.map(check_libs_path).transpose()?,
            privileges,
        };
        destination.spare(input)?;
        destination.staging_folder()?;
        let parent = File::open(&destination.parent).ok();
        parent.iter().for_each(wait_for_other_runs);
        destination.check_folder()?;
        Ok(destination)
    }

    /// The folder of libraries as the output names it.
    pub fn named_folder(&self) -> &str {
        self.libs_path.as_ref().unwrap_or(&self.folder_name)
    }

    pub fn is_privileged(&self) -> bool {
        self.privileges.kind().is_some()
    }

    fn folder(&self) -> PathBuf {
        self.output.with_file_name(&self.folder_name)
    }

    fn spare(&self, source: &Image) -> Result<()> {
        ensure!(
            !is_same_file(source.path(), &self.output),
            "{}: is also an input, and inputs are never changed; choose another name for -o",
            shown(&self.output)
        );
        Ok(())
    }

    /// Refuses to overwrite any file that the target was read from.
    pub fn spares(&self, analysis: &Analysis) -> Result<()> {
        let bundled = analysis.bundled().map(|(_, image)| image);
        (analysis.target.images().chain(bundled)).try_for_each(|image| self.spare(image))
    }

    /// The folder is replaced whole, so it may hold nothing but an earlier output's files.
    fn check_folder(&self) -> Result<()> {
        let folder = self.folder();
        let Ok(existing) = fs::symlink_metadata(&folder) else {
            return Ok(());
        };
        let is_ours = |path: &Path| {
            let has_note = |image: Image| image.version_note(harden_runtime::NOTE_PREFIX).is_some();
            path.ends_with(MANIFEST) && path.is_file() || Image::open(path).is_ok_and(has_note)
        };
        let is_replaceable = existing.is_dir()
            && fs::read_dir(&folder)
                .is_ok_and(|mut files| files.all(|file| file.is_ok_and(|f| is_ours(&f.path()))));
        ensure!(
            is_replaceable,
            "{}: is, or holds, something that harden did not write; move it away, or choose \
             another name for -o",
            shown(&folder)
        );
        Ok(())
    }

    fn staging_folder(&self) -> Result<tempfile::TempDir> {
        staging_folder(&self.parent, &self.output)
    }

    fn unwritable(&self) -> String {
        let at = shown(&self.output);
        format!("{at}: cannot be written; check the free space and the permissions")
    }

    fn stage(&self, staging: &Path, outputs: &[Output], report: &Report) -> Result<Option<String>> {
        let (main, libraries) = (staging.join(MAIN), staging.join(LIBRARIES));
        fs::set_permissions(&libraries, Permissions::from_mode(0o755))?;
        let manifest = serde_json::to_vec(report)?;
        write_file(&libraries.join(MANIFEST), &manifest, 0o644)?;
        for output in outputs {
            match &output.name {
                Some(name) => write_file(&libraries.join(name), &output.bytes, 0o644)?,
                None => write_file(&main, &output.bytes, 0o600)?,
            }
        }
        File::open(&libraries)?.sync_all()?;
        let libs_path = self.libs_path.as_ref().map(Path::new);
        let withheld = self.privileges.grant(&main, libs_path)?;
        let at = shown(&self.output);
        Ok(withheld.map(|cause| format!("{at}: lacks the input's privileges, because {cause}")))
    }

    /// Returns a warning if the output lacks privileges of the input.
    pub fn publish(&self, outputs: &[Output], report: &Report) -> Result<Option<String>> {
        let mut temporary = self.staging_folder()?;
        let staging = temporary.path().to_owned();
        let (libraries, folder) = (staging.join(LIBRARIES), self.folder());
        // From the start: tidying up midway could take files out of the folder that is placed.
        let mut to_tidy = interrupt::hold_off();
        let swap = fs::create_dir(&libraries).and_then(|()| Swap::new(&libraries, &folder));
        let swap = swap.with_context(|| self.unwritable())?;
        // Opened before the fork, so that the lock lasts until a repair is done.
        let parent = File::open(&self.parent).ok();
        let steps = || {
            let withheld = self.stage(&staging, outputs, report);
            let withheld = withheld.with_context(|| self.unwritable())?;
            // Only now, so that no run waits for another's slow disk.
            parent.iter().for_each(wait_for_other_runs);
            // Someone may have put a file there during the trace.
            self.check_folder()?;
            (swap.apply())
                .and_then(|()| fs::rename(staging.join(MAIN), &self.output))
                .with_context(|| self.unwritable())?;
            Ok(withheld)
        };
        let (result, settled) =
            with_repair(steps, || settle(&staging, &swap)).with_context(|| self.unwritable())?;
        if let (Err(error), Err(_)) = (&result, settled) {
            // It may hold the only copy of the earlier libraries.
            temporary.disable_cleanup(true);
            to_tidy.retain(|path| *path != staging);
            bail!(
                "{error:#}. The earlier {} could not be put back, and is kept in {}; harden again",
                shown(&folder),
                shown(&staging)
            );
        }
        result
    }
}
