//! A folder that stands for `/`: an unpacked package or image.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use harden_limits::{self as limits, Limit};

use super::read_settings;
use crate::{Cause, Error, Image};

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;
const CONFIGURATION: &str = "/etc/ld.so.conf";

#[derive(Clone, Debug)]
pub struct Sysroot {
    folder: PathBuf,
}

#[derive(Default)]
struct Included {
    files: HashSet<PathBuf>,
    /// With the repeated ones.
    count: usize,
}

/// The steps of a path, last first.
fn steps(path: &Path) -> impl Iterator<Item = OsString> {
    let is_step = |part: &Component| matches!(part, Component::Normal(_) | Component::ParentDir);
    let parts = path.components().rev().filter(is_step);
    parts.map(|part| part.as_os_str().to_owned())
}

impl Sysroot {
    pub fn new(folder: &Path) -> Result<Self, Error> {
        let real = folder.canonicalize().ok().filter(|real| real.is_dir());
        let folder = real.ok_or_else(|| Error::new(folder, Cause::NotASysroot))?;
        Ok(Self { folder })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Opens a file that a user named: by a path that leads into the folder, by a path elsewhere,
    /// or else by the path that it has once it is installed.
    pub fn open(&self, path: &Path) -> Result<Image, Error> {
        let absolute = std::path::absolute(path).unwrap_or_default();
        let mut ancestors: Vec<&Path> = absolute.ancestors().collect();
        ancestors.reverse();
        let installed = ancestors.into_iter().find_map(|ancestor| {
            let real = ancestor.canonicalize().ok()?;
            let within = real.strip_prefix(&self.folder).ok()?;
            let rest = absolute.strip_prefix(ancestor).ok()?;
            Some(
                Path::new("/")
                    .join(within)
                    .join(rest)
                    .components()
                    .collect(),
            )
        });
        match installed {
            None if path.exists() || path.is_relative() => Image::open(path),
            _ => self.open_installed(&installed.unwrap_or(absolute)),
        }
    }

    pub(super) fn open_installed(&self, installed: &Path) -> Result<Image, Error> {
        let named = self.outer(installed);
        let real = (self.follow(installed)).ok_or_else(|| Error::new(&named, Cause::Missing))?;
        let image = Image::open(&self.outer(&real))?;
        // The kernel resolves a program's links; ld.so leaves a library's.
        let is_resolved = image.is_program() || installed.is_relative();
        Ok(image.installed_at(if is_resolved { &real } else { installed }))
    }

    pub(super) fn read(&self, installed: &Path, limit: Limit) -> Result<Vec<u8>, Error> {
        let read = |real: PathBuf| read_settings(&self.outer(&real), limit);
        self.follow(installed).map_or(Ok(Vec::new()), read)
    }

    fn outer(&self, installed: &Path) -> PathBuf {
        (self.folder).join(installed.strip_prefix("/").unwrap_or(installed))
    }

    /// Resolves links and `..` as the kernel would after `chroot`. `None` if nothing is there.
    fn follow(&self, installed: &Path) -> Option<PathBuf> {
        let mut waiting: Vec<OsString> = steps(installed).collect();
        let (mut reached, mut links) = (PathBuf::from("/"), 0);
        while let Some(step) = waiting.pop() {
            if step == ".." {
                reached.pop();
                continue;
            }
            match fs::read_link(self.outer(&reached.join(&step))) {
                Ok(target) if links < MOST_LINKS => {
                    links += 1;
                    if target.is_absolute() {
                        reached = PathBuf::from("/");
                    }
                    waiting.extend(steps(&target));
                }
                Err(error) if error.kind() == ErrorKind::InvalidInput => reached.push(step),
                _ => return None,
            }
        }
        Some(reached)
    }

    /// The folders that `ldconfig` would list. A tree that was only unpacked has no cache of them.
    pub(super) fn configured_folders(&self) -> Result<Vec<PathBuf>, Error> {
        let mut folders = Vec::new();
        self.read_configuration(
            Path::new(CONFIGURATION),
            &mut Included::default(),
            &mut folders,
        )?;
        Ok(folders)
    }

    fn read_configuration(
        &self,
        file: &Path,
        included: &mut Included,
        folders: &mut Vec<PathBuf>,
    ) -> Result<(), Error> {
        let named = |limit| Error::new(&self.outer(file), Cause::TooLarge(limit));
        included.count += 1;
        limits::LOADER_INCLUDES
            .check(included.count)
            .map_err(named)?;
        if !self
            .follow(file)
            .is_some_and(|real| included.files.insert(real))
        {
            return Ok(());
        }
        let text = self.read(file, limits::LOADER_CONFIGURATION)?;
        for line in String::from_utf8_lossy(&text).lines() {
            let line = line.split('#').next().unwrap_or_default().trim();
            let mut words = line.split_whitespace();
            if words.next() == Some("include") {
                for other in words.flat_map(|glob| self.matching(&file.with_file_name(glob))) {
                    self.read_configuration(&other, included, folders)?;
                }
            } else if line.starts_with('/') {
                folders.push(line.into());
                limits::SEARCH_FOLDERS.check(folders.len()).map_err(named)?;
            }
        }
        Ok(())
    }

    /// Only the last part of the path may hold wildcards.
    fn matching(&self, glob: &Path) -> Vec<PathBuf> {
        let list = || {
            let pattern = glob::Pattern::new(glob.file_name()?.to_str()?).ok()?;
            let entries = fs::read_dir(self.outer(&self.follow(glob.parent()?)?)).ok()?;
            let names = entries.flatten().map(|entry| entry.file_name());
            let names = names.filter(|name| pattern.matches_path(Path::new(name)));
            Some(names.map(|name| glob.with_file_name(name)).collect())
        };
        let mut paths: Vec<PathBuf> = list().unwrap_or_default();
        paths.sort();
        paths
    }
}
