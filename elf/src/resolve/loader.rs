//! What a search depends on besides the files: how ld.so was built, and the processor.

use std::is_x86_feature_detected as has;
use std::path::{Path, PathBuf};

use crate::Image;

/// The interpreter that the ABI fixes, which is the one that loads a library.
pub(super) const STANDARD_INTERPRETER: &str = "/lib64/ld-linux-x86-64.so.2";
const UPSTREAM_FOLDERS: [&str; 2] = ["/lib64/", "/usr/lib64/"];

pub(super) struct Loader {
    pub system_folders: Vec<PathBuf>,
    /// The value of `$LIB`.
    pub lib: String,
    /// The value of `$PLATFORM`.
    pub platform: &'static str,
    /// What is tried below each folder, best first. The last is empty: the folder itself.
    pub subfolders: Vec<PathBuf>,
}

impl Loader {
    /// Each distribution compiles its own folders into ld.so, so they are read from its strings.
    pub fn describe(interpreter: Option<&Image>) -> Self {
        let standard = interpreter
            .is_none()
            .then(|| Image::open(Path::new(STANDARD_INTERPRETER)).ok())
            .flatten();
        let bytes = interpreter
            .or(standard.as_ref())
            .map_or(&[][..], Image::bytes);
        let strings: Vec<&str> = bytes
            .split(|&b| b == 0)
            .filter(|s| !s.is_empty())
            .filter_map(|s| str::from_utf8(s).ok())
            .collect();
        let is_folder = |s: &&str| s.starts_with('/') && s.ends_with('/') && s.contains("/lib");
        let mut folders: Vec<&str> = strings
            .iter()
            .copied()
            .skip_while(|s| !is_folder(s))
            .take_while(is_folder)
            .collect();
        if folders.is_empty() {
            folders = UPSTREAM_FOLDERS.to_vec();
        }
        let mentions = |text: &str| strings.iter().any(|s| s.contains(text));
        let platform = platform();
        let mut subfolders = Vec::new();
        let has_levels = mentions("glibc-hwcaps");
        if has_levels {
            subfolders.extend(
                (2..=level())
                    .rev()
                    .map(|level| format!("glibc-hwcaps/x86-64-v{level}").into()),
            );
        }
        if !has_levels || mentions("Legacy HWCAP") {
            subfolders.extend(legacy_subfolders(platform));
        }
        subfolders.push(PathBuf::new());
        Self {
            lib: folders[0]
                .rfind("/lib")
                .map_or("lib", |at| folders[0][at..].trim_matches('/'))
                .to_owned(),
            system_folders: folders.into_iter().map(PathBuf::from).collect(),
            platform,
            subfolders,
        }
    }
}

/// The processor's x86-64 micro-architecture level.
fn level() -> usize {
    let levels = [
        has!("cmpxchg16b") && has!("popcnt") && has!("ssse3") && has!("sse4.1") && has!("sse4.2"),
        has!("avx2")
            && has!("bmi1")
            && has!("bmi2")
            && has!("f16c")
            && has!("fma")
            && has!("lzcnt")
            && has!("movbe"),
        has!("avx512f")
            && has!("avx512bw")
            && has!("avx512cd")
            && has!("avx512dq")
            && has!("avx512vl"),
    ];
    1 + levels.iter().take_while(|&&reached| reached).count()
}

/// glibc replaces the kernel's name on Intel processors only.
fn platform() -> &'static str {
    let is_intel =
        || std::fs::read_to_string("/proc/cpuinfo").is_ok_and(|info| info.contains("GenuineIntel"));
    if level() >= 3 && is_intel() {
        "haswell"
    } else {
        "x86_64"
    }
}

/// Before 2.37, glibc also tries every combination of these names.
fn legacy_subfolders(platform: &str) -> Vec<PathBuf> {
    let mut names = vec!["x86_64", platform, "tls"];
    if platform == "haswell" && level() == 4 {
        names.insert(1, "avx512_1");
    }
    let combine = |set: usize| {
        (0..names.len())
            .rev()
            .filter(|bit| set >> bit & 1 != 0)
            .map(|bit| names[bit])
            .collect()
    };
    (1..1 << names.len()).rev().map(combine).collect()
}
