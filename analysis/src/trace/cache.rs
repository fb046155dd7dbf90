//! Keeps profiles between runs, named by everything that went into them.

use std::env;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::{traced_images, workspace};
use crate::{Profile, Target, digest};

pub struct Cache {
    folder: PathBuf,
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

    /// A damaged profile counts as absent, and is replaced after the next trace.
    pub fn find(&self, target: &Target) -> Option<Profile> {
        let profile = Profile::from_json(&fs::read(self.path(target)).ok()?).ok()?;
        (profile.images == traced_images(target)).then_some(profile)
    }

    pub fn store(&self, target: &Target, profile: &Profile) -> io::Result<()> {
        let mut file = NamedTempFile::new_in(&self.folder)?;
        file.write_all(&profile.to_json())?;
        file.persist(self.path(target))?;
        Ok(())
    }
}
