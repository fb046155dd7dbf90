//! Audits the executable memory of a running process.
//!
//! The bytes come from `/proc/PID/mem`, which also reads execute-only pages: a process may have
//! patched or generated its code. Files only supply names and instruction boundaries.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{ffi::OsStr, iter};

use harden_gadget_check::inspect::{self, Hazard, HazardKind, Inspection, Mapped};
use harden_gadget_check::{Code, Error, FileSource, Region, Source};

use crate::entry::{Entry, Origin};
use crate::{Options, names};

const PAGE: u64 = 4096;
/// The kernel answers calls to this page itself, and runs nothing that is in it.
const VSYSCALL: &[u8] = b"[vsyscall]";

/// A line of `/proc/PID/maps`.
struct Mapping {
    start: u64,
    end: u64,
    is_writable: bool,
    is_executable: bool,
    is_shared: bool,
    offset: u64,
    device: Vec<u8>,
    inode: u64,
    name: Vec<u8>,
}

impl Mapping {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (start, end) = text()?.split_once('-')?;
        let rights = text()?;
        Some(Self {
            start: hex(start)?,
            end: hex(end)?,
            is_writable: rights.contains('w'),
            is_executable: rights.contains('x'),
            is_shared: rights.contains('s'),
            offset: hex(text()?)?,
            device: text()?.into(),
            inode: text()?.parse().ok()?,
            name: fields.next().unwrap_or_default().trim_ascii_start().into(),
        })
    }

    fn label(&self) -> String {
        match self.name.as_slice() {
            [] => "[anonymous]".into(),
            name => names::from_bytes(name),
        }
    }

    /// Whether a store to this mapping changes `code`, as when a JIT maps its buffer twice.
    fn can_write(&self, code: &Self) -> bool {
        let file_end = |mapping: &Self| mapping.offset.saturating_add(mapping.end - mapping.start);
        let is_alias = self.is_shared
            && (self.inode, &self.device) == (code.inode, &code.device)
            && self.offset < file_end(code)
            && code.offset < file_end(self);
        self.is_writable && (self.start == code.start || is_alias)
    }

    /// The mapped file, if it can be had. What has its name now may be another one.
    fn open(&self, process: &Path) -> Option<FileSource> {
        let name = self.name.strip_prefix(b"/")?;
        let candidates = [
            process.join(format!("map_files/{:x}-{:x}", self.start, self.end)),
            process.join("root").join(OsStr::from_bytes(name)),
        ];
        candidates.iter().find_map(|path| {
            let metadata = fs::metadata(path).ok()?;
            let is_same = metadata.is_file() && metadata.ino() == self.inode;
            let file = is_same.then(|| File::open(path))?.ok()?;
            let size = metadata.len();
            Some(FileSource { file, size })
        })
    }

    /// Pages past the end of a file can be neither read nor run.
    fn region(&self, process: &Path) -> Region {
        let stored =
            |file: FileSource| file.size.saturating_sub(self.offset).next_multiple_of(PAGE);
        let length = self.open(process).map_or(u64::MAX, stored);
        Region {
            vaddr: self.start,
            offset: self.start,
            length: length.min(self.end - self.start),
        }
    }
}

struct Process {
    folder: PathBuf,
    memory: FileSource,
    mappings: Vec<Mapping>,
}

impl Process {
    fn open(pid: i32) -> io::Result<Self> {
        let leader = PathBuf::from(format!("/proc/{pid}"));
        // If the first thread has ended, only the others still show the memory.
        let threads = fs::read_dir(leader.join("task"))?.flatten();
        for folder in iter::once(leader).chain(threads.map(|thread| thread.path())) {
            let maps = fs::read(folder.join("maps"))?;
            if maps.is_empty() {
                continue;
            }
            let lines = maps.split(|&byte| byte == b'\n').filter(|l| !l.is_empty());
            let mut mappings: Vec<_> = (lines.map(Mapping::parse).collect::<Option<_>>())
                .ok_or(io::Error::other("its list of mappings is not understood"))?;
            mappings.retain(|mapping| mapping.name != VSYSCALL);
            if !mappings.is_sorted_by(|a, b| a.end <= b.start) {
                return Err(io::Error::other(
                    "its mappings changed while they were read",
                ));
            }
            let memory = FileSource {
                file: File::open(folder.join("mem"))?,
                size: u64::MAX,
            };
            return Ok(Self {
                folder,
                memory,
                mappings,
            });
        }
        Err(ErrorKind::NotFound.into())
    }

    fn is_read_only(&self, address: u64) -> bool {
        let index = self.mappings.partition_point(|m| m.end <= address);
        let holder = self.mappings.get(index).filter(|m| m.start <= address);
        holder.is_some_and(|holder| !self.is_writable(holder))
    }

    fn is_writable(&self, mapping: &Mapping) -> bool {
        self.mappings.iter().any(|other| other.can_write(mapping))
    }

    fn inspect(&self, code: &Code, parts: &[(&Mapping, Region)]) -> Result<Inspection, Error> {
        let mut found = Inspection::default();
        for &(mapping, region) in parts {
            let on_disk = mapping.open(&self.folder);
            // The vDSO is a whole ELF file.
            let mut image = Vec::new();
            if mapping.name == b"[vdso]" {
                image.resize(region.length as usize, 0);
                self.memory.read_at(region.offset, &mut image)?;
            }
            let image = image.as_slice();
            let mapped = Mapped {
                region,
                file_offset: mapping.offset,
                file: Some(on_disk.as_ref().map_or(&image, |file| file as &dyn Source)),
            };
            let sites = inspect::memory(code, &mapped, |word| self.is_read_only(word))?;
            found.sites.extend(sites);
            if self.is_writable(mapping) {
                let kind = match mapping.name.as_slice() {
                    b"[stack]" => HazardKind::ExecutableStack,
                    _ => HazardKind::WritableCode,
                };
                let vaddr = Some(mapping.start);
                found.hazards.push(Hazard { kind, vaddr });
            }
        }
        Ok(found)
    }
}

/// Emits an entry for each file that the process has mapped executable, for the vDSO, and for its
/// anonymous code. The process is not paused.
pub fn process(pid: i32, options: &Options, mut emit: impl FnMut(Entry)) {
    let process = match Process::open(pid) {
        Ok(process) => process,
        Err(error) => {
            let origin = Origin::new(format!("process {pid}"), String::new());
            return emit(Entry::error(origin, explain(&error)));
        }
    };
    let executable = process.mappings.iter().filter(|m| m.is_executable);
    let mut parts: Vec<_> = executable.map(|m| (m, m.region(&process.folder))).collect();
    let regions = parts.iter().map(|part| part.1).filter(|r| r.length > 0);
    let code = Code::new(&process.memory, regions.collect());
    parts.sort_by_key(|(mapping, _)| &mapping.name);
    for group in parts.chunk_by(|a, b| a.0.name == b.0.name) {
        let label = group[0].0.label();
        let relative = label.trim_start_matches('/').trim_end_matches(" (deleted)");
        let origin = Origin::new(label.clone(), relative.to_owned());
        if !options.exclusions.cover(&origin) {
            emit(Entry::of(origin, process.inspect(&code, group)));
        }
    }
}

fn explain(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::NotFound => {
            "no such process, or one that has ended or has no memory of its own; check the id"
                .into()
        }
        ErrorKind::PermissionDenied => "its memory may not be read; run as root, or as its owner \
                                        with kernel.yama.ptrace_scope set to 0"
            .into(),
        _ => format!("cannot be examined: {error}; try again"),
    }
}
