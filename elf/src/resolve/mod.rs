//! Finds the libraries that glibc's ld.so would load for a file, without running anything.

mod cache;
mod loader;
mod search;
mod sysroot;

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use harden_limits::{Limit, ReadError};

use crate::{Cause, Error, Image};
use search::Search;
pub use sysroot::Sysroot;

/// A library, and the `DT_NEEDED` name by which it was first asked for.
#[derive(Clone, Debug)]
pub struct Library {
    pub name: String,
    pub image: Image,
}

/// Every library that is loaded at start-up, in load order, under this process's `LD_LIBRARY_PATH`.
pub fn resolve(root: &Image) -> Result<Vec<Library>, Error> {
    resolve_with(root, &library_path())
}

/// As [`resolve`], with the given value for `LD_LIBRARY_PATH`.
pub fn resolve_with(root: &Image, library_path: &str) -> Result<Vec<Library>, Error> {
    Ok(Process::start(root, library_path, None)?.libraries)
}

/// As [`resolve`], and then the libraries that opening some modules would add.
pub fn resolve_modules(
    root: &Image,
    modules: &[Image],
    sysroot: Option<&Sysroot>,
) -> Result<(Vec<Library>, Vec<Library>), Error> {
    let mut process = Process::start(root, &library_path(), sysroot)?;
    let at_start = std::mem::take(&mut process.libraries);
    for module in modules {
        process.load(&[module, root])?;
    }
    Ok((at_start, process.libraries))
}

/// What ld.so has loaded so far.
struct Process {
    search: Search,
    /// Until a file asks for it.
    interpreter: Option<Image>,
    names: HashSet<String>,
    files: HashSet<(u64, u64)>,
    libraries: Vec<Library>,
}

impl Process {
    fn start(root: &Image, library_path: &str, sysroot: Option<&Sysroot>) -> Result<Self, Error> {
        let interpreter = open_interpreter(root, sysroot)?;
        let mut process = Self {
            search: Search::new(root, interpreter.as_ref(), library_path, sysroot)?,
            interpreter,
            names: HashSet::new(),
            files: HashSet::new(),
            libraries: Vec::new(),
        };
        process.load(&[root])?;
        if let Some(image) = process.interpreter.take()
            && process.is_new(&image)
        {
            let name = image.path().to_string_lossy().into_owned();
            process.libraries.push(Library { name, image });
        }
        Ok(process)
    }

    fn is_new(&mut self, image: &Image) -> bool {
        self.names.extend(image.soname().map(str::to_owned));
        identity(image).is_none_or(|file| self.files.insert(file))
    }

    /// Adds what the first of `roots` needs, breadth first. The others are those that opened it.
    fn load(&mut self, roots: &[&Image]) -> Result<(), Error> {
        self.is_new(roots[0]);
        // Each library with the position of the one that asked for it, or `None` for the root.
        let mut loaded: Vec<(Library, Option<usize>)> = Vec::new();
        let mut current: Option<usize> = None;
        while current.is_none_or(|index| index < loaded.len()) {
            let requester = current.map_or(roots[0], |index| &loaded[index].0.image);
            for name in requester.needed().to_vec() {
                let ancestors = std::iter::successors(current, |&index| loaded[index].1);
                let chain: Vec<_> = ancestors
                    .map(|index| &loaded[index].0.image)
                    .chain(roots.iter().copied())
                    .collect();
                if !self.names.insert(self.search.expand(&name, chain[0])) {
                    continue;
                }
                let found = match self.interpreter.take_if(|it| it.soname() == Some(&name)) {
                    Some(interpreter) => Some(interpreter),
                    None => self.search.find(&name, &chain)?,
                };
                let missing = || Error::new(chain[0].path(), Cause::MissingLibrary(name.clone()));
                let image = found.ok_or_else(missing)?;
                if self.is_new(&image) {
                    loaded.push((Library { name, image }, current));
                }
            }
            current = Some(current.map_or(0, |index| index + 1));
        }
        self.libraries
            .extend(loaded.into_iter().map(|(library, _)| library));
        Ok(())
    }
}

/// The file that `requester` would get by `dlopen(name)`, if nothing of that name is loaded yet.
pub fn find_library(requester: &Image, name: &str) -> Result<Option<Image>, Error> {
    find_library_in(requester, name, None)
}

/// As [`find_library`], but first in a folder that stands for `/`.
pub fn find_library_in(
    requester: &Image,
    name: &str,
    sysroot: Option<&Sysroot>,
) -> Result<Option<Image>, Error> {
    let interpreter = open_interpreter(requester, sysroot)?;
    Search::new(requester, interpreter.as_ref(), &library_path(), sysroot)?.find(name, &[requester])
}

/// The folder that `$ORIGIN` stands for. The kernel resolves a program's links; ld.so leaves a library's.
pub fn origin(image: &Image) -> PathBuf {
    let resolved = image
        .path()
        .canonicalize()
        .ok()
        .filter(|_| image.is_program());
    let path = (image.installed_path().map(Path::to_owned))
        .or(resolved)
        .or_else(|| std::path::absolute(image.path()).ok())
        .unwrap_or_default();
    path.parent().map(Path::to_owned).unwrap_or_default()
}

/// The loader's cache or configuration. As for ld.so, one that cannot be read counts as empty.
fn read_settings(path: &Path, limit: Limit) -> Result<Vec<u8>, Error> {
    match harden_limits::read(path, limit) {
        Err(ReadError::TooLarge(limit)) => Err(Error::new(path, limit.into())),
        read => Ok(read.unwrap_or_default()),
    }
}

fn library_path() -> String {
    std::env::var_os("LD_LIBRARY_PATH")
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

fn open_interpreter(image: &Image, sysroot: Option<&Sysroot>) -> Result<Option<Image>, Error> {
    let anywhere = |path: &Path| match sysroot.map(|sysroot| sysroot.open_installed(path)) {
        None
        | Some(Err(Error {
            cause: Cause::Missing,
            ..
        })) => Image::open(path),
        Some(opened) => opened,
    };
    let open = |path: &str| match anywhere(Path::new(path)) {
        Err(Error {
            cause: Cause::Missing,
            ..
        }) => Err(Error::new(
            image.path(),
            Cause::MissingInterpreter(path.to_owned()),
        )),
        opened => opened,
    };
    image.interpreter().map(open).transpose()
}

/// ld.so loads a file once, whatever names lead to it.
fn identity(image: &Image) -> Option<(u64, u64)> {
    image
        .path()
        .metadata()
        .ok()
        .map(|metadata| (metadata.dev(), metadata.ino()))
}
