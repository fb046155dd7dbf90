//! Keeps profiles between runs, named by everything that went into them.

use std::env;
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::{traced_images, workspace};
use crate::{Profile, Target, digest, shown};

const WRITABLE_BY_OTHERS: u32 = 0o022;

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

impl Cache {
    /// Creates `harden` in the user's cache folder.
    pub fn open() -> io::Result<Self> {
        let absolute = |name| {
            env::var_os(name)
                .map(PathBuf::from)
                .filter(|p| p.is_absolute())
        };
        let folder = absolute("XDG_CACHE_HOME")
            .or_else(|| Some(absolute("HOME")?.join(".cache")))
            .ok_or_else(|| io::Error::other("neither XDG_CACHE_HOME nor HOME is set"))?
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
        let mut file = NamedTempFile::new_in(&self.folder)?;
        file.write_all(&profile.to_json())?;
        file.persist(self.path(target))?;
        Ok(())
    }
}
