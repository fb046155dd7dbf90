//! Makes a file whose WRPKRU is neutralised hand out no protection keys.
//!
//! A caller that got a closed key from `pkey_alloc`, and could not open it with `pkey_set`, would
//! crash; V8 does. Every caller already copes with a machine that has no keys, so it is told that.

use std::ops::Range;

use harden_cfg::Cfg;
use harden_elf::{Image, Vaddr};

/// `mov eax, SYS_pkey_alloc; syscall`
pub(super) const ALLOCATION: [u8; 7] = [0xb8, 0x4a, 0x01, 0x00, 0x00, 0x0f, 0x05];
/// `mov rax, -ENOSPC`
pub(super) const FAILURE: [u8; 7] = [0x48, 0xc7, 0xc0, 0xe4, 0xff, 0xff, 0xff];

/// The places that make the system call, and that nothing enters in the middle.
pub(super) fn allocations(image: &Image, cfg: &Cfg) -> Vec<Range<Vaddr>> {
    let executable = image.segments().iter().filter(|s| s.is_executable());
    let found = executable.flat_map(|segment| {
        let bytes = image.read_to_end(segment.vaddr).unwrap_or_default();
        memchr::memmem::find_iter(bytes, &ALLOCATION).map(|offset| segment.vaddr + offset as u64)
    });
    let is_in_one_block = |site: &Range<Vaddr>| {
        cfg.function_containing(site.start).is_some_and(|function| {
            let mut blocks = function.blocks.iter();
            blocks.any(|block| block.start <= site.start && site.end <= block.end)
        })
    };
    found
        .filter(|&at| cfg.is_instruction(at))
        .map(|at| at..at + ALLOCATION.len() as u64)
        .filter(is_in_one_block)
        .collect()
}
