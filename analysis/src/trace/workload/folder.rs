//! The folder with the launcher and the tracer. It holds no secret, so that a workload may become
//! another user and still reach it.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::Target;
use crate::trace::workspace::DYNAMORIO;

const TRACER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/workload-tracer.so"));
const LAUNCHER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/launcher"));

/// Leaves room for the rest of a socket's address.
const LONGEST_PARENT: usize = 80;

pub struct Folder {
    pub launcher: PathBuf,
    pub socket: PathBuf,
}

fn is_plain(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "/._+-".contains(letter)
}

/// Whether the folder may be made in this one. The launcher's path stands unquoted in commands.
pub fn can_hold_tracer(parent: &Path) -> bool {
    let is_open =
        |folder: &Path| fs::metadata(folder).is_ok_and(|m| m.permissions().mode() & 1 != 0);
    let text = parent.to_string_lossy();
    if text.len() > LONGEST_PARENT
        || !text.chars().all(is_plain)
        || !parent.ancestors().all(is_open)
    {
        return false;
    }
    let path = format!("{text}\0");
    // SAFETY: the path ends with a zero byte, and all zeros are a valid `statvfs`.
    unsafe {
        let mut system: libc::statvfs = std::mem::zeroed();
        libc::statvfs(path.as_ptr().cast(), &mut system) == 0
            && system.f_flag & libc::ST_NOEXEC == 0
    }
}

fn open_to_all(path: &Path) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

fn write(path: PathBuf, bytes: &[u8]) -> io::Result<PathBuf> {
    fs::write(&path, bytes)?;
    open_to_all(&path).map(|()| path)
}

impl Folder {
    pub fn fill(target: &Target, folder: &Path) -> io::Result<Self> {
        let programs = folder.join("bin");
        fs::create_dir(&programs)?;
        open_to_all(&programs)?;
        open_to_all(folder)?;
        let input = std::path::absolute(target.input.path())?;
        let name = input.file_name().unwrap_or_default().to_string_lossy();
        let name = name.replace(|letter| !is_plain(letter), "_");
        let socket = folder.join("socket");
        let dynamorio = write(folder.join("libdynamorio.so"), DYNAMORIO)?;
        let tracer = write(folder.join("harden-tracer.so"), TRACER)?;
        let options = format!(
            "-code_api -disable_traces -no_follow_children -client_lib '{};0;{}'",
            tracer.display(),
            socket.display()
        );
        let program = input.canonicalize()?;
        let fields: [&OsStr; 4] = [
            dynamorio.as_ref(),
            options.as_ref(),
            program.as_ref(),
            input.as_ref(),
        ];
        let fields = fields.map(|field| [field.as_encoded_bytes(), b"\0"].concat());
        write(folder.join("launch"), &fields.concat())?;
        Ok(Self {
            launcher: write(programs.join(name), LAUNCHER)?,
            socket,
        })
    }
}
