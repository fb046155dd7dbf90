//! The runtime as a shared library, in a build for each set of options that go together.

mod table;

use std::error::Error;
use std::fmt;

use table::BUILDS;
pub use table::Part;

static LIBRARIES: [&[u8]; BUILDS.len()] = include!(concat!(env!("OUT_DIR"), "/builds.rs"));

#[derive(Debug)]
pub struct NoSuchBuild(Vec<Part>);

impl fmt::Display for NoSuchBuild {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "no runtime has all of {:?}; leave out an option",
            self.0
        )
    }
}

impl Error for NoSuchBuild {}

/// The build of just these parts, without tables.
pub fn library(parts: &[Part]) -> Result<&'static [u8], NoSuchBuild> {
    match BUILDS.iter().position(|&build| build == parts) {
        Some(index) => Ok(LIBRARIES[index]),
        None => Err(NoSuchBuild(parts.to_vec())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A plan's id covers the runtime, so such a name would make each build's outputs differ.
    #[test]
    fn no_build_names_a_temporary_file_of_the_compiler() {
        let is_temporary =
            |name: &&[u8]| matches!(name, [b'c', b'c', _, _, _, _, _, _, b'.', b'o']);
        for library in LIBRARIES.into_iter().chain([crate::embedded::LIBRARY]) {
            assert_eq!(library.split(|&byte| byte == 0).find(is_temporary), None);
        }
    }
}
