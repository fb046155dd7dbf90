//! The options that say which files belong to an input, for every command that plans or traces.

use std::path::PathBuf;

use anyhow::Result;
use harden_analysis::{Model, Selection, Target};
use harden_elf::Image;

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
}

impl Loading {
    pub fn load(&self, input: Image) -> Result<Target> {
        let models = self.models.iter().map(|path| Model::open(path));
        let models = models.chain(Model::built_in().into_iter().map(Ok));
        let selection = Selection {
            models: models.collect::<Result<_>>()?,
            modules: self.modules.clone(),
            excluded: self.excluded.clone(),
        };
        Target::load(input, selection)
    }
}
