//! What runs inside a hardened process, and the tables that it reads.

pub mod builds;
pub mod embedded;
pub mod groups;
pub mod keyed;
pub mod mask;
pub mod sandbox;
pub mod tables;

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

/// Likewise for mappings.
pub const MAPPINGS: &[(&str, &str)] = &[("mmap", "harden_mmap"), ("mmap64", "harden_mmap")];

/// Likewise in an output that may run without keys. A program finds these under their own names,
/// but a library may be loaded after the C library.
pub const MAPPING_CHANGES: &[(&str, &str)] = &[
    ("munmap", "harden_munmap"),
    ("mprotect", "harden_mprotect"),
    ("mremap", "harden_mremap"),
];

/// Likewise for streams, whose buffers the C library would allocate.
pub const STREAMS: &[(&str, &str)] = &[
    ("fopen", "harden_fopen"),
    ("fopen64", "harden_fopen"),
    ("setbuf", "harden_setbuf"),
    ("setvbuf", "harden_setvbuf"),
    ("fclose", "harden_fclose"),
];

/// What own code calls in place of the C library, where that may make memory for a secret.
pub const OWN_ALLOCATOR: &[(&str, &str)] = &[
    ("malloc", "harden_malloc"),
    ("calloc", "harden_calloc"),
    ("realloc", "harden_realloc"),
    ("reallocarray", "harden_reallocarray"),
    ("posix_memalign", "harden_posix_memalign"),
    ("memalign", "harden_memalign"),
    ("aligned_alloc", "harden_memalign"),
    ("mmap", "harden_mmap"),
    ("mmap64", "harden_mmap"),
    ("strdup", "harden_strdup"),
    ("__strdup", "harden_strdup"),
    ("strndup", "harden_strndup"),
    ("getline", "harden_getline"),
    ("getdelim", "harden_getdelim"),
    ("__getdelim", "harden_getdelim"),
    ("asprintf", "harden_asprintf"),
    ("__asprintf_chk", "harden_asprintf_chk"),
    ("vasprintf", "harden_vasprintf"),
    ("__vasprintf_chk", "harden_vasprintf_chk"),
    ("fopen", "harden_own_fopen"),
    ("fopen64", "harden_own_fopen"),
    ("fdopen", "harden_fdopen"),
    ("popen", "harden_popen"),
];

/// Likewise in every file with gates of its own.
pub const OWN_PROCESSES: &[(&str, &str)] = &[("vfork", "harden_vfork")];

/// Offsets in a library's `struct links`.
pub const LINK_LEVEL_OFFSET: u64 = 0;
pub const LINK_GATE: u64 = 8;
/// The domains' bits in PKRU, all the others, and then what the former must be at each level.
pub const LINK_KEY_BITS: u64 = 16;
pub const LINK_OTHER_BITS: u64 = 20;
pub const LINK_STATES: u64 = 24;
pub const LINK_OWN_GATE: u64 = 40;
/// In an output that may run without keys: for each level, a function that opens just its domains.
pub const LINK_SETTERS: u64 = 48;
/// A `level_offset` that leads to a high byte of the thread pointer, which is no level. With it, the
/// stubs of a file that is not yet connected to the runtime lead straight to their functions.
pub const UNLINKED_LEVEL_OFFSET: u64 = 5;

/// Values of a thread's `level`: how many domains are open.
pub const LEVEL_OUTSIDE: u8 = 0;
pub const LEVEL_CONNECTION: u8 = 1;
pub const LEVEL_LONG_TERM: u8 = 2;

/// Values of a thread's `verdict`, the byte after its `level`.
pub const VERDICT_ORDINARY: u8 = 1;
pub const VERDICT_CONNECTION: u8 = 2;
pub const VERDICT_EITHER: u8 = 3;
/// How far from its `level` a thread has the frame that goes with [`VERDICT_EITHER`].
pub const THREAD_SITE_FRAME: u8 = 72;

/// What a gate copies of its caller's stack, without and with `many_arguments`.
pub const FEW_ARGUMENT_BYTES: u32 = 128;
pub const MANY_ARGUMENT_BYTES: u32 = 1024;

/// How the version note of every hardened file begins; the format's version follows.
pub const NOTE_PREFIX: &str = "harden ";

/// The note of a file that belongs to a plan, with its image number and the address of its links.
pub fn note(plan_id: &str, image: usize, address: u64) -> String {
    format!("{NOTE_PREFIX}1 plan {plan_id} image {image} at {address:x}")
}

/// The most that a gate can lend, and the furthest offset at which it can start to wipe.
pub const MOST_LENT_BYTES: u16 = 0x7fff;
pub const FURTHEST_WIPE: u8 = 0x7f;

/// The `lent_bytes` of a gate that wipes part of its first argument's object instead.
pub fn wiped_bytes(offset: u8, length: u8) -> u16 {
    (MOST_LENT_BYTES + 1) | u16::from_be_bytes([offset, length])
}
