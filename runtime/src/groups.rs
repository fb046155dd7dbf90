//! The C library for page groups, as the files of a prefix.

pub static SHARED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libharden.so.1"));
pub static STATIC: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libharden.a"));
pub const HEADER: &str = include_str!("../groups/harden.h");
pub const PKG_CONFIG: &str = concat!(
    include_str!("../groups/harden.pc.in"),
    "Version: ",
    env!("CARGO_PKG_VERSION"),
    "\n"
);
