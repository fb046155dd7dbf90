//! Copies the readable and the closed memory of a paused process.
//!
//! `/proc/PID/mem` ignores protection keys and `MADV_DONTDUMP`, so it shows protected memory too.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::printable;

const PAGE: u64 = 4096;
const PAGEMAP_BATCH: u64 = 1 << 16;
const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
/// A guard page from `MADV_GUARD_INSTALL`, which pagemap also calls swapped.
const GUARD: u64 = 1 << 58;
/// Reading shared memory allocates its untouched pages, so only this much is read blindly.
const MAX_SHARED_BYTES: u64 = 256 << 20;

#[derive(Debug, Default)]
pub struct Mapping {
    range: Range<u64>,
    name: String,
    readable: bool,
    shared: bool,
    /// Whether any page is resident or swapped out.
    touched: bool,
    /// Device or kernel pages, which cannot be read from outside.
    device: bool,
    /// It has no permissions and is left out of core dumps, as a closed domain without keys is.
    closed: bool,
    pub protection_key: u8,
}

/// Consecutive pages of one mapping.
pub struct Region {
    pub address: u64,
    pub name: String,
    pub protection_key: u8,
    pub closed: bool,
    pub bytes: Vec<u8>,
}

impl Mapping {
    /// Such memory can hold what another process wrote, in pages that this one never touched.
    fn is_shared_memory(&self) -> bool {
        let names = ["/dev/zero", "/dev/shm/", "/memfd:", "/SYSV", "[anon_shmem:"];
        self.shared && names.iter().any(|name| self.name.starts_with(name))
    }
}

pub fn mappings(tid: i32) -> io::Result<Vec<Mapping>> {
    let smaps = fs::read(format!("/proc/{tid}/smaps"))?;
    parse_smaps(&String::from_utf8_lossy(&smaps))
        .filter(|mappings| !mappings.is_empty())
        .ok_or_else(|| io::Error::other("its smaps file lists no usable mappings"))
}

fn parse_smaps(text: &str) -> Option<Vec<Mapping>> {
    let mut mappings: Vec<Mapping> = Vec::new();
    for line in text.lines() {
        let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
        let Some(field) = first.strip_suffix(':') else {
            mappings.push(parse_heading(first, rest)?);
            continue;
        };
        let mapping = mappings.last_mut()?;
        let mut values = rest.split_whitespace();
        match field {
            "Rss" | "Swap" | "Shared_Hugetlb" | "Private_Hugetlb" => {
                mapping.touched |= values.next()? != "0";
            }
            "ProtectionKey" => mapping.protection_key = values.next()?.parse().ok()?,
            "VmFlags" => {
                let has = |flag| values.clone().any(|one| one == flag);
                mapping.device = has("io") || has("pf");
                mapping.closed = has("dd") && !["rd", "wr", "ex"].into_iter().any(has);
            }
            _ => {}
        }
    }
    Some(mappings)
}

fn parse_heading(range: &str, rest: &str) -> Option<Mapping> {
    let (start, end) = range.split_once('-')?;
    let mut fields = rest.splitn(5, ' ');
    let permissions = fields.next()?;
    let name = fields
        .nth(3)
        .map(str::trim_start)
        .filter(|name| !name.is_empty());
    Some(Mapping {
        range: u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?,
        name: printable(name.unwrap_or("anonymous").as_bytes()),
        // x86 has no write-only pages.
        readable: permissions.contains(['r', 'w']),
        shared: permissions.ends_with('s'),
        ..Mapping::default()
    })
}

pub fn read(tid: i32, mappings: &[Mapping], warnings: &mut Vec<String>) -> io::Result<Vec<Region>> {
    let memory = File::open(format!("/proc/{tid}/mem"))?;
    let pagemap = File::open(format!("/proc/{tid}/pagemap"))?;
    let mut regions = Vec::new();
    for mapping in mappings
        .iter()
        .filter(|mapping| (mapping.readable || mapping.closed) && !mapping.device)
    {
        if mapping.is_shared_memory() {
            if mapping.range.end - mapping.range.start <= MAX_SHARED_BYTES
                && let Ok(region) = read_region(&memory, mapping, mapping.range.clone())
            {
                regions.push(region);
                continue;
            }
            warnings.push(format!(
                "{}: only the pages of this shared memory that the process has touched were read",
                mapping.name
            ));
        }
        if mapping.touched {
            for range in touched_ranges(&pagemap, &mapping.range)? {
                regions.push(read_region(&memory, mapping, range)?);
            }
        }
    }
    Ok(regions)
}

fn read_region(memory: &File, mapping: &Mapping, range: Range<u64>) -> io::Result<Region> {
    let failed = |cause: &dyn std::fmt::Display| {
        io::Error::other(format!("{} at {:#x}: {cause}", mapping.name, range.start))
    };
    let length = (range.end - range.start) as usize;
    let mut bytes = Vec::new();
    bytes
        .try_reserve_exact(length)
        .map_err(|cause| failed(&cause))?;
    bytes.resize(length, 0);
    memory
        .read_exact_at(&mut bytes, range.start)
        .map_err(|cause| failed(&cause))?;
    Ok(Region {
        address: range.start,
        name: mapping.name.clone(),
        protection_key: mapping.protection_key,
        closed: mapping.closed,
        bytes,
    })
}

fn touched_ranges(pagemap: &File, range: &Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    let mut entries = Vec::new();
    let end = range.end / PAGE;
    for first in (range.start / PAGE..end).step_by(PAGEMAP_BATCH as usize) {
        entries.resize((end - first).min(PAGEMAP_BATCH) as usize * 8, 0);
        pagemap.read_exact_at(&mut entries, first * 8)?;
        for (page, entry) in (first..end).zip(entries.as_chunks::<8>().0) {
            let entry = u64::from_le_bytes(*entry);
            if entry & PRESENT_OR_SWAPPED == 0 || entry & GUARD != 0 {
                continue;
            }
            let address = page * PAGE;
            match ranges.last_mut() {
                Some(last) if last.end == address => last.end += PAGE,
                _ => ranges.push(address..address + PAGE),
            }
        }
    }
    Ok(ranges)
}

#[cfg(test)]
mod tests {
    #[test]
    fn smaps_gives_names_keys_and_use() {
        let text = "1000-3000 rw-p 00000000 00:00 0 \nRss:   4 kB\nProtectionKey:   2\n\
                    3000-4000 ---s 00000000 08:01 77     /a b: c\nRss:   0 kB\nVmFlags: sh io\n";
        let [keyed, file] = &super::parse_smaps(text).unwrap()[..] else {
            panic!("expected two mappings");
        };
        assert_eq!(
            (keyed.name.as_str(), keyed.protection_key),
            ("anonymous", 2)
        );
        assert!(keyed.readable && keyed.touched && !keyed.device);
        assert_eq!((file.name.as_str(), file.protection_key), ("/a b: c", 0));
        assert!(!file.readable && !file.touched && file.device);
    }
}
