//! The options that say which files belong to an input, for every command that plans or traces.

use std::path::{Path, PathBuf};

use anyhow::Result;
use harden_analysis::profile::Workload;
use harden_analysis::{Model, Selection, Target};
use harden_elf::{Image, Sysroot};

#[derive(clap::Args)]
pub struct Loading {
    /// A model of another crypto library, tried before the built-in ones; repeatable
    #[arg(long = "model", value_name = "FILE", global = true)]
    models: Vec<PathBuf>,
    /// A module that the program loads with dlopen; repeatable
    #[arg(long = "with", value_name = "FILE")]
    modules: Vec<PathBuf>,
    /// Libraries to leave as they are, by SONAME, file name or path; repeatable
    #[arg(long = "exclude", value_name = "GLOB")]
    excluded: Vec<String>,
    /// Keep this library away from the program's heap, stack and secrets; repeatable
    #[arg(long = "sandbox", value_name = "SONAME")]
    pub sandboxed: Vec<String>,
    /// Look for libraries in this unpacked package or image first
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
}

impl Loading {
    fn sysroot(&self) -> Result<Option<Sysroot>> {
        Ok(self.sysroot.as_deref().map(Sysroot::new).transpose()?)
    }

    pub fn sysroot_folder(&self) -> Result<Option<String>> {
        Ok((self.sysroot()?).map(|sysroot| sysroot.folder().to_string_lossy().into_owned()))
    }

    /// Opens the input. Links inside `--sysroot` lead nowhere else.
    pub fn open(&self, path: &Path) -> Result<Image> {
        Ok(match self.sysroot()? {
            Some(sysroot) => sysroot.open(path)?,
            None => Image::open(path)?,
        })
    }

    fn models(&self) -> Result<Vec<Model>> {
        let models = self.models.iter().map(|path| Model::open(path));
        models
            .chain(Model::built_in().into_iter().map(Ok))
            .collect()
    }

    fn load_with(&self, input: Image, modules: Vec<PathBuf>) -> Result<Target> {
        let selection = Selection {
            models: self.models()?,
            modules,
            excluded: self.excluded.clone(),
            sandboxed: self.sandboxed.clone(),
            sysroot: self.sysroot()?,
        };
        Target::load(input, selection)
    }

    pub fn load(&self, input: Image) -> Result<Target> {
        self.load_with(input, self.modules.clone())
    }

    /// As if `--with` also named these.
    pub fn load_also(&self, input: Image, modules: Vec<PathBuf>) -> Result<Target> {
        self.load_with(input, [self.modules.clone(), modules].concat())
    }

    /// If a workload opened a model's library that the target lacks, adds it as `--with` would.
    pub fn add_opened(&self, target: &mut Target, workload: &Workload) -> Result<bool> {
        let models = self.models()?;
        let opened = workload.files.iter().filter(|file| {
            file.is_module
                && file.find(target).is_none()
                && models
                    .iter()
                    .any(|model| model.libraries.contains(&file.name))
        });
        let mut modules: Vec<PathBuf> = opened.map(|file| file.path.clone()).collect();
        if modules.is_empty() {
            return Ok(false);
        }
        modules.extend(target.modules.iter().map(|module| module.path().to_owned()));
        let before = target.members.len();
        *target = self.load_with(target.input.clone(), modules)?;
        Ok(target.members.len() > before)
    }
}
