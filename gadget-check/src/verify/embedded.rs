//! Checks the runtime that a statically linked program has inside it, and the hooks that lead there.

use std::ops::Range;

use super::loaded::Loaded;
use super::record::number;
use super::{Check, Error, Verdict, template};

const PREFIX: &str = "harden-runtime ";
const NOP: u8 = 0x90;

/// What stands before the moved first instructions of a function, where the flags are free.
const HOOKS: [&[&str]; 2] = [
    &[
        "?nop",
        "cmp byte ptr [{started}], 0x0",
        "?nop",
        "jnz {hook}",
    ],
    &["?nop", "cmp byte ptr [{started}], 0x0", "?nop", "jz {hook}"],
];

pub struct Embedded {
    pub range: Range<u64>,
    pub tables: u64,
    hooks: Vec<u64>,
}

impl Embedded {
    pub fn of(file: &Loaded) -> Result<Option<Self>, Error> {
        let Some(note) = file.notes.iter().find_map(|n| n.strip_prefix(PREFIX)) else {
            return Ok(None);
        };
        let numbers: Option<Vec<_>> = note.split(' ').map(number).collect();
        match numbers.as_deref() {
            Some(&[1, start, end, tables, ref hooks @ ..]) => Ok(Some(Self {
                range: start..end,
                tables,
                hooks: hooks.to_vec(),
            })),
            _ => Err(Error::Version),
        }
    }

    /// Leaves the file as it would be with the runtime beside it, for the other checks.
    pub fn check_and_remove(&self, file: &mut Loaded, verdict: &mut Verdict) {
        for &at in &self.hooks {
            let hook = HOOKS
                .iter()
                .find_map(|shape| template::matches(file, at, shape));
            let hook = hook.filter(|hook| {
                let inside = |name| hook.get(name).filter(|at| self.range.contains(at));
                inside("started").is_some_and(|at| file.is_data(at))
                    && inside("hook").is_some_and(|at| file.instruction(at).is_some())
            });
            match hook.and_then(|hook| file.bytes_mut(at, (hook.end - at) as usize)) {
                Some(bytes) => bytes.fill(NOP),
                None => verdict.fail_at(Check::Stub, at, "this hook does not lead to the runtime"),
            }
        }
        let is_runtime =
            |start: u64, size: u64| self.range.contains(&start) && size <= self.range.end - start;
        (file.segments).retain(|s| !(s.is_executable() && is_runtime(s.vaddr, s.size)));
    }
}
