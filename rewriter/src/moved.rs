//! Moves every function and adds nothing, which tries the copying of code by itself.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use harden_analysis::shown;
use harden_cfg::Cfg;
use harden_elf::{Editor, Image, Vaddr};

use crate::copy::assembly::Assembly;
pub use crate::copy::originals::Obstacle;
use crate::copy::originals::Originals;
use crate::copy::{install, write};

pub struct Moved {
    pub bytes: Vec<u8>,
    pub functions: usize,
    /// The entries of those among them of which some part may still run where it was.
    pub left: BTreeMap<Vaddr, Obstacle>,
}

pub fn move_functions(image: &Image) -> Result<Moved> {
    let cfg = Cfg::recover(image)?;
    let mut editor = Editor::new(image)?;
    let mut pass = || -> Result<_> {
        let originals = Originals::choose(&mut editor, image, &cfg, Vaddr(u64::MAX))?;
        let mut copies = Vec::new();
        for function in &originals.functions {
            let mut copy = Assembly::new();
            write::function(&originals, function, &mut copy)?;
            copies.push(copy);
        }
        let mut left = BTreeMap::new();
        if !copies.is_empty() {
            let (_, remains) = install(&mut editor, &originals, &copies, ".harden.copies")?;
            left = remains.functions;
        }
        left.extend(originals.left);
        Ok(left)
    };
    let left = pass().map_err(|cause| {
        let file = shown(image.path());
        anyhow!("{file}: {cause:#}; leave this file as it is")
    })?;
    Ok(Moved {
        bytes: editor.finish()?,
        functions: cfg.functions().len(),
        left,
    })
}
