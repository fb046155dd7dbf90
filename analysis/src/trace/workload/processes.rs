//! The processes that workloads start. Those whose parent ends stay harden's descendants, so even
//! a daemon can be found and ended.

use std::fs;
use std::process;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

const LONGEST_ENDING: Duration = Duration::from_secs(5);

static IS_ADOPTING: AtomicBool = AtomicBool::new(false);

/// While it lives, harden must start no other processes than workloads.
pub struct Adoption(());

impl Adoption {
    pub fn begin() -> Self {
        IS_ADOPTING.store(true, SeqCst);
        // SAFETY: this call touches no memory.
        unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) };
        Self(())
    }
}

impl Drop for Adoption {
    fn drop(&mut self) {
        end_processes();
        IS_ADOPTING.store(false, SeqCst);
        // SAFETY: this call touches no memory.
        unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 0) };
    }
}

fn parent_of(process: i32) -> Option<i32> {
    let status = fs::read(format!("/proc/{process}/stat")).ok()?;
    // The name before these fields may hold any byte.
    let fields = status.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(fields).ok()?.split(' ').nth(2)?.parse().ok()
}

pub fn is_ours(process: i32) -> bool {
    let mut ancestors = std::iter::successors(parent_of(process), |&child| parent_of(child));
    ancestors.any(|ancestor| ancestor as u32 == process::id())
}

/// Returns whether there was any.
pub fn signal_all(signal: i32) -> bool {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let ours: Vec<i32> = all.filter(|&process| is_ours(process)).collect();
    for &process in &ours {
        // SAFETY: this call touches no memory.
        unsafe { libc::kill(process, signal) };
    }
    !ours.is_empty()
}

/// A child that has ended, with its wait status.
pub fn reap() -> Option<(u32, i32)> {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    let child = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::__WALL) };
    (child > 0).then_some((child as u32, status))
}

/// Counts those that have ended and are not reaped yet.
pub fn has_children() -> bool {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: all zeros are a valid `siginfo_t`, which outlives the call.
    unsafe { libc::waitid(libc::P_ALL, 0, &mut std::mem::zeroed(), flags) == 0 }
}

/// Kills whatever is left of the workloads that are being traced, if any are.
pub fn end_processes() {
    let start = Instant::now();
    while IS_ADOPTING.load(SeqCst) && signal_all(libc::SIGKILL) && start.elapsed() < LONGEST_ENDING
    {
        sleep(Duration::from_millis(2));
        while reap().is_some() {}
    }
}
