//! Finishes a step that SIGKILL cuts short, which only another process can do.

use std::io::{self, Read};
use std::ptr;

/// Runs `step`, and then `repair` even if harden is killed meanwhile. `repair` may run twice, and
/// may take no lock, since it can run in a fork that has none of the other threads.
pub fn with_repair<T, R>(step: impl FnOnce() -> T, repair: impl Fn() -> R) -> io::Result<(T, R)> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: the child only reads, runs `repair` and exits; glibc's `malloc` works in a fork.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(io::Error::last_os_error());
    }
    if child == 0 {
        drop(writer);
        reader.read_exact(&mut [0]).ok();
        repair();
        // SAFETY: this call touches no memory.
        unsafe { libc::_exit(0) };
    }
    // SAFETY: this call touches no memory. A kill of harden's whole group now spares the child.
    unsafe { libc::setpgid(child, child) };
    let results = (step(), repair());
    // SAFETY: neither call touches memory, and the child's id is ours until it is waited for.
    unsafe {
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, ptr::null_mut(), 0);
    }
    Ok(results)
}
