//! Finds the C library's functions inside a statically linked program.
//!
//! Symbols say where they are, if there are any. Otherwise `glibc` recognises each by its `traits`.

mod glibc;
mod traits;

use anyhow::{Result, bail, ensure};
use harden_cfg::Cfg;
use harden_elf::{Image, Vaddr, abi};

use crate::shown;

/// What glibc links into every program, and into one that can start threads. A protected pointer
/// or a signal that went past one of these would crash the program.
const ALWAYS: &[&str] = &[
    "malloc",
    "calloc",
    "realloc",
    "free",
    "malloc_usable_size",
    "mmap",
    "sigaction",
    "__sigsetjmp",
];
const THREADS: &[&str] = &["pthread_create", "__nptl_deallocate_tsd"];

/// Whether this is a program that runs without ld.so.
pub fn is_static(image: &Image) -> bool {
    image.interpreter().is_none()
        && image.needed().is_empty()
        && image.soname().is_none()
        && image.entry() != Vaddr(0)
}

macro_rules! functions {
    ($($(#[$doc:meta])* $field:ident: $name:literal = $symbols:expr,)*) => {
        /// Entries of functions. One that is `None` is not linked in, or was not recognised.
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct Functions {
            $($(#[$doc])* pub $field: Option<Vaddr>,)*
            /// Where `errno` is, from the thread pointer.
            pub errno: Option<i32>,
            /// Whether any code looks like the start of a thread, recognised or not.
            pub has_threads: bool,
            /// Those that hand the kernel a buffer, and those that hand it the environment.
            pub transfers: Vec<Vaddr>,
            pub executions: Vec<Vaddr>,
        }

        impl Functions {
            /// Each under the name that a dynamically linked program would import.
            pub fn named(&self) -> impl Iterator<Item = (&'static str, Vaddr)> + use<> {
                let all = [$(($name, self.$field),)*];
                all.into_iter().filter_map(|(name, entry)| Some((name, entry?)))
            }

            fn prefer_symbols(&mut self, image: &Image) {
                $(self.$field = symbol(image, &$symbols).or(self.$field);)*
            }
        }
    };
}

functions! {
    start: "_start" = [],
    malloc: "malloc" = ["malloc"],
    calloc: "calloc" = ["calloc"],
    realloc: "realloc" = ["realloc"],
    free: "free" = ["free"],
    memalign: "memalign" = ["memalign"],
    posix_memalign: "posix_memalign" = ["posix_memalign"],
    /// Only where it is not the same function as `memalign`.
    aligned_alloc: "aligned_alloc" = ["aligned_alloc"],
    malloc_usable_size: "malloc_usable_size" = ["malloc_usable_size"],
    mmap: "mmap" = ["__mmap64", "__mmap"],
    munmap: "munmap" = ["__munmap"],
    mremap: "mremap" = ["__mremap"],
    prctl: "prctl" = ["__prctl"],
    syscall: "syscall" = ["syscall"],
    /// The wrapper of the system call, which `sigaction`, `signal` and their kin all reach.
    sigaction: "sigaction" = ["__libc_sigaction"],
    /// The wrapper of the system call, which `sigprocmask` reaches too.
    pthread_sigmask: "pthread_sigmask" = ["__pthread_sigmask"],
    /// Also `_longjmp` and `siglongjmp`.
    longjmp: "longjmp" = ["__libc_siglongjmp"],
    longjmp_chk: "__longjmp_chk" = ["__longjmp_chk"],
    /// Every form of `setjmp` jumps here.
    setjmp: "__sigsetjmp" = ["__sigsetjmp"],
    /// The part of `fork` that makes the system call.
    fork: "_Fork" = ["_Fork"],
    vfork: "vfork" = ["__vfork"],
    pthread_create: "pthread_create" = ["__pthread_create_2_1"],
    /// The first function of a new thread. It never returns.
    start_thread: "start_thread" = ["start_thread"],
    /// Runs the destructors of a thread's specific data as it ends.
    end_thread: "__nptl_deallocate_tsd" = ["__nptl_deallocate_tsd"],
    /// Gets `main`'s arguments once relocations and TLS are set up, and before any constructor.
    init_first: "__libc_init_first" = ["__libc_init_first"],
    unwind_resume: "_Unwind_Resume" = ["_Unwind_Resume"],
    unwind_raise: "_Unwind_RaiseException" = ["_Unwind_RaiseException"],
    unwind_rethrow: "_Unwind_Resume_or_Rethrow" = ["_Unwind_Resume_or_Rethrow"],
    begin_catch: "__cxa_begin_catch" = ["__cxa_begin_catch"],
    terminate: "_ZSt9terminatev" = ["_ZSt9terminatev"],
}

/// The first of these names that exactly one function has.
fn symbol(image: &Image, names: &[&str]) -> Option<Vaddr> {
    names.iter().find_map(|name| {
        let mut all = image.static_symbols().iter();
        let is_it = |s: &&harden_elf::Symbol| s.kind == abi::STT_FUNC && s.name == *name;
        let first = all.find(is_it)?;
        all.find(is_it).is_none().then_some(first.value)
    })
}

impl Functions {
    /// Finds nothing in a file that is not static, or that has no glibc 2.34 or later in it.
    pub fn find(image: &Image, cfg: &Cfg) -> Self {
        if !is_static(image) {
            return Self::default();
        }
        let survey = traits::Survey::of(image, cfg);
        if glibc::is_old(&survey) {
            return Self::default();
        }
        let mut found = glibc::recognise(&survey);
        found.prefer_symbols(image);
        found
            .aligned_alloc
            .take_if(|own| Some(*own) == found.memalign);
        match found.init_first {
            Some(_) => found,
            None => Self::default(),
        }
    }

    /// Fails unless the runtime can be put into `image`, and gives the offset of `errno`.
    pub fn check(&self, image: &Image) -> Result<i32> {
        let file = shown(image.path());
        ensure!(
            self.init_first.is_some(),
            "{file}: is statically linked with musl, a glibc before 2.34 or no C library, so the \
             runtime cannot start in it; link it dynamically, or with a newer glibc"
        );
        let for_threads = THREADS.iter().filter(|_| self.has_threads);
        let mut needed = ALWAYS.iter().chain(for_threads);
        let missing = needed.find(|name| self.entry_of(name).is_none()).copied();
        match (missing, self.errno) {
            (None, Some(errno)) => Ok(errno),
            _ => bail!(
                "{file}: is statically linked, and glibc's {} was not recognised in it; \
                 leave its symbols in, or link it dynamically",
                missing.unwrap_or("errno")
            ),
        }
    }

    pub fn entry_of(&self, name: &str) -> Option<Vaddr> {
        self.named().find(|one| one.0 == name).map(|one| one.1)
    }
}
