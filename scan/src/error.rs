//! The reasons why a scan cannot tell. Each names its subject and the fix, and no secret.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text is not repeated, since it may be a secret typed in place of a spec.
    #[error("a secret or passphrase must be given as file:GLOB, env:NAME or stdin")]
    UnknownSpec,
    #[error(
        "`{0}` names a source to trace, not a value to look for; use file:GLOB, env:NAME or stdin"
    )]
    TraceOnlySpec(&'static str),
    #[error("{name}: {problem}")]
    Secret { name: String, problem: String },
    #[error("process {0}: no such process, or it has exited; check --pid")]
    NoProcess(i32),
    #[error("process {pid}: already traced by process {tracer}; detach that debugger first")]
    Traced { pid: i32, tracer: i32 },
    #[error(
        "process {0}: no permission to inspect it; run as root, or as its owner where \
         kernel.yama.ptrace_scope is 0"
    )]
    Permission(i32),
    #[error("process {pid}: cannot {action}: {cause}")]
    Process {
        pid: i32,
        action: String,
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn secret(name: &str, problem: impl Into<String>) -> Self {
        Self::Secret {
            name: name.into(),
            problem: problem.into(),
        }
    }

    pub(crate) fn process(pid: i32, action: impl Into<String>, cause: io::Error) -> Self {
        match cause.raw_os_error() {
            Some(libc::ESRCH | libc::ENOENT) => Self::NoProcess(pid),
            Some(libc::EPERM | libc::EACCES) => Self::Permission(pid),
            _ => Self::Process {
                pid,
                action: action.into(),
                cause,
            },
        }
    }
}
