//! What runs inside a hardened process, and the tables that it reads.

pub mod tables;

/// The runtime as built, without tables.
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libharden-rt.so"));

pub const SONAME: &str = "libharden-rt.so";

/// The C library's allocator, and what a library of the domain calls in its place.
pub const ALLOCATOR: &[(&str, &str)] = &[
    ("malloc", "harden_malloc"),
    ("calloc", "harden_calloc"),
    ("realloc", "harden_realloc"),
    ("free", "harden_free"),
    ("posix_memalign", "harden_posix_memalign"),
    ("memalign", "harden_memalign"),
    ("aligned_alloc", "harden_memalign"),
];

/// Likewise for streams, whose buffers the C library would allocate.
pub const STREAMS: &[(&str, &str)] = &[
    ("fopen", "harden_fopen"),
    ("fopen64", "harden_fopen"),
    ("setbuf", "harden_setbuf"),
    ("setvbuf", "harden_setvbuf"),
    ("fclose", "harden_fclose"),
];

/// Offsets in a library's `struct links`.
pub const LINK_INSIDE_OFFSET: u64 = 0;
pub const LINK_GATE: u64 = 8;

/// Values of a thread's `verdict`, the byte after its `inside` flag.
pub const VERDICT_ORDINARY: u8 = 1;
pub const VERDICT_PROTECT: u8 = 2;

/// What a gate copies of its caller's stack, without and with `many_arguments`.
pub const FEW_ARGUMENT_BYTES: u32 = 128;
pub const MANY_ARGUMENT_BYTES: u32 = 1024;

/// How the version note of every hardened file begins; the format's version follows.
pub const NOTE_PREFIX: &str = "harden ";

/// The note of a file that belongs to a plan, with its image number and address if it has them.
pub fn note(plan_id: &str, link: Option<(usize, u64)>) -> String {
    let link = link.map_or(String::new(), |(image, at)| {
        format!(" image {image} at {at:x}")
    });
    format!("{NOTE_PREFIX}1 plan {plan_id}{link}")
}
