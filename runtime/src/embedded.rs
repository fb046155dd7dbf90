//! The runtime as it goes inside a statically linked program. `static/` has what differs.

/// A shared object that needs no other, without tables.
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/embedded.so"));

/// Functions of the program's C library, and the exports that their entries lead to.
pub const HOOKS: &[(&str, &str)] = &[
    ("__libc_init_first", START),
    ("malloc", "harden_malloc"),
    ("calloc", "harden_calloc"),
    ("realloc", "harden_realloc"),
    ("memalign", "harden_memalign"),
    ("aligned_alloc", "harden_memalign"),
    ("posix_memalign", "harden_posix_memalign"),
    ("free", "free"),
    ("malloc_usable_size", "malloc_usable_size"),
    ("mmap", "harden_mmap"),
    ("sigaction", "harden_sigaction"),
    ("pthread_sigmask", "pthread_sigmask"),
    ("prctl", "prctl"),
    ("syscall", "syscall"),
    ("longjmp", "longjmp"),
    ("__longjmp_chk", "__longjmp_chk"),
    ("_Fork", "harden_fork"),
    ("vfork", "harden_vfork"),
    ("pthread_create", "pthread_create"),
    ("__nptl_deallocate_tsd", "harden_end_thread"),
];

/// The one hook that is taken before the runtime has started, and only then.
pub const START: &str = "harden_start";

/// The export that is a `struct program`. Its first byte says whether the runtime has started.
pub const PROGRAM: &str = "harden_program";

const MOST_FUNCTIONS: usize = 48;
const FUNCTION_NAME_SIZE: usize = 28;

/// Writes a `struct program`, or gives `None` if the functions do not fit.
pub fn program(errno_offset: i32, address: u64, functions: &[(&str, u64)]) -> Option<Vec<u8>> {
    let mut bytes = [[0; 4], errno_offset.to_le_bytes()].concat();
    bytes.extend(address.to_le_bytes());
    for (name, function) in functions {
        bytes.extend(crate::tables::name(name, FUNCTION_NAME_SIZE)?);
        let distance = i32::try_from(function.wrapping_sub(address) as i64).ok()?;
        bytes.extend(distance.to_le_bytes());
    }
    (functions.len() <= MOST_FUNCTIONS).then_some(bytes)
}

/// How the note begins that says where in a file the runtime, its tables and its hooks are.
pub const NOTE_PREFIX: &str = "harden-runtime 1 ";
/// Likewise for the name of the folder that has the file's manifest.
pub const FOLDER_NOTE_PREFIX: &str = "harden-folder ";
