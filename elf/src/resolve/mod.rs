//! Finds the libraries that glibc's ld.so would load for a file, without running anything.

mod cache;
mod loader;

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::{Cause, Error, Image, abi, tokens};
use loader::Loader;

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
    Ok(Process::start(root, library_path)?.libraries)
}

/// As [`resolve`], and then the libraries that opening some modules would add.
pub fn resolve_modules(
    root: &Image,
    modules: &[Image],
) -> Result<(Vec<Library>, Vec<Library>), Error> {
    let mut process = Process::start(root, &library_path())?;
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
    fn start(root: &Image, library_path: &str) -> Result<Self, Error> {
        let interpreter = open_interpreter(root)?;
        let mut process = Self {
            search: Search::new(root, interpreter.as_ref(), library_path),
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
    let interpreter = open_interpreter(requester)?;
    Search::new(requester, interpreter.as_ref(), &library_path()).find(name, &[requester])
}

/// The folder that `$ORIGIN` stands for. The kernel resolves a program's links; ld.so leaves a library's.
pub fn origin(image: &Image) -> PathBuf {
    let is_program = image.interpreter().is_some() && image.soname().is_none();
    let resolved = image.path().canonicalize().ok().filter(|_| is_program);
    let path = resolved
        .or_else(|| std::path::absolute(image.path()).ok())
        .unwrap_or_default();
    path.parent().map(Path::to_owned).unwrap_or_default()
}

fn library_path() -> String {
    std::env::var_os("LD_LIBRARY_PATH")
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

fn open_interpreter(image: &Image) -> Result<Option<Image>, Error> {
    let open = |path: &str| match Image::open(Path::new(path)) {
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

struct Search {
    loader: Loader,
    cache: Vec<u8>,
    library_path: Vec<PathBuf>,
}

impl Search {
    fn new(root: &Image, interpreter: Option<&Image>, library_path: &str) -> Self {
        let cache = std::fs::read(cache::PATH).unwrap_or_default();
        let mut search = Self {
            loader: Loader::describe(interpreter),
            cache,
            library_path: Vec::new(),
        };
        search.library_path = search.folders(Some(&library_path.replace(';', ":")), root);
        search
    }

    fn expand(&self, text: &str, owner: &Image) -> String {
        if !text.contains('$') {
            return text.to_owned();
        }
        let text = tokens::substitute(text, "LIB", &self.loader.lib);
        let text = tokens::substitute(&text, "PLATFORM", self.loader.platform);
        tokens::substitute(&text, "ORIGIN", &origin(owner).to_string_lossy())
    }

    /// An empty entry in a list that is not empty means the current folder.
    fn folders(&self, list: Option<&str>, owner: &Image) -> Vec<PathBuf> {
        let entries = list
            .filter(|list| !list.is_empty())
            .into_iter()
            .flat_map(|list| list.split(':'));
        entries
            .map(|entry| self.expand(entry, owner).into())
            .collect()
    }

    /// `chain` is the file that asks, then the one that asked for it, and so on up to the root.
    fn find(&self, name: &str, chain: &[&Image]) -> Result<Option<Image>, Error> {
        for path in self.candidates(&self.expand(name, chain[0]), chain) {
            match Image::open(&path) {
                Err(Error {
                    cause: Cause::Missing | Cause::Unreadable(_) | Cause::Foreign(_),
                    ..
                }) => {}
                opened => return opened.map(Some),
            }
        }
        Ok(None)
    }

    fn candidates(&self, name: &str, chain: &[&Image]) -> Vec<PathBuf> {
        if name.contains('/') {
            return vec![name.into()];
        }
        let requester = chain[0];
        let mut folders = Vec::new();
        if requester.runpath().is_none() {
            for image in chain.iter().filter(|image| image.runpath().is_none()) {
                folders.extend(self.folders(image.rpath(), image));
            }
        }
        folders.extend(self.library_path.iter().cloned());
        folders.extend(self.folders(requester.runpath(), requester));

        let within = |folder: &PathBuf| {
            self.loader
                .subfolders
                .iter()
                .map(|sub| folder.join(sub).join(name))
                .collect::<Vec<_>>()
        };
        let system = &self.loader.system_folders;
        let use_system =
            requester.dynamic(abi::DT_FLAGS_1).unwrap_or(0) & u64::from(abi::DF_1_NODEFLIB) == 0;
        let cached = cache::look_up(&self.cache, name, &self.loader.subfolders);
        let mut paths: Vec<_> = folders.iter().flat_map(within).collect();
        paths
            .extend(cached.filter(|path| {
                use_system || !system.iter().any(|folder| path.starts_with(folder))
            }));
        paths.extend(system.iter().filter(|_| use_system).flat_map(within));
        paths
    }
}
