//! Keeps profiles between runs, named by everything that went into them.

use std::env;
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{traced_images, workspace};
use crate::{Profile, Target, digest, shown};

const WRITABLE_BY_OTHERS: u32 = 0o022;
/// How the names of harden's temporary files and folders start.
const TEMPORARY: &str = ".harden-";
/// No trace takes this long. A lock would not show a run on another machine that shares the folder.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Cache {
    folder: PathBuf,
}

fn is_own(file: &Metadata) -> bool {
    // SAFETY: this call touches no memory.
    file.uid() == unsafe { libc::geteuid() }
}

/// Whoever can write a profile decides what is left unprotected.
fn read_private(path: &Path) -> Option<Vec<u8>> {
    // Opening a FIFO would wait for a writer.
    let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
    let mut file = File::options()
        .read(true)
        .custom_flags(flags)
        .open(path)
        .ok()?;
    let found = file.metadata().ok()?;
    let is_private = found.is_file() && is_own(&found) && found.mode() & WRITABLE_BY_OTHERS == 0;
    let mut bytes = Vec::new();
    (is_private && file.read_to_end(&mut bytes).is_ok()).then_some(bytes)
}

/// A killed run leaves its traces, which nobody would look for in a hidden folder.
fn remove_leftovers(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if entry.file_name().to_string_lossy().starts_with(TEMPORARY)
            && age().is_some_and(|age| age > ABANDONED_AFTER)
        {
            let path = entry.path();
            (fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path))).ok();
        }
    }
}

impl Cache {
    /// Creates `harden` in the user's cache folder.
    pub fn open() -> io::Result<Self> {
        let absolute = |path: Option<PathBuf>| path.filter(|path| path.is_absolute());
        // A service, such as apt's timer, has no HOME. `home_dir` then asks the user database.
        let folder = absolute(env::var_os("XDG_CACHE_HOME").map(PathBuf::from))
            .or_else(|| Some(absolute(env::home_dir())?.join(".cache")))
            .ok_or_else(|| io::Error::other("the user has no home folder"))?
            .join("harden");
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder)?;
        let found = fs::metadata(&folder)?;
        if !is_own(&found) {
            let at = shown(&folder);
            return Err(io::Error::other(format!("{at} belongs to another user")));
        }
        if found.mode() & WRITABLE_BY_OTHERS != 0 {
            fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
        }
        remove_leftovers(&folder);
        Ok(Self { folder })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn path(&self, target: &Target) -> PathBuf {
        let model = &target.models[0];
        let tools = [
            workspace::TRACER,
            &model.driver.bytes,
            model.text.as_bytes(),
        ];
        let libraries = target.members.iter().map(|member| member.sha256.clone());
        let key: String = libraries.chain(tools.map(digest)).collect();
        self.folder.join(format!("{}.json", digest(key.as_bytes())))
    }

    /// A damaged or foreign profile counts as absent, and is replaced after the next trace.
    pub fn find(&self, target: &Target) -> Option<Profile> {
        let profile = Profile::from_json(&read_private(&self.path(target))?).ok()?;
        (profile.images == traced_images(target)).then_some(profile)
    }

    pub fn store(&self, target: &Target, profile: &Profile) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::with_prefix_in(TEMPORARY, &self.folder)?;
        file.write_all(&profile.to_json())?;
        file.persist(self.path(target))?;
        Ok(())
    }
}
