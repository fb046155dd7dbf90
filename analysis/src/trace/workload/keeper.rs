//! Ends a workload's processes if harden is killed.
//!
//! After SIGKILL harden can end nothing, and a daemon is in no group that a signal would reach. So
//! a keeper stands between harden and each workload's shell. It adopts the workload's orphans, and
//! kills all that descends from it once its line to harden closes.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use super::processes;

const TICK: Duration = Duration::from_millis(10);

/// Dropping it ends what is left of the workload.
pub struct Keeper(UnixStream);

impl Keeper {
    /// Call it only during an [`processes::Adoption`].
    pub fn start(mut shell: Command) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        theirs.set_read_timeout(Some(TICK))?;
        // SAFETY: the keeper takes no lock but `malloc`'s, which glibc resets in a fork.
        unsafe {
            shell.pre_exec(move || {
                libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1);
                match libc::fork() {
                    ..0 => Err(io::Error::last_os_error()),
                    0 => Ok(()),
                    shell => keep(shell as u32, &theirs),
                }
            });
        }
        shell.spawn()?;
        Ok(Self(ours))
    }

    /// The shell's, once it has ended.
    pub fn status(&mut self) -> io::Result<Option<ExitStatus>> {
        let mut status = [0; 4];
        match self.0.read_exact(&mut status) {
            Ok(()) => Ok(Some(ExitStatus::from_raw(i32::from_ne_bytes(status)))),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// Leaves harden's group and terminal, and closes its files: a copy would keep their pipes open.
fn detach(line: RawFd) {
    let entries = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    let files = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let files: Vec<RawFd> = files.filter(|&file| file != line).collect();
    // SAFETY: `all` outlives the calls, and the keeper never returns to the owners of the files.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::sigprocmask(libc::SIG_SETMASK, &all, std::ptr::null_mut());
        libc::setsid();
        for file in files {
            libc::close(file);
        }
    }
}

fn keep(shell: u32, mut line: &UnixStream) -> ! {
    detach(line.as_raw_fd());
    let is_silence =
        |error: io::Error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted);
    while processes::has_children() && line.read(&mut [0]).is_err_and(is_silence) {
        while let Some((child, status)) = processes::reap() {
            if child == shell {
                line.write_all(&status.to_ne_bytes()).ok();
            }
        }
    }
    processes::end_processes();
    // SAFETY: this call touches no memory.
    unsafe { libc::_exit(0) }
}
