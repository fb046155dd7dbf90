//! Where a secret is read from.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use harden_limits::{ReadError, SECRET};

use crate::{Error, printable};

pub enum Spec {
    File(OsString),
    Env(OsString),
    Stdin,
}

/// The content of one file, variable or stream.
pub(crate) struct Input {
    /// Safe to print.
    pub name: String,
    pub bytes: Vec<u8>,
}

impl Spec {
    pub fn parse(text: &OsStr) -> Result<Self, Error> {
        let mut parts = text.as_bytes().splitn(2, |&byte| byte == b':');
        match (parts.next(), parts.next().map(OsStr::from_bytes)) {
            (Some(b"file"), Some(glob)) if !glob.is_empty() => Ok(Self::File(glob.into())),
            (Some(b"env"), Some(name)) if !name.is_empty() => Ok(Self::Env(name.into())),
            (Some(b"stdin"), None) => Ok(Self::Stdin),
            (Some(b"random"), None) => Err(Error::TraceOnlySpec("random")),
            (Some(b"symbol"), Some(_)) => Err(Error::TraceOnlySpec("symbol:")),
            (Some(b"arg"), Some(_)) => Err(Error::TraceOnlySpec("arg:")),
            _ => Err(Error::UnknownSpec),
        }
    }

    /// Checks that the source exists, without consuming it.
    pub(crate) fn check(&self) -> Result<(), Error> {
        match self {
            Self::File(glob) => matching_files(glob).map(drop),
            Self::Env(name) => read_variable(name).map(drop),
            Self::Stdin => Ok(()),
        }
    }

    pub(crate) fn read(&self) -> Result<Vec<Input>, Error> {
        match self {
            Self::File(glob) => matching_files(glob)?
                .iter()
                .map(|path| {
                    let name = printable(path.as_os_str().as_bytes());
                    input(name, harden_limits::read_stream(path, SECRET))
                })
                .collect(),
            Self::Env(name) => Ok(vec![read_variable(name)?]),
            Self::Stdin => Ok(vec![input("stdin".into(), read_standard_input())?]),
        }
    }
}

fn matching_files(glob: &OsStr) -> Result<Vec<PathBuf>, Error> {
    let name = printable(glob.as_bytes());
    // A file's own name wins, so that brackets in a path need no escaping.
    match fs::metadata(glob) {
        Ok(metadata) if metadata.is_dir() => {
            let problem = "is a directory; name the files in it, as in file:DIRECTORY/*.key";
            return Err(Error::secret(&name, problem));
        }
        Ok(_) => return Ok(vec![Path::new(glob).into()]),
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            return Err(unreadable(&name, &cause));
        }
        Err(_) => {}
    }
    let mut files = glob::glob(&glob.to_string_lossy())
        .map_err(|cause| Error::secret(&name, format!("not a valid pattern: {}", cause.msg)))?
        .collect::<Result<Vec<_>, _>>()
        .map_err(|cause| unreadable(&name, cause.error()))?;
    files.retain(|path| !path.is_dir());
    if files.is_empty() {
        return Err(Error::secret(&name, "matches no file; check the path"));
    }
    Ok(files)
}

fn read_variable(variable: &OsStr) -> Result<Input, Error> {
    let name = format!("env:{}", printable(variable.as_bytes()));
    let value = env::var_os(variable)
        .ok_or_else(|| Error::secret(&name, "the variable is not set; export it to harden"))?;
    let bytes = value.into_vec();
    Ok(Input { name, bytes })
}

fn read_standard_input() -> Result<Vec<u8>, ReadError> {
    let mut bytes = Vec::new();
    SECRET.check(io::stdin().take(SECRET.most + 1).read_to_end(&mut bytes)?)?;
    Ok(bytes)
}

fn input(name: String, read: Result<Vec<u8>, ReadError>) -> Result<Input, Error> {
    match read {
        Ok(bytes) => Ok(Input { name, bytes }),
        Err(ReadError::Io(cause)) => Err(unreadable(&name, &cause)),
        Err(problem) => Err(Error::secret(&name, problem.to_string())),
    }
}

fn unreadable(name: &str, cause: &io::Error) -> Error {
    Error::secret(
        name,
        format!("cannot read it: {cause}; check the path and its permissions"),
    )
}
