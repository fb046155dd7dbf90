//! Runs workloads, and listens to the processes that they launch.
//!
//! Each launch connects to a socket, reads its configuration, and sends facts; its forks share the
//! connection. Anybody may connect, but only harden's own descendants get an answer, since the
//! configuration holds the values of secrets.

use std::fs::{self, Permissions};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use harden_elf::printable;

use super::facts::Facts;
use super::folder::Folder;
use super::keeper::Keeper;
use super::processes::{self, Adoption};

const PACKET: usize = 32 << 10;
const KEPT_ERRORS: usize = 4096;
const SHOWN_LINES: usize = 10;
const TICK_MILLISECONDS: i32 = 10;
/// How long traced processes get to end by themselves, or after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);

pub struct Session<'a> {
    folder: &'a Folder,
    configure: &'a dyn Fn() -> Vec<u8>,
    listener: UnixListener,
    lines: Vec<UnixStream>,
    launches: usize,
    errors: (PipeReader, PipeWriter),
    last_errors: Vec<u8>,
    facts: Facts,
    keepers: Vec<Keeper>,
    _adoption: Adoption,
}

/// The packets of several processes on one connection never mix.
fn listen(path: &Path) -> io::Result<UnixListener> {
    fs::remove_file(path).ok();
    let mut address = libc::sockaddr_un {
        sun_family: libc::AF_UNIX as _,
        sun_path: [0; 108],
    };
    for (to, from) in (address.sun_path.iter_mut()).zip(path.as_os_str().as_encoded_bytes()) {
        *to = *from as _;
    }
    let check = |result| {
        (result >= 0)
            .then_some(result)
            .ok_or_else(io::Error::last_os_error)
    };
    // SAFETY: the descriptor is new and gets one owner, and the address has the size that is given.
    let listener = unsafe {
        let kind = libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC;
        let socket = check(libc::socket(libc::AF_UNIX, kind, 0))?;
        let listener = UnixListener::from_raw_fd(socket);
        let size = size_of_val(&address) as _;
        check(libc::bind(socket, (&raw const address).cast(), size))?;
        check(libc::listen(socket, libc::SOMAXCONN))?;
        listener
    };
    fs::set_permissions(path, Permissions::from_mode(0o777))?;
    Ok(listener)
}

fn peer_of(line: &UnixStream) -> i32 {
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let mut size = size_of_val(&peer) as libc::socklen_t;
    let (socket, place) = (line.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `peer` has the size that is given.
    unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            place,
            &mut size,
        )
    };
    peer.pid
}

/// Which of them can be read, after waiting a moment for any.
fn readable(files: impl Iterator<Item = RawFd>) -> Vec<bool> {
    let watch = |fd| libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    let mut all = Vec::from_iter(files.map(watch));
    // SAFETY: the list has the length that is given.
    unsafe { libc::poll(all.as_mut_ptr(), all.len() as _, TICK_MILLISECONDS) };
    all.iter().map(|file| file.revents != 0).collect()
}

impl<'a> Session<'a> {
    pub fn start(folder: &'a Folder, configure: &'a dyn Fn() -> Vec<u8>) -> io::Result<Self> {
        Ok(Self {
            folder,
            configure,
            listener: listen(&folder.socket)?,
            lines: Vec::new(),
            launches: 0,
            errors: io::pipe()?,
            last_errors: Vec::new(),
            facts: Facts::default(),
            keepers: Vec::new(),
            _adoption: Adoption::begin(),
        })
    }

    fn answer(&mut self) -> io::Result<()> {
        let (mut line, _) = self.listener.accept()?;
        if processes::is_ours(peer_of(&line)) {
            self.launches += 1;
            let configuration = (self.configure)();
            // A process that was killed meanwhile is for its workload to complain about.
            let sent = (configuration.chunks(PACKET)).try_for_each(|part| line.write_all(part));
            if sent.and_then(|()| line.shutdown(Shutdown::Write)).is_ok() {
                self.lines.push(line);
            }
        }
        Ok(())
    }

    /// Returns whether anything had come.
    fn receive(&mut self) -> Result<bool> {
        let own = [self.listener.as_raw_fd(), self.errors.0.as_raw_fd()];
        let ready = readable(
            own.into_iter()
                .chain(self.lines.iter().map(AsRawFd::as_raw_fd)),
        );
        let mut packet = [0; PACKET];
        for index in (0..self.lines.len())
            .rev()
            .filter(|index| ready[own.len() + index])
        {
            match self.lines[index].read(&mut packet) {
                Ok(size @ 1..) => self.facts.add_packet(&packet[..size])?,
                _ => drop(self.lines.swap_remove(index)),
            }
        }
        if ready[0] {
            self.answer()
                .context("cannot listen to a traced process; raise `ulimit -n`")?;
        }
        if ready[1] {
            let size = self.errors.0.read(&mut packet)?;
            self.last_errors.extend(&packet[..size]);
            (self.last_errors).drain(..self.last_errors.len().saturating_sub(KEPT_ERRORS));
        }
        Ok(ready.contains(&true))
    }

    fn wait_for_traced(&mut self, longest: Duration) -> Result<()> {
        let start = Instant::now();
        while (self.receive()? || !self.lines.is_empty()) && start.elapsed() < longest {
            while processes::reap().is_some() {}
        }
        Ok(())
    }

    fn last_words(&self) -> String {
        let text = String::from_utf8_lossy(&self.last_errors);
        let lines = Vec::from_iter(text.lines());
        let last = &lines[lines.len().saturating_sub(SHOWN_LINES)..];
        String::from_iter(last.iter().map(|line| format!("\n  {}", printable(line))))
    }

    pub fn run(&mut self, command: &str) -> Result<()> {
        let launches = self.launches;
        self.last_errors.clear();
        let mut shell = Command::new("/bin/sh");
        shell
            .arg("-c")
            .arg(command.replace("{}", &self.folder.launcher.to_string_lossy()))
            .stdout(Stdio::null())
            .stderr(self.errors.1.try_clone()?);
        let mut keeper = Keeper::start(shell).context("cannot start /bin/sh")?;
        let status = loop {
            self.receive()?;
            let lost =
                "the workload's parent was killed; let a workload end only its own processes";
            if let Some(status) = keeper.status().context(lost)? {
                break status;
            }
        };
        self.keepers.push(keeper);
        self.wait_for_traced(if status.success() { GRACE } else { GRACE / 10 })?;
        ensure!(
            status.success(),
            "the workload failed ({status}); make it work with the program's own path in place of \
             {{}}, and give it time, since a traced program is slow{}",
            self.last_words()
        );
        ensure!(
            self.launches > launches,
            "the workload never ran the launcher; start the program as {{}}, and not by its name{}",
            self.last_words()
        );
        Ok(())
    }

    /// Ends the processes that are left.
    pub fn finish(mut self) -> Result<Facts> {
        if processes::signal_all(libc::SIGTERM) {
            self.wait_for_traced(GRACE)?;
            processes::end_processes();
        }
        self.wait_for_traced(GRACE)?;
        Ok(self.facts)
    }
}
