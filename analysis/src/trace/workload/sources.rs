//! Tells the tracer which files, variables and values are secret or public.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::spec::{Origin, Spec};
use crate::trace::config::Writer;

/// The longest value that the tracer looks for, with a line's end.
const LARGEST_VALUE_FILE: u64 = 130;
/// A longer secret is known by this many bytes at each end of its first lines.
const EXCERPT: usize = 16;
const EXCERPTED_LINES: usize = 32;
const EXCERPTED_BYTES: u64 = 16 << 20;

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

/// The lines around a key in PEM are the same for every key.
fn secret_lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines()
        .filter(|line| !line.is_empty() && !line.starts_with("-----"))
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
            Ok(text) => secret_lines(text).for_each(|line| self.add_value(line.as_bytes())),
            Err(_) => self.add_value(&bytes),
        }
    }
}

fn start_of(path: PathBuf) -> Option<Vec<u8>> {
    let file = path.is_file().then(|| File::open(path))?.ok()?;
    let mut bytes = Vec::new();
    file.take(EXCERPTED_BYTES).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// Values that stand for a secret which is too long to be looked for whole.
pub fn excerpts(spec: &Spec) -> BTreeSet<Vec<u8>> {
    let contents: Box<dyn Iterator<Item = Vec<u8>>> = match &spec.origin {
        Origin::File(glob) => {
            let paths = glob::glob(glob).into_iter().flatten().flatten();
            Box::new(paths.filter_map(start_of))
        }
        Origin::Environment(name) => {
            Box::new(env::var_os(name).map(OsStringExt::into_vec).into_iter())
        }
        _ => return BTreeSet::new(),
    };
    let long = contents.filter(|bytes| bytes.len() as u64 > LARGEST_VALUE_FILE - 2);
    let lines = long.flat_map(|bytes| match str::from_utf8(&bytes) {
        Ok(text) => Vec::from_iter(secret_lines(text).take(EXCERPTED_LINES).map(Vec::from)),
        Err(_) => vec![bytes],
    });
    let ends = lines.take(EXCERPTED_LINES).flat_map(|line| {
        let size = EXCERPT.min(line.len());
        [line[..size].to_vec(), line[line.len() - size..].to_vec()]
    });
    ends.collect()
}

/// Files are looked at anew for each process, since a workload may make them.
pub fn write(out: &mut Writer, number: usize, spec: &Spec, with_excerpts: bool) {
    let mut entries = Entries {
        out,
        number,
        is_public: spec.is_public,
    };
    if with_excerpts {
        excerpts(spec).iter().for_each(|one| entries.add_value(one));
    }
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
