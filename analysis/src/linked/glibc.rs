//! Recognises glibc's and libgcc's functions by what they must do in any build.

use harden_elf::Vaddr;
use libc::{EINVAL, ENOMEM};

use super::Functions;
use super::traits::{FIRST_ARGUMENT, Survey, Traits, only};

const SA_RESTORER: u64 = 0x0400_0000;
/// The two signals that glibc keeps for itself, as a mask.
const INTERNAL_SIGNALS: u64 = 0x1_8000_0000;
const FORK_FLAGS: i32 = libc::CLONE_CHILD_SETTID | libc::CLONE_CHILD_CLEARTID | libc::SIGCHLD;
const SPAWN_FLAGS: i32 = libc::CLONE_VM | libc::CLONE_VFORK;
#[rustfmt::skip]
const TRANSFERS: &[libc::c_long] = &[
    libc::SYS_read, libc::SYS_write, libc::SYS_pread64, libc::SYS_pwrite64, libc::SYS_readv,
    libc::SYS_writev, libc::SYS_sendto, libc::SYS_recvfrom, libc::SYS_sendmsg, libc::SYS_recvmsg,
    libc::SYS_openat, libc::SYS_getrandom,
];
/// Marks the exceptions of C++.
const CXX_EXCEPTION_CLASS: u64 = u64::from_be_bytes(*b"GNUCC++\0");
/// Where a `jmp_buf` has the program counter.
const SAVED_RIP: i64 = 0x38;
/// No wrapper of a system call, nor `malloc_usable_size`, has more instructions.
const SHORT: usize = 48;

/// Until version 2.34 the allocator had a second, checking form, and threads a library of their own.
pub fn is_old(survey: &Survey) -> bool {
    survey
        .all()
        .any(|f| survey.says(f, "malloc: top chunk is corrupt"))
}

pub fn recognise(survey: &Survey) -> Functions {
    let mut found = Functions {
        start: Some(survey.image.entry()),
        ..Functions::default()
    };
    allocator(survey, &mut found);
    aligned_allocator(survey, &mut found);
    wrappers(survey, &mut found);
    jumps(survey, &mut found);
    processes(survey, &mut found);
    unwinder(survey, &mut found);
    found
}

/// `realloc` falls back on `malloc` and `free`, which far more code calls than their inner parts.
fn allocator(survey: &Survey, found: &mut Functions) {
    let inner_malloc = survey.saying("malloc(): memory corruption (fast)");
    let inner_malloc = inner_malloc.or_else(|| survey.saying("malloc(): corrupted top size"));
    let inner_free = survey.saying("free(): invalid pointer");
    let leads_to = |f: &Traits, inner| {
        Some(f.entry) == inner
            || f.calls(inner)
            || survey.callees(Some(f.entry)).any(|next| next.calls(inner))
    };
    found.realloc = survey.saying("realloc(): invalid pointer");
    let parts = || survey.callees(found.realloc);
    let frees = parts().filter(|f| leads_to(f, inner_free) && f.argument_fields.contains(&-8));
    let free = survey.most_called(frees);
    let allocates = parts().filter(|f| Some(f.entry) != free && leads_to(f, inner_malloc));
    let malloc = survey.most_called(allocates);
    let others = survey.callers(inner_malloc);
    let others = others.filter(|f| {
        Some(f.entry) != malloc && !survey.at(malloc).is_some_and(|m| m.calls(Some(f.entry)))
    });
    found.calloc = (survey.saying("__libc_calloc"))
        .or_else(|| only(survey.callers(survey.saying("__libc_calloc2"))))
        .or_else(|| survey.most_called(others));
    // It masks the flags out of the size that precedes the object, and tests two of them.
    found.malloc_usable_size = only(survey.all().filter(|f| {
        f.instructions < SHORT
            && f.callees.is_empty()
            && f.argument_fields.contains(&-8)
            && [!7, 2, 1].iter().all(|&constant| f.has(constant))
    }));
    (found.malloc, found.free) = (malloc, free);
}

/// All of these share one inner function. `valloc` and `pvalloc` load the size of a page.
fn aligned_allocator(survey: &Survey, found: &mut Functions) {
    let shared = survey.saying("_mid_memalign");
    let entries = || survey.callers(shared).filter(|f| !f.reads_global_word);
    let errors = |f: &Traits| (f.has(EINVAL as u64), f.has(ENOMEM as u64));
    found.memalign = only(entries().filter(|f| errors(f) == (false, false)));
    found.posix_memalign = only(survey.callers(shared).filter(|f| errors(f) == (true, true)));
    found.aligned_alloc = only(
        survey
            .callers(shared)
            .filter(|f| errors(f) == (true, false)),
    );
}

fn wrappers(survey: &Survey, found: &mut Functions) {
    let making = |number| {
        let all = survey.all();
        all.filter(move |f| f.only_makes(number) && f.callees.is_empty())
    };
    let short = |number| survey.most_called(making(number).filter(|f| f.instructions < SHORT));
    found.mmap = survey.most_called(making(libc::SYS_mmap).filter(|f| f.has(0xfff)));
    found.munmap = short(libc::SYS_munmap);
    let wrapping = |numbers: &[libc::c_long]| -> Vec<Vaddr> {
        let wraps = |f: &&Traits| numbers.iter().any(|&number| f.only_makes(number));
        let all = survey.all().filter(|f| f.instructions < 2 * SHORT);
        all.filter(wraps).map(|f| f.entry).collect()
    };
    found.transfers = wrapping(TRANSFERS);
    found.executions = wrapping(&[libc::SYS_execve, libc::SYS_execveat]);
    // The child of `posix_spawn` shares the thread's state, so the domain is opened before it starts.
    let spawns = survey
        .all()
        .filter(|f| f.calls(found.mmap) && f.calls(found.munmap) && f.has(SPAWN_FLAGS as u64));
    found.executions.extend(spawns.map(|f| f.entry));
    found.errno = survey.at(found.mmap).and_then(|f| f.thread_store);
    found.mremap = short(libc::SYS_mremap);
    found.prctl = short(libc::SYS_prctl);
    found.syscall = short(FIRST_ARGUMENT);
    found.sigaction = only(making(libc::SYS_rt_sigaction).filter(|f| f.has(SA_RESTORER)));
    found.pthread_sigmask = only(
        making(libc::SYS_rt_sigprocmask)
            .filter(|f| f.has(INTERNAL_SIGNALS) || f.has(!INTERNAL_SIGNALS)),
    );
}

fn jumps(survey: &Survey, found: &mut Functions) {
    let on_buffers = || {
        let all = survey.all();
        all.filter(|f| f.mangles_pointers && f.argument_fields.contains(&SAVED_RIP))
    };
    found.setjmp = only(on_buffers().filter(|f| !f.switches_stack && f.instructions < SHORT));
    // The entries restore the signal mask, and then call these. The fortified one asks the kernel
    // for the alternate stack. The copy that cancels threads comes after the public one.
    let wrapper = found.pthread_sigmask;
    let restores_mask = |f: &&Traits| {
        survey
            .callees(Some(f.entry))
            .any(|next| next.calls(wrapper))
    };
    let entry = |is_fortified: bool| {
        let inner = on_buffers().filter(|f| f.switches_stack);
        let inner = inner.filter(|f| f.only_makes(libc::SYS_sigaltstack) == is_fortified);
        let callers = inner.flat_map(|f| survey.callers(Some(f.entry)));
        callers.filter(restores_mask).map(|f| f.entry).min()
    };
    (found.longjmp, found.longjmp_chk) = (entry(false), entry(true));
}

fn processes(survey: &Survey, found: &mut Functions) {
    let makes = |f: &Traits, number| f.system_calls.contains(&(number as u64));
    let all = || survey.all();
    found.fork = only(all().filter(|f| makes(f, libc::SYS_clone) && f.has(FORK_FLAGS as u64)));
    found.start_thread =
        only(all().filter(|f| makes(f, libc::SYS_exit) && makes(f, libc::SYS_set_robust_list)));
    found.has_threads =
        all().any(|f| makes(f, libc::SYS_exit) && f.calls_pointer && f.system_calls.len() > 2);
    found.vfork = only(all().filter(|f| f.only_makes(libc::SYS_vfork) && f.callees.is_empty()));
    // The function that starts the thread may be inlined in the one that maps its stack.
    let is_start = |at: &Vaddr| Some(*at) == found.start_thread;
    let starter = only(all().filter(|f| f.addresses.iter().any(is_start)));
    let maps = |f: &Traits| f.calls(found.mmap);
    let is_outer = survey.at(starter).is_some_and(maps) || survey.callees(starter).any(maps);
    found.pthread_create = if is_outer {
        starter
    } else {
        only(survey.callers(starter))
    };
    // It calls the destructors of thread-specific data, in blocks of 32, and frees the blocks.
    found.end_thread = only(
        (survey.callees(found.start_thread))
            .filter(|f| f.calls_pointer && f.calls(found.free) && f.has(32)),
    );
    // What ld.so would do with its variables, a static program does just before its constructors.
    let is_loader = |f: &Traits| survey.says(f, "LD_LIBRARY_PATH") && survey.says(f, "LD_BIND_NOW");
    found.init_first = only(
        all().filter(|f| f.instructions < SHORT && survey.callees(Some(f.entry)).any(is_loader)),
    );
}

/// Four functions install a context. Only the first phase calls personality routines itself.
fn unwinder(survey: &Survey, found: &mut Functions) {
    let installing = || survey.all().filter(|f| f.saves_results && f.switches_stack);
    let raise = only(installing().filter(|f| f.calls_pointer));
    let others = installing().filter(|f| !f.calls_pointer && !f.calls(raise));
    found.unwind_resume = survey.most_called(others);
    found.unwind_raise = raise;
    found.unwind_rethrow = only(installing().filter(|f| f.calls(raise)));
    // If nothing catches an exception, `__cxa_throw` ends with these two calls.
    let mut throwers = survey.callers(raise).filter(|f| {
        f.has(CXX_EXCEPTION_CLASS)
            || survey
                .callees(Some(f.entry))
                .any(|f| f.has(CXX_EXCEPTION_CLASS))
    });
    let thrower = throwers
        .next()
        .and_then(|f| survey.cfg.function_at(f.entry));
    let branches = thrower.map_or(&[][..], |f| survey.cfg.branches_in(f));
    let targets = branches
        .iter()
        .map(|branch| survey.cfg.resolve(branch.target));
    let mut after = targets
        .skip_while(|target| *target != raise)
        .skip(1)
        .flatten();
    (found.begin_catch, found.terminate) = (after.next(), after.next());
}
