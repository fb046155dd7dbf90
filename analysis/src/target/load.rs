//! Finds the files that a program loads, and chooses the models that describe them.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use glob::Pattern;
use harden_elf::{Image, Sysroot, find_library_in, printable};

use super::{Member, Sandboxed, Target, refuse_hardened, shown};
use crate::Model;
use crate::plan::Warning;

/// What the user says about the files around the input.
#[derive(Default)]
pub struct Selection {
    pub models: Vec<Model>,
    pub modules: Vec<PathBuf>,
    pub excluded: Vec<String>,
    pub sandboxed: Vec<String>,
    pub sysroot: Option<Sysroot>,
}

fn matches(pattern: &Pattern, image: &Image) -> bool {
    let real = image.path().canonicalize().ok();
    let paths = [Some(image.path()), real.as_deref(), image.installed_path()]
        .into_iter()
        .flatten();
    let forms = paths.flat_map(|path| [Some(path), path.file_name().map(Path::new)]);
    (forms.chain([image.soname().map(Path::new)]).flatten()).any(|form| pattern.matches_path(form))
}

fn parse_glob(glob: &str) -> Result<Pattern> {
    Pattern::new(glob).map_err(|error| {
        let (glob, cause) = (printable(glob), error.msg);
        anyhow!("--exclude {glob}: {cause}; write a literal [ or * as [[] or [*]")
    })
}

/// As with `dlopen`, a bare name is also looked for where libraries are.
fn open_module(input: &Image, path: &Path, sysroot: Option<&Sysroot>) -> Result<Image> {
    let bare = path.to_str().filter(|p| !p.contains('/') && !path.exists());
    let found = bare.map(|name| find_library_in(input, name, sysroot));
    let open = || sysroot.map_or_else(|| Image::open(path), |sysroot| sysroot.open(path));
    let image = (found.transpose()?.flatten()).map_or_else(open, Ok)?;
    refuse_hardened(&image)?;
    Ok(image)
}

impl Target {
    /// Takes every model that describes a library of the input's or of a module's.
    pub fn load(input: Image, selection: Selection) -> Result<Self> {
        refuse_hardened(&input)?;
        let sysroot = selection.sysroot.as_ref();
        let modules = (selection.modules.iter()).map(|path| open_module(&input, path, sysroot));
        let modules = modules.collect::<Result<Vec<_>>>()?;
        let (libraries, module_libraries) = harden_elf::resolve_modules(&input, &modules, sysroot)?;
        let excluded = selection.excluded.iter().map(|glob| parse_glob(glob));
        let mut target = Self {
            excluded: excluded.collect::<Result<_>>()?,
            input,
            libraries,
            modules,
            module_libraries,
            models: Vec::new(),
            members: Vec::new(),
            left_out: Vec::new(),
            warnings: Vec::new(),
            sandboxed: Sandboxed::default(),
            sysroot: selection.sysroot,
            input_cfg: OnceLock::new(),
        };
        for model in target.choose(&selection.models) {
            target.add(model)?;
        }
        target.sandboxed = Sandboxed::find(&target, &selection.sandboxed)?;
        target.warn_of_idle_globs();
        target.warn_of_stand_ins();
        Ok(target)
    }

    /// Whether the user wants a library left as it is.
    pub fn is_excluded(&self, image: &Image) -> bool {
        image.path() != self.input.path() && self.excluded.iter().any(|p| matches(p, image))
    }

    fn loaded(&self, soname: &str) -> Option<&Image> {
        self.images().find(|image| image.soname() == Some(soname))
    }

    /// Of models that share a library, the user's comes first, and then the one that describes the
    /// most of what is loaded and the least of what is not.
    fn choose(&self, models: &[Model]) -> Vec<Model> {
        let count = |model: &Model| {
            let own = model
                .libraries
                .iter()
                .filter(|n| !model.general.contains(n));
            own.flat_map(|name| self.loaded(name)).count()
        };
        let versions = models.iter().flat_map(Model::versions);
        let mut ranked: Vec<(usize, Model)> = versions.enumerate().collect();
        ranked.retain(|(_, model)| count(model) > 0);
        ranked.sort_by_key(|(_, m)| (!m.is_users).then(|| (Reverse(count(m)), m.libraries.len())));
        let mut described = Vec::new();
        ranked.retain(|(_, model)| {
            let is_free = model.libraries.iter().all(|name| !described.contains(name));
            described.extend(model.libraries.iter().filter(|_| is_free).cloned());
            is_free
        });
        ranked.sort_by_key(|(position, _)| *position);
        ranked.into_iter().map(|(_, model)| model).collect()
    }

    pub(crate) fn library_beside(&self, image: &Image, name: &str) -> Result<Option<Image>> {
        let path = harden_elf::origin(image).join(name);
        Ok(match image.installed_path() {
            Some(_) => find_library_in(image, &path.to_string_lossy(), self.sysroot.as_ref())?,
            None => path.exists().then(|| Image::open(&path)).transpose()?,
        })
    }

    /// A library that is not loaded yet is bundled too, or a module would get a stock one.
    /// `None` if it is not installed, and the driver can do without.
    fn library_of(&self, model: &Model, soname: &str) -> Result<Option<Image>> {
        if let Some(image) = self.loaded(soname) {
            return Ok(Some(image.clone()));
        }
        let first = model.libraries.iter().find_map(|name| self.loaded(name));
        let first = first.expect("a model is chosen for a library that is loaded");
        let found = match self.library_beside(first, soname)? {
            None => find_library_in(&self.input, soname, self.sysroot.as_ref())?,
            beside => beside,
        };
        let driver = Image::parse(Path::new(&model.name), model.driver.bytes.clone())?;
        let is_needed = driver.needed().iter().any(|name| name == soname);
        // An image that lacks a library would lack what that one needs, too.
        let is_in_sysroot = |image: &Image| image.installed_path().is_some();
        let found = found.filter(|i| is_needed || is_in_sysroot(i) || !is_in_sysroot(first));
        ensure!(
            found.is_some() || !is_needed,
            "{}: {} belongs with it and was not found; install it in the same folder",
            shown(first.path()),
            printable(soname)
        );
        Ok(found)
    }

    fn add(&mut self, mut model: Model) -> Result<()> {
        let find = |name: &String| Some((name.clone(), self.library_of(&model, name).transpose()?));
        let images: Vec<(String, Result<Image>)> =
            model.libraries.iter().filter_map(find).collect();
        model.libraries = images.iter().map(|(soname, _)| soname.clone()).collect();
        let is_excluded = |image: &Result<Image>| image.as_ref().is_ok_and(|i| self.is_excluded(i));
        if let Some((soname, _)) = images.iter().find(|(_, image)| is_excluded(image)) {
            self.leave_out(&model, &format!("{soname} is excluded"));
            return Ok(());
        }
        let members = (images.into_iter()).map(|(soname, image)| Member::new(&soname, image?));
        match members.collect::<Result<Vec<_>>>() {
            Ok(members) => {
                self.members.extend(members);
                self.models.push(model);
            }
            Err(error) if self.is_essential(&model) => return Err(error),
            Err(error) => self.leave_out(&model, &format!("{error:#}")),
        }
        Ok(())
    }

    /// Whether hardening should fail rather than go on without a model. That holds for the user's,
    /// and for the first one if the input or a module is linked against its libraries.
    pub fn is_essential(&self, model: &Model) -> bool {
        let is_first = (self.models.first()).is_none_or(|first| first.libraries == model.libraries);
        let named = [&self.input].into_iter().chain(&self.modules);
        let mut linked =
            named.flat_map(|i| i.needed().iter().map(String::as_str).chain(i.soname()));
        let is_in = |names: &[String], name| names.iter().any(|known| known == name);
        let is_own = |name| is_in(&model.libraries, name) && !is_in(&model.general, name);
        model.is_users || is_first && linked.any(is_own)
    }

    /// Goes on without one of `models`.
    pub fn give_up(&mut self, model: usize, cause: &str) {
        self.members.drain(self.members_of(model));
        let model = self.models.remove(model);
        self.leave_out(&model, cause);
    }

    fn leave_out(&mut self, model: &Model, cause: &str) {
        let cause = cause.lines().collect::<Vec<_>>().join("; ");
        self.left_out.push(Warning::new(
            model.libraries.join(", "),
            format!(
                "not protected, and the {} model is left out: {cause}",
                model.name
            ),
        ));
    }

    fn warn_of_stand_ins(&mut self) {
        let Some(folder) = self
            .sysroot
            .as_ref()
            .map(|s| s.folder().display().to_string())
        else {
            return;
        };
        let libraries = self.libraries.iter().chain(&self.module_libraries);
        let images = (libraries.map(|l| &l.image)).chain(self.members.iter().map(|m| &m.image));
        let outside =
            images.filter(|i| i.installed_path().is_none() && i.path() != self.input.path());
        let names: BTreeSet<&str> = outside
            .filter_map(|i| i.soname().or(i.path().to_str()))
            .collect();
        if !names.is_empty() {
            let names = Vec::from_iter(names).join(", ");
            self.warn(
                &folder,
                format!("lacks {names}; this machine's are used instead"),
            );
        }
    }

    fn warn_of_idle_globs(&mut self) {
        let members = self.members.iter().map(|member| &member.image);
        let libraries: Vec<&Image> = self.images().skip(1).chain(members).collect();
        let is_idle = |glob: &&Pattern| !libraries.iter().any(|image| matches(glob, image));
        let idle = self.excluded.iter().filter(is_idle);
        for glob in idle.map(Pattern::to_string).collect::<Vec<_>>() {
            let text = "--exclude matches no library that is loaded; give a SONAME, a file name \
                        or a path";
            self.warn(&glob, text.to_owned());
        }
    }

    fn warn(&mut self, file: &str, text: String) {
        self.warnings.push(Warning::new(file, text));
    }
}
