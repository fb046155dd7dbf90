//! Pauses every thread of a process, and lets it go on as it was.
//!
//! `PTRACE_SEIZE` and `PTRACE_INTERRUPT` send no signal, so a stopped process stays stopped, its
//! parent hears nothing, and the kernel resumes the threads even if the scanner is killed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use crate::Error;

/// How long a thread in an uninterruptible wait may keep the others paused.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Paused {
    pid: i32,
    /// For each thread, the signal that it was about to take, or 0.
    threads: BTreeMap<i32, i32>,
}

impl Paused {
    pub fn new(pid: i32) -> Result<Self, Error> {
        let threads = BTreeMap::new();
        let mut paused = Self { pid, threads };
        // A running thread can start another, so list them until no new one appears.
        while paused.pause_new_threads()? {}
        Ok(paused)
    }

    pub fn tids(&self) -> impl Iterator<Item = i32> {
        self.threads.keys().copied()
    }

    fn pause_new_threads(&mut self) -> Result<bool, Error> {
        let pid = self.pid;
        let failed = |cause| Error::process(pid, "pause it", cause);
        let mut seized = Vec::new();
        let mut outcome = Ok(());
        for tid in list_threads(pid).map_err(failed)? {
            if self.threads.contains_key(&tid) {
                continue;
            }
            match request(libc::PTRACE_SEIZE, tid, 0) {
                Ok(()) => {
                    // This fails only if the thread has died, which the wait below reports.
                    let _ = request(libc::PTRACE_INTERRUPT, tid, 0);
                    seized.push(tid);
                }
                Err(_) if has_exited(tid) => {}
                Err(cause) => {
                    outcome = Err(match tracer_of(tid) {
                        Some(tracer) => Error::Traced { pid, tracer },
                        None => failed(cause),
                    });
                    break;
                }
            }
        }
        // Wait even after a failure: only a thread that has stopped can be released.
        let deadline = Instant::now() + PATIENCE;
        for &tid in &seized {
            match wait_for_stop(tid, deadline) {
                Ok(signal) => self.threads.extend(signal.map(|signal| (tid, signal))),
                Err(cause) => outcome = outcome.and(Err(failed(cause))),
            }
        }
        outcome.map(|()| !seized.is_empty())
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        for (&tid, &signal) in &self.threads {
            // This fails only if the thread was killed meanwhile.
            let _ = request(libc::PTRACE_DETACH, tid, signal);
        }
    }
}

fn list_threads(pid: i32) -> io::Result<Vec<i32>> {
    let mut tids = Vec::new();
    for entry in fs::read_dir(format!("/proc/{pid}/task"))? {
        tids.extend(entry?.file_name().to_string_lossy().parse::<i32>());
    }
    Ok(tids)
}

fn status_field(tid: i32, field: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{tid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.trim().into())
}

fn has_exited(tid: i32) -> bool {
    status_field(tid, "State:").is_none_or(|state| state.starts_with(['Z', 'X']))
}

fn tracer_of(tid: i32) -> Option<i32> {
    let tracer = status_field(tid, "TracerPid:")?.parse().ok()?;
    (tracer != 0).then_some(tracer)
}

/// Gives the signal that the stop intercepted (0 for none), or nothing if the thread has exited.
fn wait_for_stop(tid: i32, deadline: Instant) -> io::Result<Option<i32>> {
    loop {
        let mut status = 0;
        // SAFETY: `status` is a valid place for the result.
        match unsafe { libc::waitpid(tid, &mut status, libc::__WALL | libc::WNOHANG) } {
            -1 => return Err(io::Error::last_os_error()),
            // A main thread's exit is not reported while other threads live.
            0 if has_exited(tid) => return Ok(None),
            0 if Instant::now() < deadline => thread::sleep(Duration::from_micros(100)),
            0 => {
                let problem = format!("thread {tid} is stuck in the kernel; try again later");
                return Err(io::Error::other(problem));
            }
            _ if !libc::WIFSTOPPED(status) => return Ok(None),
            _ if status >> 16 == libc::PTRACE_EVENT_STOP => return Ok(Some(0)),
            _ => return Ok(Some(libc::WSTOPSIG(status))),
        }
    }
}

fn request(request: libc::c_uint, tid: i32, data: i32) -> io::Result<()> {
    // SAFETY: seize, interrupt and detach take a number as data and touch none of our memory.
    match unsafe { libc::ptrace(request, tid, 0usize, libc::c_long::from(data)) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
