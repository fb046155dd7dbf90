//! Reads and edits x86-64 ELF files, and finds libraries as ld.so does.

mod address;
mod dynamic;
mod edit;
mod error;
mod frames;
mod header;
mod image;
mod note;
mod records;
mod resolve;
mod tokens;
pub mod unwinding;

pub use address::{FileOffset, Vaddr};
pub use edit::{Access, Editor, function_entry_cie};
pub use error::{Cause, Error, printable};
pub use image::Image;
pub use object::elf as abi;
pub use records::{Relocation, RelocationRecord, Section, Segment, Symbol};
pub use resolve::{
    Library, Sysroot, find_library, find_library_in, origin, resolve, resolve_modules, resolve_with,
};

/// The size of a page, which is the unit of every permission.
pub const PAGE_SIZE: u64 = 4096;
