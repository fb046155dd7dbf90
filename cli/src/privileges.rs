//! What a file grants to whoever runs it, and when an output may grant the same.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use harden_analysis::shown;
use rustix::fs::{XattrFlags, getxattr, setxattr};

const SET_USER: u32 = 0o4000;
const SET_GROUP: u32 = 0o2000;
const STICKY: u32 = 0o1000;
const WRITABLE_BY_OTHERS: u32 = 0o022;
const CAPABILITIES: &str = "security.capability";
/// The kernel's `XATTR_CAPS_SZ`.
const LONGEST_CAPABILITIES: usize = 24;

pub struct Privileges {
    input: Metadata,
    capabilities: Option<Vec<u8>>,
}

/// Gives `file` the input's mode, and returns whether a set-ID bit was left out. Under another
/// owner or group, it would grant rights that the input did not.
pub fn copy_mode(input: &Metadata, file: &Path) -> io::Result<bool> {
    let own = fs::metadata(file)?;
    let unless_same = |bit, ours, theirs| if ours == theirs { 0 } else { bit };
    let foreign = unless_same(SET_USER, own.uid(), input.uid())
        | unless_same(SET_GROUP, own.gid(), input.gid());
    let mode = input.mode() & 0o7777;
    fs::set_permissions(file, Permissions::from_mode(mode & !foreign))?;
    Ok(mode & foreign != 0)
}

/// A folder on the way to `path` in which someone other than root and `user` could put libraries.
fn open_folder(path: &Path, user: u32) -> Option<PathBuf> {
    let mut holds_next = false;
    for step in path.ancestors() {
        let Ok(found) = fs::symlink_metadata(step) else {
            continue;
        };
        if found.uid() != 0 && found.uid() != user {
            return Some(step.to_owned());
        }
        if found.is_symlink() {
            let Ok(real) = step.canonicalize() else {
                return Some(step.to_owned());
            };
            if let Some(open) = open_folder(&real, user) {
                return Some(open);
            }
        } else if found.mode() & WRITABLE_BY_OTHERS != 0
            // In a folder such as /tmp, others can only take a name that is free.
            && !(holds_next && found.mode() & STICKY != 0)
        {
            return Some(step.to_owned());
        }
        holds_next = true;
    }
    None
}

impl Privileges {
    pub fn of(input: &Path) -> io::Result<Self> {
        let mut value = [0; LONGEST_CAPABILITIES];
        let size = getxattr(input, CAPABILITIES, &mut value).ok();
        Ok(Self {
            input: fs::metadata(input)?,
            capabilities: size.map(|size| value[..size].to_vec()),
        })
    }

    /// What makes ld.so distrust the file's folder, if anything does.
    pub fn kind(&self) -> Option<&'static str> {
        if self.input.mode() & (SET_USER | SET_GROUP) != 0 {
            return Some("is setuid or setgid");
        }
        self.capabilities.as_ref().map(|_| "has capabilities")
    }

    /// Gives a new file the input's mode and privileges, or else returns why it lacks some.
    pub fn grant(&self, file: &Path, libraries: Option<&Path>) -> io::Result<Option<String>> {
        let plain = self.input.mode() & 0o7777 & !(SET_USER | SET_GROUP);
        fs::set_permissions(file, Permissions::from_mode(plain))?;
        if self.kind().is_none() {
            return Ok(None);
        }
        let user = fs::metadata(file)?.uid();
        if let Some(open) = libraries.and_then(|path| open_folder(path, user)) {
            return Ok(Some(format!(
                "another user could put libraries in {}; give --libs-path a place that only root \
                 can change",
                shown(&open)
            )));
        }
        // A change of owner clears privileges, so it comes first. `copy_mode` sees if it failed.
        chown(file, Some(self.input.uid()), Some(self.input.gid())).ok();
        let lacks_bit = copy_mode(&self.input, file)?;
        let lacks_capabilities = (self.capabilities.as_ref())
            .is_some_and(|value| setxattr(file, CAPABILITIES, value, XattrFlags::empty()).is_err());
        Ok((lacks_bit || lacks_capabilities).then(|| {
            "they cannot be granted here; set them with chown, chmod or setcap when you install it"
                .to_owned()
        }))
    }
}
