//! The folder with the launcher and the tracer. It holds no secret, so that a workload may become
//! another user and still reach it.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use harden_elf::Image;

use crate::Target;
use crate::profile::workload::TracedFile;
use crate::trace::workspace::DYNAMORIO;

static TRACER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/workload-tracer.so"));
static LAUNCHER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/launcher"));

/// Leaves room for the rest of a socket's address.
const LONGEST_PARENT: usize = 80;
/// Since glibc 2.33.
const NAME_OPTION: &str = "--argv0";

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

/// A sysroot's C library works only with its own dynamic linker, which is then run as the program.
fn loader_of_sysroot(target: &Target) -> Option<&Image> {
    let name = Path::new(target.input.interpreter()?).file_name()?.to_str();
    let loader = target.search_order().find(|image| image.soname() == name);
    loader.filter(|_| {
        target
            .images()
            .any(|image| image.installed_path().is_some())
    })
}

fn loader_arguments(
    target: &Target,
    loader: &Image,
    folder: &Path,
    input: PathBuf,
) -> io::Result<Vec<OsString>> {
    let links = folder.join("lib");
    fs::create_dir(&links)?;
    open_to_all(&links)?;
    let libraries = target.libraries.iter().chain(&target.module_libraries);
    let named = libraries.map(|library| (library.name.clone(), &library.image));
    let modules = (target.modules.iter()).map(|image| (TracedFile::name_of(image), image));
    for (name, image) in named.chain(modules) {
        if !name.contains('/') && !links.join(&name).exists() {
            symlink(image.path().canonicalize()?, links.join(name))?;
        }
    }
    // The C library opens more of its own files, which lie beside the dynamic linker.
    let mut search = links.into_os_string();
    search.push(":");
    search.push(loader.path().canonicalize()?.with_file_name(""));
    let mut arguments = vec!["--library-path".into(), search];
    if loader
        .bytes()
        .windows(NAME_OPTION.len())
        .any(|text| text == NAME_OPTION.as_bytes())
    {
        arguments.push(NAME_OPTION.into());
    }
    arguments.push(input.into());
    Ok(arguments)
}

impl Folder {
    pub fn fill(target: &Target, program: &Image, folder: &Path) -> io::Result<Self> {
        let programs = folder.join("bin");
        fs::create_dir(&programs)?;
        open_to_all(&programs)?;
        open_to_all(folder)?;
        let input = std::path::absolute(program.path())?;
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
        let real = input.canonicalize()?;
        let (program, arguments) = match loader_of_sysroot(target) {
            Some(loader) => (
                loader.path().canonicalize()?,
                loader_arguments(target, loader, folder, real)?,
            ),
            None => (real, Vec::new()),
        };
        let fields = [
            dynamorio.into(),
            options.into(),
            program.into(),
            input.into(),
        ];
        let fields = fields.into_iter().chain(arguments);
        let fields = Vec::from_iter(fields.map(|f| [f.as_encoded_bytes(), b"\0"].concat()));
        write(folder.join("launch"), &fields.concat())?;
        Ok(Self {
            launcher: write(programs.join(name), LAUNCHER)?,
            socket,
        })
    }
}
