//! What a program's own code did with secrets under the user's workloads.
//!
//! *Own* code is that of every traced file which is no model's library. The C library, the dynamic
//! linker, the models' libraries and whatever an IFUNC picks work for the own code that called them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{BitOrAssign, Range};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::loans::Loans;
use super::{Cost, Place, pairs};

/// How many calls an allocation's chain reaches up.
pub const CHAIN_DEPTH: usize = 12;

/// A file whose code ran. A [`Place`] counts in the profile's list of these, where the input is first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TracedFile {
    /// The SONAME if it has one, and otherwise the file's name.
    pub name: String,
    pub path: PathBuf,
    pub sha256: String,
    /// It was opened with `dlopen`, or is needed only by a file that was.
    pub is_module: bool,
}

/// Return addresses, innermost first, without those in the C library.
pub type Chain = Vec<Place>;

/// A kind of memory: all of it is protected, or none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Holder {
    /// From `malloc` and its kin. `by_system` if the C library called that, as `strdup` does.
    Heap { calls: Chain, by_system: bool },
    /// From an allocator of the program's, which the chain's first call went to.
    Pool {
        calls: Chain,
        allocator: Place,
        size_argument: u8,
    },
    /// From `mmap`.
    Mapping { calls: Chain },
    /// The buffer of a stream that these calls opened.
    Stream { calls: Chain },
    /// The buffer of standard input.
    StandardInput,
    /// The frame of the own function that holds this instruction. A function may have several.
    Frame(Place),
    /// The frames of the C library.
    SystemFrame,
    /// Bytes of a file's data. Ranges may overlap.
    Global { file: usize, bytes: (u64, u64) },
    /// Likewise for each thread, counted from the start of the file's `PT_TLS` segment.
    ThreadLocal { file: usize, bytes: (u64, u64) },
    /// The value of this variable, where the kernel put it.
    Environment(String),
    /// Memory of another kind, in a few words: the command line, `sbrk`, System V shared memory.
    Other(String),
}

/// What lay in a holder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Held {
    /// A plain copy of a secret.
    pub copy: bool,
    /// A stretch of derived bytes that is too long to be a length or a pointer.
    pub derived: bool,
    /// Such bytes were sent out from it, or declared public there.
    pub sent: bool,
    /// Such bytes were left in it, overwritten or freed without that.
    pub kept: bool,
    /// In a frame: a derived value of any size, other than a caller's saved register.
    pub spilled: bool,
    /// A value of any size that depends on a secret, even by a comparison, an index or a branch.
    pub dependent: bool,
    /// As `sent` and `kept`, for such values. To store one over another counts as keeping it.
    pub dependent_sent: bool,
    pub dependent_kept: bool,
}

impl Held {
    /// A cipher's output is derived while it is written, and known to be public only afterwards.
    pub fn is_secret(self) -> bool {
        self.copy || (self.derived && (self.kept || !self.sent))
    }
}

impl BitOrAssign for Held {
    fn bitor_assign(&mut self, other: Self) {
        self.copy |= other.copy;
        self.derived |= other.derived;
        self.sent |= other.sent;
        self.kept |= other.kept;
        self.spilled |= other.spilled;
        self.dependent |= other.dependent;
        self.dependent_sent |= other.dependent_sent;
        self.dependent_kept |= other.dependent_kept;
    }
}

/// An own instruction that touched memory, or the call or jump by which own code left for code that
/// did. Then come the call instructions of the own frames above it, innermost first.
pub type Touch = Vec<Place>;

/// Secret or derived bytes that left the process.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Outlet {
    pub at: Touch,
    /// `standard output`, `standard error`, `a file`, `a pipe`, `a local socket`, `the network`...
    pub to: String,
    /// They were a plain copy of a secret.
    pub copy: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workload {
    pub files: Vec<TracedFile>,
    /// The `--secret` and `--public` options, as they were typed.
    pub secrets: BTreeSet<String>,
    pub public: BTreeSet<String>,
    /// Each block of own code that ran, with its length in bytes.
    #[serde(with = "pairs")]
    pub blocks: BTreeMap<Place, u32>,
    /// Each own call instruction that ran, with the one that made its frame if that is own too.
    pub calls: BTreeSet<(Place, Option<Place>)>,
    /// An indirect call or jump of own code, and own code that it led to.
    pub indirect: BTreeSet<(Place, Place)>,
    /// By own call instruction, with its callees. A process that was killed adds nothing here.
    #[serde(with = "pairs")]
    pub costs: BTreeMap<Place, Cost>,
    /// Every holder that was made or touched, secret or not, since another profile may know more.
    #[serde(with = "pairs")]
    pub holders: BTreeMap<Holder, Held>,
    /// A function's accesses to its own frame are left out, and so is the allocator's work.
    #[serde(with = "pairs")]
    pub touches: BTreeMap<Holder, BTreeSet<Touch>>,
    /// An own call instruction below which something touched a frame of its own function or above,
    /// and that frame: as in [`Holder::Frame`], or `None` if it is not an own function's.
    pub reaches: BTreeSet<(Place, Option<Place>)>,
    /// Own instructions that moved secret or derived bytes to or from memory.
    pub workers: BTreeSet<Place>,
    /// Own code that computed with a secret-dependent value which it got in a register.
    #[serde(default)]
    pub handlers: BTreeSet<Touch>,
    /// A function whose results advanced through a holder, as an allocator's do through a block.
    #[serde(default)]
    pub pools: BTreeSet<(Place, Holder)>,
    /// With the number of bytes.
    #[serde(with = "pairs")]
    pub outlets: BTreeMap<Outlet, u64>,
    #[serde(flatten)]
    pub loans: Loans,
}

impl Outlet {
    pub const SOCKETS: [&str; 2] = ["a local socket", "the network"];

    pub fn is_socket(&self) -> bool {
        Self::SOCKETS.contains(&self.to.as_str())
    }
}

impl Holder {
    /// For a variable: its file, whether it is thread-local, and its bytes.
    pub fn variable(&self) -> Option<(usize, bool, Range<u64>)> {
        match *self {
            Self::Global { file, bytes } => Some((file, false, bytes.0..bytes.1)),
            Self::ThreadLocal { file, bytes } => Some((file, true, bytes.0..bytes.1)),
            _ => None,
        }
    }
}
