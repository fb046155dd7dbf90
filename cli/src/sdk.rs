//! `harden sdk`: writes the C library as a prefix that can be moved.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use harden_analysis::shown;
use harden_runtime::groups;
use serde_json::json;

use crate::interrupt;
use crate::output::{self, Format};
use crate::publish::{folder_of, write_file};
use crate::swap::Swap;

const FOLDERS: [&str; 4] = ["", "include", "lib", "lib/pkgconfig"];
const FILES: [(&str, &[u8]); 4] = [
    ("include/harden.h", groups::HEADER.as_bytes()),
    ("lib/libharden.a", groups::STATIC),
    ("lib/libharden.so.1", groups::SHARED),
    ("lib/pkgconfig/harden.pc", groups::PKG_CONFIG.as_bytes()),
];
const LINK: &str = "lib/libharden.so";

#[derive(clap::Args)]
pub struct Args {
    /// A new or empty folder, or one that this command wrote before
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

fn names() -> Vec<&'static str> {
    FILES.iter().map(|file| file.0).chain([LINK]).collect()
}

/// The prefix is replaced whole, so it may hold nothing else.
fn is_replaceable(prefix: &Path) -> bool {
    let is_among = |path: &Path, names: &[&str]| names.iter().any(|name| prefix.join(name) == path);
    let files = names();
    let is_known = |path: &Path| is_among(path, if path.is_dir() { &FOLDERS } else { &files });
    FOLDERS.iter().all(|name| {
        fs::read_dir(prefix.join(name)).map_or_else(
            |error| error.kind() == io::ErrorKind::NotFound,
            |mut entries| entries.all(|entry| entry.is_ok_and(|entry| is_known(&entry.path()))),
        )
    })
}

fn write(prefix: &Path) -> io::Result<()> {
    let staging = interrupt::temporary_folder(folder_of(prefix))?;
    let staged = staging.path().join("prefix");
    let _uninterrupted = interrupt::hold_off();
    for name in FOLDERS {
        fs::create_dir(staged.join(name))?;
        fs::set_permissions(staged.join(name), Permissions::from_mode(0o755))?;
    }
    for (name, bytes) in FILES {
        write_file(&staged.join(name), bytes, 0o644)?;
    }
    symlink("libharden.so.1", staged.join(LINK))?;
    let swap = Swap::new(&staged, prefix)?;
    swap.apply().or_else(|error| swap.undo().and(Err(error)))
}

pub fn run(args: &Args, format: Format) -> Result<ExitCode> {
    let at = shown(&args.folder);
    let unwritable = || format!("{at}: cannot be written; name a folder inside a writable one");
    let prefix = fs::canonicalize(&args.folder).or_else(|_| path::absolute(&args.folder));
    let prefix = prefix.with_context(unwritable)?;
    ensure!(
        is_replaceable(&prefix),
        "{at}: is, or holds, something that `harden sdk` did not write; name a new folder"
    );
    write(&prefix).with_context(unwritable)?;
    let pkg_config_path = prefix.join("lib/pkgconfig");
    let result = json!({
        "schema": 1,
        "kind": "sdk",
        "harden_version": env!("CARGO_PKG_VERSION"),
        "prefix": prefix.to_string_lossy(),
        "pkg_config_path": pkg_config_path.to_string_lossy(),
        "files": names(),
    });
    output::print(format, &result, |out| {
        writeln!(out, "Wrote the C library to {}", shown(&prefix))?;
        let path = shown(&pkg_config_path);
        writeln!(out, "Add {path} to PKG_CONFIG_PATH, and then run:")?;
        writeln!(out, "  cc program.c $(pkg-config --cflags --libs harden)")
    })?;
    Ok(ExitCode::SUCCESS)
}
