//! What checked code needs to know of the runtime for `--keyed-heap`.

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
