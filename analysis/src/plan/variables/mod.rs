//! Finds the bounds of secret variables, and everything that must follow when they move.

use std::ops::Range;

use harden_cfg::Cfg;
use harden_elf::{Image, Vaddr};

/// What a trace saw of one file. The flag says that bytes count from the start of `PT_TLS`.
pub struct Evidence<'a> {
    pub secret: Vec<(bool, Range<u64>)>,
    /// The instruction, or the call into the C library, and the bytes that it touched, secret or not.
    pub touches: Vec<(Vaddr, bool, Range<u64>)>,
    pub ran: &'a dyn Fn(Vaddr) -> bool,
}

/// One variable, or several neighbours that cannot be told apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Moved {
    pub thread_local: bool,
    pub bytes: Range<u64>,
    /// Every instruction that accesses it or takes its address, sorted.
    pub references: Vec<Vaddr>,
    /// The words of data that point into it, sorted. Slots of the GOT are among them.
    pub pointers: Vec<Vaddr>,
    /// As the file has it, so not yet `printable`.
    pub name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Variables {
    pub moved: Vec<Moved>,
    /// Secret bytes that stay where they are, with the cause and the fix.
    pub refused: Vec<(bool, Range<u64>, String)>,
}

pub fn plan(_image: &Image, _cfg: &Cfg, evidence: &Evidence) -> Variables {
    let refuse = |(thread_local, bytes): &(bool, Range<u64>)| {
        let why = "variables cannot be moved; keep the secret on the heap";
        (*thread_local, bytes.clone(), why.to_owned())
    };
    Variables {
        moved: Vec::new(),
        refused: evidence.secret.iter().map(refuse).collect(),
    }
}
