//! The options that say which files belong to an input, for every command that plans or traces.

use std::path::{Path, PathBuf};

use anyhow::Result;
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
    /// Look for libraries in this unpacked package or image first
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
}

impl Loading {
    fn sysroot(&self) -> Result<Option<Sysroot>> {
        Ok(self.sysroot.as_deref().map(Sysroot::new).transpose()?)
    }

    /// Opens the input. Links inside `--sysroot` lead nowhere else.
    pub fn open(&self, path: &Path) -> Result<Image> {
        Ok(match self.sysroot()? {
            Some(sysroot) => sysroot.open(path)?,
            None => Image::open(path)?,
        })
    }

    pub fn load(&self, input: Image) -> Result<Target> {
        let models = self.models.iter().map(|path| Model::open(path));
        let models = models.chain(Model::built_in().into_iter().map(Ok));
        let selection = Selection {
            models: models.collect::<Result<_>>()?,
            modules: self.modules.clone(),
            excluded: self.excluded.clone(),
            sysroot: self.sysroot()?,
        };
        Target::load(input, selection)
    }
}
