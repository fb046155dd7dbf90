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
