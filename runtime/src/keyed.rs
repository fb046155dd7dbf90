//! The runtimes for `--keyed-heap`, and what checked code needs to know of them.

macro_rules! built {
    ($name:literal) => {
        include_bytes!(concat!(env!("OUT_DIR"), $name))
    };
}

/// With `covers_all`, it is the allocator of the whole process.
pub fn library(covers_all: bool, falls_back: bool) -> &'static [u8] {
    match (covers_all, falls_back) {
        (false, false) => built!("/keyed.so"),
        (false, true) => built!("/keyed-fallback.so"),
        (true, false) => built!("/keyed-all.so"),
        (true, true) => built!("/keyed-all-fallback.so"),
    }
}

/// The runtime exports a stand-in under this prefix for each function whose ranges it checks.
pub const STAND_IN_PREFIX: &str = "harden_checked_";

/// As in `keyed/keyed.h`.
pub const BAND: i32 = 4;
pub const BAND_SHIFT: i32 = 44;
pub const KEY_SHIFT: i32 = 36;
pub const GRANULE: i64 = 16;
pub const WRITES: i32 = 1;
pub const MAY_PASS_END: i32 = 2;
/// Where the address of `keyed_check_entry` lies, from the shadow.
pub const CHECK_ENTRY: i64 = -8;

pub fn note(image: u64) -> String {
    format!("harden-checks 1 at {image:x}")
}
