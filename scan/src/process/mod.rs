//! Takes a consistent snapshot of another process.

mod memory;
mod pause;
mod registers;

use std::collections::BTreeSet;
use std::fs;

use crate::{Error, printable};

pub struct Snapshot {
    pub pid: i32,
    pub command: String,
    pub regions: Vec<memory::Region>,
    pub threads: Vec<registers::Thread>,
    /// The protection keys that some mapping carries.
    pub keys_in_use: BTreeSet<u8>,
    pub warnings: Vec<String>,
}

pub fn snapshot(pid: i32) -> Result<Snapshot, Error> {
    let paused = pause::Paused::new(pid)?;
    let threads: Vec<_> = paused
        .tids()
        .map(registers::read)
        .collect::<Result<_, _>>()
        .map_err(|cause| Error::process(pid, "read its registers", cause))?;
    // The main thread may have exited, and then only the others show the address space.
    let live = threads.first().ok_or(Error::NoProcess(pid))?.tid;
    let unreadable = |cause| Error::process(pid, "read its memory", cause);
    let mappings = memory::mappings(live).map_err(unreadable)?;
    let mut warnings = Vec::new();
    let regions = memory::read(live, &mappings, &mut warnings).map_err(unreadable)?;
    let command = fs::read(format!("/proc/{pid}/comm")).map_err(unreadable)?;
    Ok(Snapshot {
        pid,
        command: printable(command.trim_ascii_end()),
        regions,
        threads,
        keys_in_use: mappings
            .iter()
            .map(|mapping| mapping.protection_key)
            .collect(),
        warnings,
    })
}
