//! What functions of other files take, as far as their names tell.

use std::collections::HashMap;
use std::sync::LazyLock;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Convention {
    /// At most this many integers, all in registers, and no floating-point result.
    Fixed(u8),
    /// al counts its vector arguments, and it has no floating-point result. Some have a format
    /// as the argument with this index.
    Variadic(Option<u8>),
    /// A profiler's hook, which runs before its caller has saved anything.
    Probe,
    /// The function of a thread-local descriptor, which changes only rax and the flags.
    Descriptor,
    Unknown,
}

static KNOWN: LazyLock<HashMap<&str, Convention>> = LazyLock::new(|| {
    let rows = include_str!("imports.txt")
        .lines()
        .filter(|line| !line.starts_with('#'));
    let mut known = HashMap::new();
    for (kind, names) in rows.filter_map(|row| row.split_once(' ')) {
        let convention = match kind {
            "..." => Convention::Variadic(None),
            _ if kind.starts_with('%') => Convention::Variadic(kind[1..].parse().ok()),
            "probe" => Convention::Probe,
            count => count.parse().map_or(Convention::Unknown, Convention::Fixed),
        };
        known.extend(names.split_whitespace().map(|name| (name, convention)));
    }
    known
});

pub(super) fn convention(name: &str) -> Convention {
    let prefixes = ["harden_own_", "harden_", "__isoc99_", "__isoc23_"];
    let name = prefixes
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))
        .unwrap_or(name);
    KNOWN.get(name).copied().unwrap_or(Convention::Unknown)
}
