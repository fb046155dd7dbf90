//! How large an input may be, and a way to read one that cannot hang.
//!
//! A few bytes of a header can claim any count or size. Each limit lies far above what real files
//! need, and is checked before the work or the memory is spent.

mod read;

pub use read::{ReadError, open, read, read_rest, read_stream};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// The most that an input may have of something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub most: u64,
    /// What is counted, in the plural.
    unit: &'static str,
    fix: &'static str,
}

/// The caller knows the file's name and adds it.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("exceeds the limit of {} {}; {}", .0.most, .0.unit, .0.fix)]
pub struct Exceeded(Limit);

impl Limit {
    pub fn check(self, count: impl TryInto<u64>) -> Result<(), Exceeded> {
        let fits = count.try_into().is_ok_and(|count| count <= self.most);
        fits.then_some(()).ok_or(Exceeded(self))
    }

    /// For a limit that counts the length of something as a multiple of `whole`.
    pub fn check_multiple(self, length: u64, whole: u64) -> Result<(), Exceeded> {
        self.check(length.div_ceil(whole.max(1)))
    }
}

const fn limit(most: u64, unit: &'static str, fix: &'static str) -> Limit {
    Limit { most, unit, fix }
}

const REBUILD: &str = "it is probably damaged, so rebuild or reinstall it";
const STRIP: &str = "strip it, or check that it is the right file";
const WRONG_FILE: &str = "check that it is the right file";
const REPACK: &str = "unpack it, and audit the folder";

/// A file that is held in memory. `audit` reads a file in pieces, whatever its size.
pub const ELF_FILE: Limit = limit(4 * GIB, "bytes for an ELF file", STRIP);
/// Taking the execute permission from a run of pages adds two.
pub const SEGMENTS: Limit = limit(8192, "program headers", REBUILD);
pub const SECTIONS: Limit = limit(1 << 17, "sections", STRIP);
/// Linkers map each byte once.
pub const MAPPED_COPIES: Limit = limit(4, "times its own size in what it maps", REBUILD);
pub const EXECUTABLE_BYTES: Limit = limit(4 * GIB, "executable bytes", REBUILD);
pub const DYNAMIC_ENTRIES: Limit = limit(1 << 14, "dynamic entries", REBUILD);
pub const SYMBOLS: Limit = limit(1 << 24, "symbols in one table", STRIP);
pub const RELOCATIONS: Limit = limit(1 << 24, "relocations", REBUILD);
/// Any number of records may name one long string.
pub const NAME_COPIES: Limit = limit(16, "times the size of a table in its names", STRIP);
pub const NAME_BYTES: Limit = limit(GIB, "bytes of names in one table", STRIP);
pub const VERSION_RECORDS: Limit = limit(1 << 16, "records of symbol versions", REBUILD);
/// Notes and the loader's tables, which the editor packs anew.
pub const MOVED_TABLES: Limit = limit(256, "notes and tables", REBUILD);
pub const INITIALISERS: Limit = limit(1 << 22, "constructors and destructors", REBUILD);
/// Each edit of a file adds one to the linker's.
pub const UNWIND_TABLES: Limit = limit(256, "unwind tables", REBUILD);
/// These three bound the effort of explaining sequences. Past one, sequences are still reported, but
/// may lack a function or have the class `unknown`.
pub const AUDITED_TABLE_BYTES: u64 = 256 * MIB;
pub const CLASSIFIED_BYTES: u64 = 64 * MIB;
pub const CONSULTED_HEADERS: u64 = 1 << 25;
/// Real files hold dozens. This keeps one that holds nothing else from using up the memory.
pub const SEQUENCES: u64 = 200_000;

/// The longest path that Linux opens.
pub const PATH: Limit = limit(4 * KIB, "bytes for the name of a library", REBUILD);
pub const LOADER_STRINGS: Limit = limit(MIB, "bytes of library names and search paths", REBUILD);
pub const SEARCH_FOLDERS: Limit = limit(4096, "folders in a search path", "list fewer");
pub const LOADER_CACHE: Limit = limit(64 * MIB, "bytes for a cache", "run ldconfig again");
pub const LOADER_CONFIGURATION: Limit = limit(MIB, "bytes for ld.so.conf", WRONG_FILE);
pub const LOADER_INCLUDES: Limit = limit(1024, "files that ld.so.conf includes", "join some");

/// These two are the defaults of `--max-unpacked` and `--max-depth`.
pub const UNPACKED_BYTES: &str = "8G";
pub const ARCHIVE_DEPTH: u32 = 10;
/// The most history that a compressed stream may ask for. `xz -9` needs an eighth of it.
pub const WINDOW_BYTES: u64 = 512 * MIB;
/// The tar reader keeps long names and extended headers in memory, whatever size they claim.
pub const TAR_HEADER_BYTES: u64 = 16 * MIB;
/// With the names of the archives around it, which each of its members repeats.
pub const MEMBER_PATH: Limit = limit(64 * KIB, "bytes for the path of a member", REPACK);
pub const ARCHIVE_FINDINGS: Limit = limit(1_000_000, "files and findings in one archive", REPACK);
pub const PACKAGE_LIST: Limit = limit(64 * MIB, "bytes for a list of files", WRONG_FILE);
pub const BASELINE: Limit = limit(256 * MIB, "bytes for a baseline", WRONG_FILE);

pub const PROFILE: Limit = limit(256 * MIB, "bytes for a profile", "trace fewer runs at once");
pub const LOG: Limit = limit(256 * MIB, "bytes for a log", "remove its repeated lines");
pub const MANIFEST: Limit = limit(256 * MIB, "bytes for a manifest", WRONG_FILE);

pub const MODEL: Limit = limit(256 * KIB, "bytes for a model", WRONG_FILE);
pub const MODEL_FUNCTIONS: Limit = limit(1 << 16, "functions in a model", "name fewer");
pub const MODEL_NAME_BYTES: Limit = limit(4 * MIB, "bytes of function names", "name fewer");
pub const MODEL_VERSIONS: Limit = limit(64, "other versions", "list fewer");

/// Room for a key log of 200,000 connections.
pub const SECRET: Limit = limit(256 * MIB, "bytes for a secret", "split it");
/// An RSA key of 16,384 bits takes 9 KiB.
pub const PRIVATE_KEY: Limit = limit(64 * KIB, "bytes for a private key", WRONG_FILE);
const DECRYPT: &str = "decrypt the key with `openssl pkey`";
pub const KEY_ROUNDS: Limit = limit(10_000_000, "rounds of PBKDF2", DECRYPT);
pub const KEY_MEMORY: Limit = limit(GIB, "bytes that scrypt works through", DECRYPT);
