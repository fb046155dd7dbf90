//! The runtime as it goes inside a statically linked program. `static/` has what differs.

/// A shared object that needs no other, without tables.
pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/embedded.so"));

/// Functions of the program's C library, and the exports that their entries lead to.
pub const HOOKS: &[(&str, &str)] = &[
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

/// Likewise, but taken before the runtime has started, and only then.
pub const EARLY_HOOKS: &[(&str, &str)] = &[
    ("_start", "harden_entry"),
    ("__libc_init_first", "harden_start"),
];

/// A thread's level, as stubs see it until then.
pub const NO_LEVEL: u8 = u8::MAX;

/// The export that is a `struct program`. Its first byte says whether the runtime has started.
pub const PROGRAM: &str = "harden_program";

const MOST_FUNCTIONS: usize = 48;
const FUNCTION_NAME_SIZE: usize = 28;

/// What the runtime is told about the program around it. Offsets are from the thread pointer.
pub struct Program<'a> {
    pub errno_offset: i32,
    pub no_level_offset: i64,
    pub runtime_address: u64,
    pub functions: Vec<(&'a str, u64)>,
}

impl Program<'_> {
    /// Writes a `struct program`, or gives `None` if something does not fit.
    pub fn encode(&self) -> Option<Vec<u8>> {
        let mut bytes = [[0; 4], self.errno_offset.to_le_bytes()].concat();
        bytes.extend(self.runtime_address.to_le_bytes());
        bytes.extend(i32::try_from(self.no_level_offset).ok()?.to_le_bytes());
        bytes.extend([NO_LEVEL; 4]);
        for (name, function) in &self.functions {
            bytes.extend(crate::tables::name(name, FUNCTION_NAME_SIZE)?);
            let distance = function.wrapping_sub(self.runtime_address) as i64;
            bytes.extend(i32::try_from(distance).ok()?.to_le_bytes());
        }
        (self.functions.len() <= MOST_FUNCTIONS).then_some(bytes)
    }
}

/// How the note begins that says where in a file the runtime, its tables and its hooks are.
pub const NOTE_PREFIX: &str = "harden-runtime 1 ";
/// Likewise for the name of the folder that has the file's manifest.
pub const FOLDER_NOTE_PREFIX: &str = "harden-folder ";
