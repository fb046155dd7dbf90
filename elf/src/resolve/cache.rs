//! Reads the list of installed libraries that `ldconfig` writes.

use std::path::PathBuf;

use crate::records::{is_string_at, string_at, u32_at, u64_at};

pub(super) const PATH: &str = "/etc/ld.so.cache";

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const HEADER_SIZE: usize = 48;
const ENTRY_SIZE: usize = 24;
/// The flags of a glibc library for x86-64.
const X86_64_LIBC6: u32 = 0x0303;

/// The best file for a name. `subfolders` are the processor's, best first, ending with the empty one.
pub(super) fn look_up(cache: &[u8], name: &str, subfolders: &[PathBuf]) -> Option<PathBuf> {
    let cache = skip_old_format(cache).filter(|cache| cache.starts_with(MAGIC))?;
    let count = u32_at(cache.get(..HEADER_SIZE)?, MAGIC.len()) as usize;
    let ranked = cache[HEADER_SIZE..]
        .chunks_exact(ENTRY_SIZE)
        .take(count)
        .filter_map(|entry| {
            let [flags, key, value] = [0, 4, 8].map(|field| u32_at(entry, field));
            if flags != X86_64_LIBC6 || !is_string_at(cache, key.into(), name) {
                return None;
            }
            let end = cache
                .len()
                .min(value as usize + harden_limits::PATH.most as usize);
            let path = PathBuf::from(string_at(&cache[..end], value.into())?);
            let folder = path.parent()?;
            let is_generic = u64_at(entry, 16) == 0;
            let fits =
                |sub: &PathBuf| sub.as_os_str().is_empty() == is_generic && folder.ends_with(sub);
            Some((subfolders.iter().position(fits)?, path))
        });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, path)| path)
}

/// Before glibc 2.32 the cache starts with a copy in an older format.
fn skip_old_format(cache: &[u8]) -> Option<&[u8]> {
    if !cache.starts_with(OLD_MAGIC) {
        return Some(cache);
    }
    let count = u32_at(cache.get(..16)?, 12) as usize;
    cache.get((16 + 12 * count).next_multiple_of(8)..)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(entries: &[(u32, &str, u64)]) -> Vec<u8> {
        let mut table = [MAGIC, &(entries.len() as u32).to_le_bytes()].concat();
        table.resize(HEADER_SIZE, 0);
        let mut strings = Vec::new();
        for (flags, path, capability) in entries {
            let value = (HEADER_SIZE + entries.len() * ENTRY_SIZE + strings.len()) as u32;
            let key = value + path.rfind('/').unwrap() as u32 + 1;
            table.extend([*flags, key, value, 0].map(u32::to_le_bytes).concat());
            table.extend(capability.to_le_bytes());
            strings.extend(path.bytes().chain([0]));
        }
        [table, strings].concat()
    }

    #[test]
    fn picks_the_best_build_that_the_processor_runs() {
        let cache = cache(&[
            (0x0003, "/lib32/libx.so", 0),
            (X86_64_LIBC6, "/lib/glibc-hwcaps/x86-64-v4/libx.so", 1 << 62),
            (
                X86_64_LIBC6,
                "/lib/glibc-hwcaps/x86-64-v2/libx.so",
                1 << 62 | 1,
            ),
            (X86_64_LIBC6, "/lib/libx.so", 0),
        ]);
        let v2 = ["glibc-hwcaps/x86-64-v2".into(), PathBuf::new()];
        assert_eq!(
            look_up(&cache, "libx.so", &v2),
            Some("/lib/glibc-hwcaps/x86-64-v2/libx.so".into())
        );
        assert_eq!(
            look_up(&cache, "libx.so", &v2[1..]),
            Some("/lib/libx.so".into())
        );
        assert_eq!(look_up(&cache, "liby.so", &v2), None);

        let old = [OLD_MAGIC, &[0, 1, 0, 0, 0], &[0; 16], &cache].concat();
        assert_eq!(
            look_up(&old, "libx.so", &v2[1..]),
            Some("/lib/libx.so".into())
        );
        for length in 0..cache.len() {
            assert_eq!(look_up(&cache[..length], "libx.so", &v2[1..]), None);
        }
    }
}
