//! Replaces a folder in a way that can be undone from any point, even by another process.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

pub struct Swap<'a> {
    staged: &'a Path,
    placed: &'a Path,
    /// Holds the earlier folder where the file system cannot exchange two names, as NFS cannot.
    aside: PathBuf,
    new_inode: u64,
}

impl<'a> Swap<'a> {
    /// `staged` lies in a private folder, where the earlier one will end up.
    pub fn new(staged: &'a Path, placed: &'a Path) -> io::Result<Self> {
        Ok(Self {
            staged,
            placed,
            aside: staged.with_extension("old"),
            new_inode: fs::metadata(staged)?.ino(),
        })
    }

    fn exchange(&self) -> io::Result<()> {
        let (staged, placed) = (self.staged, self.placed);
        renameat_with(CWD, staged, CWD, placed, RenameFlags::EXCHANGE).map_err(Into::into)
    }

    pub fn apply(&self) -> io::Result<()> {
        if self.placed.try_exists()? {
            if self.exchange().is_ok() {
                return Ok(());
            }
            fs::rename(self.placed, &self.aside)?;
        }
        fs::rename(self.staged, self.placed)
    }

    /// Reads from the disk how far `apply`, or an earlier `undo`, came.
    pub fn undo(&self) -> io::Result<()> {
        if !self.staged.try_exists()? {
            fs::rename(self.placed, self.staged)?;
        }
        if self.aside.try_exists()? {
            fs::rename(&self.aside, self.placed)
        } else if fs::metadata(self.staged)?.ino() != self.new_inode {
            self.exchange()
        } else {
            Ok(())
        }
    }
}
