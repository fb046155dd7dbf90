//! Finds the files that a program loads, and chooses the models that describe them.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use glob::Pattern;
use harden_elf::{Image, printable};

use super::{Member, Target, refuse_hardened, shown};
use crate::Model;
use crate::plan::Warning;

/// What the user says about the files around the input.
#[derive(Default)]
pub struct Selection {
    /// Where two describe the same library, the earlier one is taken.
    pub models: Vec<Model>,
    pub modules: Vec<PathBuf>,
    pub excluded: Vec<String>,
}

fn matches(pattern: &Pattern, image: &Image) -> bool {
    let real = image.path().canonicalize().ok();
    let paths = [Some(image.path()), real.as_deref()].into_iter().flatten();
    let forms = paths.flat_map(|path| [Some(path), path.file_name().map(Path::new)]);
    (forms.chain([image.soname().map(Path::new)]).flatten()).any(|form| pattern.matches_path(form))
}

fn parse_glob(glob: &String) -> Result<Pattern> {
    Pattern::new(glob).map_err(|error| {
        let (glob, cause) = (printable(glob), error.msg);
        anyhow!("--exclude {glob}: {cause}; write a literal [ or * as [[] or [*]")
    })
}

/// As with `dlopen`, a bare name is also looked for where libraries are.
fn open_module(input: &Image, path: &Path) -> Result<Image> {
    let bare = path.to_str().filter(|p| !p.contains('/') && !path.exists());
    let found = bare.map(|name| harden_elf::find_library(input, name));
    let image = (found.transpose()?.flatten()).map_or_else(|| Image::open(path), Ok)?;
    refuse_hardened(&image)?;
    Ok(image)
}

impl Target {
    /// Takes every model that describes a library of the input's or of a module's.
    pub fn load(input: Image, selection: Selection) -> Result<Self> {
        refuse_hardened(&input)?;
        let modules = selection.modules.iter().map(|p| open_module(&input, p));
        let modules = modules.collect::<Result<Vec<_>>>()?;
        let (libraries, module_libraries) = harden_elf::resolve_modules(&input, &modules)?;
        let excluded = selection.excluded.iter().map(parse_glob);
        let mut target = Self {
            excluded: excluded.collect::<Result<_>>()?,
            input,
            libraries,
            modules,
            module_libraries,
            models: Vec::new(),
            members: Vec::new(),
            warnings: Vec::new(),
            input_cfg: OnceLock::new(),
        };
        let mut described = Vec::new();
        for model in selection.models.iter().flat_map(Model::versions) {
            let is_taken = model.libraries.iter().any(|name| described.contains(name));
            if !is_taken && let Some(images) = target.libraries_of(&model)? {
                described.extend(model.libraries.iter().cloned());
                target.add(model, images)?;
            }
        }
        target.warn_of_idle_globs();
        Ok(target)
    }

    /// Whether the user wants a library left as it is.
    pub fn is_excluded(&self, image: &Image) -> bool {
        image.path() != self.input.path() && self.excluded.iter().any(|p| matches(p, image))
    }

    fn loaded(&self, soname: &str) -> Option<&Image> {
        self.images().find(|image| image.soname() == Some(soname))
    }

    /// `None` if none of them is loaded.
    fn libraries_of(&self, model: &Model) -> Result<Option<Vec<Image>>> {
        let Some(first) = model.libraries.iter().find_map(|name| self.loaded(name)) else {
            return Ok(None);
        };
        // A library that only a module needs is bundled too, or that module would get a stock one.
        let find = |soname: &String| -> Result<Image> {
            let beside = first.path().with_file_name(soname);
            match self.loaded(soname) {
                Some(image) => Ok(image.clone()),
                None if beside.exists() => Ok(Image::open(&beside)?),
                None => harden_elf::find_library(&self.input, soname)?.ok_or_else(|| {
                    anyhow!(
                        "{}: {} belongs with it and was not found; install it in the same folder",
                        shown(first.path()),
                        printable(soname)
                    )
                }),
            }
        };
        let images = model.libraries.iter().map(find);
        images.collect::<Result<_>>().map(Some)
    }

    fn add(&mut self, model: Model, images: Vec<Image>) -> Result<()> {
        let named = model.libraries.iter().zip(images);
        let mut excluded = named.clone().filter(|(_, image)| self.is_excluded(image));
        if let Some((soname, _)) = excluded.next() {
            self.leave_out(&model, soname, "it is excluded");
            return Ok(());
        }
        let members = named.map(|(soname, image)| Member::new(soname, image));
        self.members.extend(members.collect::<Result<Vec<_>>>()?);
        self.models.push(model);
        Ok(())
    }

    fn leave_out(&mut self, model: &Model, soname: &str, cause: &str) {
        let text = format!(
            "the {} model is left out, so the secrets in {} stay unprotected: {cause}",
            model.name,
            model.libraries.join(" and ")
        );
        self.warn(soname, text);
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
        self.warnings.push(Warning {
            file: file.to_owned(),
            imports: Vec::new(),
            text,
        });
    }
}
