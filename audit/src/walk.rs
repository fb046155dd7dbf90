//! Finds the files below the named paths, and shares them among threads.
//!
//! Each batch of files has a channel of its own, and the channels are read in order. So the report
//! is the same however the threads run, and a thread that gets ahead waits instead of piling up
//! results.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::{fs, io, mem, thread};

use walkdir::WalkDir;

use crate::entry::{Entry, Origin};
use crate::file::{self, Target};
use crate::{Options, names};

const MOST_THREADS: usize = 8;
const FILES_PER_BATCH: usize = 32;
const BATCHES_AHEAD: usize = 32;
/// Entries are handed over in groups, since waking a thread costs as much as scanning a small file.
const ENTRIES_PER_MESSAGE: usize = 32;
const MESSAGES_AHEAD: usize = 4;
/// `/proc` and `/sys` hold no programs, and reading their files can have effects.
const KERNEL_FILE_SYSTEMS: [i64; 2] = [0x9fa0, 0x6265_6572];

type Batch = Vec<Result<Target, Box<Entry>>>;

/// Audits files, archives and folders, and standard input for `-`. Entries come in a fixed order.
pub fn paths(paths: &[PathBuf], options: &Options, mut emit: impl FnMut(Entry)) {
    let (to_workers, jobs) = mpsc::channel::<(Batch, SyncSender<Vec<Entry>>)>();
    let (to_reader, results) = mpsc::sync_channel(BATCHES_AHEAD);
    let jobs = Mutex::new(jobs);
    let next_job = || jobs.lock().unwrap_or_else(PoisonError::into_inner).recv();
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        for _ in 0..threads.min(MOST_THREADS) {
            scope.spawn(|| {
                while let Ok((batch, results)) = next_job() {
                    work(batch, options, &results);
                }
            });
        }
        scope.spawn(move || {
            for path in paths {
                let mut targets = targets(path, options).peekable();
                while targets.peek().is_some() {
                    let batch = targets.by_ref().take(FILES_PER_BATCH).collect();
                    let (sender, receiver) = mpsc::sync_channel(MESSAGES_AHEAD);
                    if to_workers.send((batch, sender)).is_err()
                        || to_reader.send(receiver).is_err()
                    {
                        return;
                    }
                }
            }
        });
        results.into_iter().flatten().flatten().for_each(&mut emit);
    });
}

fn work(batch: Batch, options: &Options, results: &SyncSender<Vec<Entry>>) {
    let mut pending = Vec::new();
    let mut emit = |entry| {
        pending.push(entry);
        if pending.len() == ENTRIES_PER_MESSAGE {
            results.send(mem::take(&mut pending)).ok();
        }
    };
    for item in batch {
        match item {
            Ok(target) => file::audit(target, options, &mut emit),
            Err(failure) => emit(*failure),
        }
    }
    if !pending.is_empty() {
        results.send(pending).ok();
    }
}

fn targets<'a>(
    root: &'a Path,
    options: &'a Options,
) -> Box<dyn Iterator<Item = Result<Target, Box<Entry>>> + 'a> {
    if root == Path::new(file::STANDARD_INPUT) || !fs::metadata(root).is_ok_and(|m| m.is_dir()) {
        let name = root.file_name().map_or(root, Path::new);
        let target = Target {
            origin: Origin::new(names::from_path(root), names::from_path(name)),
            path: root.to_owned(),
            is_named: true,
        };
        let is_wanted = !options.exclusions.cover(&target.origin);
        return Box::new(is_wanted.then_some(Ok(target)).into_iter());
    }
    let origin = move |path: &Path| {
        let relative = path.strip_prefix(root).unwrap_or(path);
        Origin::new(names::from_path(path), names::from_path(relative))
    };
    let walk = WalkDir::new(root).sort_by_file_name().into_iter();
    let wanted = walk.filter_entry(move |found| {
        let is_left_out = found.file_type().is_dir()
            && (is_kernel_folder(found.path()) || options.exclusions.cover(&origin(found.path())));
        !is_left_out
    });
    Box::new(wanted.filter_map(move |found| match found {
        Ok(found) if found.file_type().is_file() => {
            let target = Target {
                origin: origin(found.path()),
                path: found.into_path(),
                is_named: false,
            };
            (!options.exclusions.cover(&target.origin)).then_some(Ok(target))
        }
        Ok(_) => None,
        Err(error) => {
            let origin = origin(error.path().unwrap_or(root));
            let cause = error.into_io_error().unwrap_or(io::ErrorKind::Other.into());
            Some(Err(Box::new(file::unreadable(origin, &cause))))
        }
    }))
}

fn is_kernel_folder(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|system| KERNEL_FILE_SYSTEMS.contains(&system.f_type))
}
