//! Where ld.so looks for one library.

use std::path::{Path, PathBuf};

use harden_limits as limits;

use super::loader::{Loader, STANDARD_INTERPRETER};
use super::{Sysroot, cache, origin, read_settings};
use crate::{Cause, Error, Image, abi, tokens};

pub(super) struct Search {
    loader: Loader,
    cache: Vec<u8>,
    library_path: Vec<PathBuf>,
    /// With the search of this machine, for what that folder lacks.
    sysroot: Option<(Sysroot, Box<Self>)>,
    configured: Vec<PathBuf>,
}

impl Search {
    pub fn new(
        root: &Image,
        interpreter: Option<&Image>,
        library_path: &str,
        sysroot: Option<&Sysroot>,
    ) -> Result<Self, Error> {
        let standard = sysroot.and_then(|s| s.open_installed(Path::new(STANDARD_INTERPRETER)).ok());
        let cache = match sysroot {
            Some(sysroot) => sysroot.read(Path::new(cache::PATH), limits::LOADER_CACHE)?,
            None => read_settings(Path::new(cache::PATH), limits::LOADER_CACHE)?,
        };
        let with_host = |sysroot: &Sysroot| {
            let host = Self::new(root, None, library_path, None)?;
            Ok((sysroot.clone(), Box::new(host)))
        };
        let configured = sysroot.map(Sysroot::configured_folders).transpose()?;
        let mut search = Self {
            loader: Loader::describe(interpreter.or(standard.as_ref())),
            cache,
            library_path: Vec::new(),
            sysroot: sysroot.map(with_host).transpose()?,
            configured: configured.unwrap_or_default(),
        };
        search.library_path = search.folders(Some(&library_path.replace(';', ":")), root);
        Ok(search)
    }

    pub fn expand(&self, text: &str, owner: &Image) -> String {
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
    pub fn find(&self, name: &str, chain: &[&Image]) -> Result<Option<Image>, Error> {
        for path in self.candidates(&self.expand(name, chain[0]), chain) {
            let opened = match &self.sysroot {
                Some((sysroot, _)) => sysroot.open_installed(&path),
                None => Image::open(&path),
            };
            match opened {
                Err(Error {
                    cause: Cause::Missing | Cause::Unreadable(_) | Cause::Foreign(_),
                    ..
                }) => {}
                opened => return opened.map(Some),
            }
        }
        (self.sysroot.as_ref()).map_or(Ok(None), |(_, host)| host.find(name, chain))
    }

    fn candidates<'a>(
        &'a self,
        name: &'a str,
        chain: &[&Image],
    ) -> Box<dyn Iterator<Item = PathBuf> + 'a> {
        if name.contains('/') {
            return Box::new(std::iter::once(name.into()));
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

        let within = move |folder: &PathBuf| {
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
        let cached = cached
            .filter(|path| use_system || !system.iter().any(|folder| path.starts_with(folder)));
        let own = folders.into_iter().flat_map(move |folder| within(&folder));
        let usual = self
            .configured
            .iter()
            .chain(system)
            .filter(move |_| use_system);
        Box::new(own.chain(cached).chain(usual.flat_map(within)))
    }
}
