//! What `--lockdown` cannot go with.

use anyhow::{Result, bail};
use harden_analysis::linked::is_static;
use harden_analysis::shown;
use harden_elf::Image;

use crate::loading::Loading;

pub fn check(input: &Image, falls_back: bool, is_keyed: bool, loading: &Loading) -> Result<()> {
    let problem = if falls_back {
        "--lockdown cannot go with --fallback, since any mprotect opens page permissions; leave \
         out one of them"
    } else if !loading.sandboxed.is_empty() {
        "--lockdown cannot go with --sandbox, which takes the key off each page that it lends; \
         leave out one of them"
    } else if is_keyed {
        "--lockdown cannot go with --keyed-heap, which maps protected memory again for each key; \
         leave out one of them"
    } else if is_static(input) {
        "is statically linked, and --lockdown watches new code through the system's C library and \
         ld.so; leave out --lockdown, or give a dynamically linked build"
    } else if input.interpreter().is_none() {
        "is a library, and --lockdown binds a whole process from its start; leave out --lockdown, \
         or give the program that loads it"
    } else {
        return Ok(());
    };
    bail!("{}: {problem}", shown(input.path()))
}
