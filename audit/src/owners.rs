//! Which Debian package installed a file, on this system or in an unpacked image.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::names;

const FILE_LISTS: &str = "var/lib/dpkg/info";

/// The package of each of these files that has one.
pub(crate) fn of<'a>(paths: impl Iterator<Item = &'a str>) -> HashMap<&'a str, String> {
    let mut by_root = HashMap::<PathBuf, HashMap<PathBuf, &str>>::new();
    for path in paths {
        let Ok(real) = fs::canonicalize(path) else {
            continue;
        };
        if let Some(root) = real.ancestors().find(|a| a.join(FILE_LISTS).is_dir())
            && let Ok(inside) = real.strip_prefix(root)
        {
            let wanted = by_root.entry(root.to_owned()).or_default();
            wanted.insert(merged(inside).to_owned(), path);
        }
    }
    let mut owners = HashMap::new();
    for (root, wanted) in by_root {
        let files = fs::read_dir(root.join(FILE_LISTS)).into_iter().flatten();
        let regular = files
            .flatten()
            .filter(|f| f.file_type().is_ok_and(|t| t.is_file()));
        for list in regular {
            let name = names::from_path(Path::new(&list.file_name()));
            let Some(package) = name.strip_suffix(".list") else {
                continue;
            };
            let package = package.split(':').next().unwrap_or_default();
            let listed = harden_limits::read(&list.path(), harden_limits::PACKAGE_LIST);
            let listed = names::from_bytes(&listed.unwrap_or_default());
            for line in listed.lines() {
                if let Some(&path) = wanted.get(merged(Path::new(line.trim_start_matches('/')))) {
                    owners.insert(path, package.to_owned());
                }
            }
        }
    }
    owners
}

/// A package may list under `/lib` what is really in `/usr/lib`.
fn merged(path: &Path) -> &Path {
    path.strip_prefix("usr").unwrap_or(path)
}
