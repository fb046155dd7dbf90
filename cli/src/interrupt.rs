//! Leaves no temporary folder and no half-replaced output after Ctrl-C, SIGTERM or a hang-up.
//!
//! The handler only notes the signal. A thread tidies up, and then lets the signal end the
//! process, so that a shell stops the loop or the script that ran us.

use std::ffi::c_int;
use std::io::{self, Read};
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{fs, thread};

use tempfile::TempDir;

/// A tracer that is still running can add a file while its folder is being removed.
const REMOVAL_ATTEMPTS: usize = 100;

static TEMPORARY: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
static RECEIVED: AtomicI32 = AtomicI32::new(0);
/// The pipe that wakes the thread.
static WAKE: AtomicI32 = AtomicI32::new(-1);

extern "C" fn note(signal: c_int) {
    if RECEIVED.swap(signal, SeqCst) == 0 {
        // SAFETY: `write` may be called in a handler, and the pipe is never closed.
        unsafe { libc::write(WAKE.load(SeqCst), [0u8].as_ptr().cast(), 1) };
    }
}

/// A workload would inherit `SIG_IGN`, but does not inherit a handler.
extern "C" fn ignore(_: c_int) {}

fn catch_signals() -> io::Result<()> {
    let (mut reader, writer) = io::pipe()?;
    WAKE.store(writer.into_raw_fd(), SeqCst);
    thread::Builder::new().spawn(move || {
        // A fork has the handler and the pipe too, so a byte may be none of our business.
        while reader.read_exact(&mut [0]).is_ok() {
            yield_if_interrupted();
        }
    })?;
    let handlers: [(_, extern "C" fn(c_int)); 4] = [
        (libc::SIGINT, note),
        (libc::SIGTERM, note),
        (libc::SIGHUP, note),
        // A write past the file size limit then fails like any other.
        (libc::SIGXFSZ, ignore),
    ];
    for (signal, handler) in handlers {
        // SAFETY: each does only what a handler may.
        unsafe {
            // What `nohup` or a shell has set to be ignored stays so.
            if libc::signal(signal, handler as *const () as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
    Ok(())
}

/// After a signal, tidies up and ends the process. Call it before exiting, and before reporting an
/// error: Ctrl-C also reaches the tracers, and their failure is no news.
pub fn yield_if_interrupted() {
    let signal = RECEIVED.load(SeqCst);
    if signal == 0 {
        return;
    }
    let folders = hold_off();
    harden_analysis::trace::workload::end_processes();
    for folder in folders.iter() {
        for _ in (0..REMOVAL_ATTEMPTS).take_while(|_| folder.exists()) {
            fs::remove_dir_all(folder).ok();
        }
    }
    // SAFETY: neither call touches memory.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    // The first process of a container is immune to its own signals.
    std::process::exit(128 + signal);
}

/// An interruption waits until the result is dropped.
pub fn hold_off() -> MutexGuard<'static, Vec<PathBuf>> {
    static HANDLER: Once = Once::new();
    // Without a handler the signal still ends the process, only less tidily.
    HANDLER.call_once(|| drop(catch_signals()));
    TEMPORARY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A private folder in `parent` that is removed when dropped, or on an interruption.
pub fn temporary_folder(parent: &Path) -> io::Result<TempDir> {
    let mut folders = hold_off();
    let folder = tempfile::Builder::new()
        .prefix(".harden-")
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .tempdir_in(parent)?;
    folders.push(folder.path().to_owned());
    Ok(folder)
}
