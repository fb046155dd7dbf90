//! Tells the tracer which files, variables and values are secret or public.

use std::env;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::spec::{Origin, Spec};
use crate::trace::config::Writer;

/// The longest value that the tracer looks for, with a line's end.
const LARGEST_VALUE_FILE: u64 = 130;

/// As in `tracer/workload/settings.h`.
#[derive(Clone, Copy)]
pub enum Kind {
    Glob,
    File,
    Environment,
    Input,
    Random,
    Variable,
    ThreadLocal,
    Value,
    KeyFiles,
}

/// Writes the entries for one option.
pub struct Entries<'a> {
    pub out: &'a mut Writer,
    pub number: usize,
    pub is_public: bool,
}

fn is_wild(part: &OsStr) -> bool {
    part.as_encoded_bytes().iter().any(|b| b"*?[".contains(b))
}

fn escape(path: &Path) -> String {
    glob::Pattern::escape(&path.to_string_lossy())
}

/// The glob from the root: as it was written, and with the links in its plain folders followed.
fn absolute_globs(glob: &str) -> [String; 2] {
    let mut parts = Vec::from_iter(Path::new(glob).components());
    parts.retain(|part| *part != Component::CurDir);
    let plain = parts.iter().take_while(|part| !is_wild(part.as_os_str()));
    let (folders, rest) = parts.split_at(plain.count().min(parts.len().saturating_sub(1)));
    let mut written = env::current_dir().unwrap_or_default();
    written.extend(folders);
    let real = written.canonicalize().unwrap_or_else(|_| written.clone());
    let rest = PathBuf::from_iter(rest);
    [written, real].map(|folder| (Path::new(&escape(&folder)).join(&rest).display()).to_string())
}

impl Entries<'_> {
    pub fn add(&mut self, kind: Kind, [a, b, c]: [u64; 3], text: &str) {
        let numbers = [
            kind as u64,
            self.is_public.into(),
            self.number as u64,
            a,
            b,
            c,
        ];
        self.out.entry("source", &numbers, Some(Path::new(text)));
    }

    pub fn add_value(&mut self, bytes: &[u8]) {
        if !self.is_public {
            let digits = String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
            self.add(Kind::Value, [0; 3], &digits);
        }
    }

    fn add_file(&mut self, path: &Path) {
        let Ok(file) = fs::metadata(path) else {
            return;
        };
        let device = u64::from(libc::major(file.dev())) << 32 | u64::from(libc::minor(file.dev()));
        let birth = file.created().ok();
        let birth = birth.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let birth = birth.map_or(0, |time| time.as_nanos() as u64);
        self.add(Kind::File, [device, file.ino(), birth], "");
        if !file.is_file() || !(1..=LARGEST_VALUE_FILE).contains(&file.len()) {
            return;
        }
        let bytes = fs::read(path).unwrap_or_default();
        match str::from_utf8(&bytes) {
            // The lines around a key in PEM are the same for every key.
            Ok(text) => (text.lines().filter(|line| !line.starts_with("-----")))
                .for_each(|line| self.add_value(line.as_bytes())),
            Err(_) => self.add_value(&bytes),
        }
    }
}

/// Files are looked at anew for each process, since a workload may make them.
pub fn write(out: &mut Writer, number: usize, spec: &Spec) {
    let mut entries = Entries {
        out,
        number,
        is_public: spec.is_public,
    };
    match &spec.origin {
        Origin::File(glob) => {
            for pattern in absolute_globs(glob) {
                entries.add(Kind::Glob, [0; 3], &pattern);
            }
            for path in glob::glob(glob).into_iter().flatten().flatten() {
                entries.add_file(&path);
            }
        }
        Origin::Environment(name) => {
            entries.add(Kind::Environment, [0; 3], name);
            if let Some(value) = env::var_os(name) {
                entries.add_value(value.as_encoded_bytes());
            }
        }
        Origin::StandardInput => entries.add(Kind::Input, [0; 3], ""),
        Origin::Random => entries.add(Kind::Random, [0; 3], ""),
        Origin::KeyFiles => entries.add(Kind::KeyFiles, [0; 3], ""),
        Origin::Symbol(_) | Origin::Argument { .. } => {}
    }
}
