//! An ELF file, checked once and then read-only.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use harden_limits::{self as limits, ReadError};

use crate::records::{HEADER_SIZE, slice, string_at, u16_at, u64_at};
use crate::{Cause, Error, FileOffset, Relocation, Section, Segment, Symbol, Vaddr};
use crate::{abi, dynamic, header, note};

/// An x86-64 executable or shared library.
#[derive(Clone)]
pub struct Image {
    path: PathBuf,
    installed: Option<PathBuf>,
    bytes: Vec<u8>,
    segments: Vec<Segment>,
    /// The loadable ones, which are sorted and disjoint.
    loads: Vec<Segment>,
    sections: Vec<Section>,
    interpreter: Option<String>,
    dynamic: Vec<(u64, u64)>,
    soname: Option<String>,
    rpath: Option<String>,
    runpath: Option<String>,
    needed: Vec<String>,
    relocations: Vec<Relocation>,
    dynamic_symbols: Vec<Symbol>,
    static_symbols: Vec<Symbol>,
}

impl Image {
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::parse(
            path,
            read_file(path).map_err(|cause| Error::new(path, cause))?,
        )
    }

    /// `path` names the file in errors, and its folder is what `$ORIGIN` stands for.
    pub fn parse(path: &Path, bytes: Vec<u8>) -> Result<Self, Error> {
        Self::from_bytes(path, bytes).map_err(|cause| Error::new(path, cause))
    }

    fn from_bytes(path: &Path, bytes: Vec<u8>) -> Result<Self, Cause> {
        header::identify(&bytes)?;
        let segments = header::segments(&bytes)?;
        let sections = header::sections(&bytes);
        if sections.as_deref().is_ok_and(header::is_debug_only) {
            return Err(Cause::DebugOnly);
        }
        header::check_segments(&bytes, &segments)?;
        let mut image = Self {
            path: path.to_owned(),
            installed: None,
            bytes,
            loads: segments.iter().copied().filter(Segment::is_load).collect(),
            segments,
            sections: sections?,
            interpreter: None,
            dynamic: Vec::new(),
            soname: None,
            rpath: None,
            runpath: None,
            needed: Vec::new(),
            relocations: Vec::new(),
            dynamic_symbols: Vec::new(),
            static_symbols: Vec::new(),
        };
        image.interpreter = image.read_interpreter()?;
        image.dynamic = dynamic::entries(&image)?;
        dynamic::check_strings(&image)?;
        image.soname = dynamic::strings(&image, abi::DT_SONAME)?.pop();
        image.rpath = dynamic::strings(&image, abi::DT_RPATH)?.pop();
        image.runpath = dynamic::strings(&image, abi::DT_RUNPATH)?.pop();
        image.needed = dynamic::strings(&image, abi::DT_NEEDED)?;
        image.relocations = dynamic::relocations(&image)?;
        dynamic::check_versions(&image)?;
        image.dynamic_symbols = dynamic::symbols(&image)?;
        image.static_symbols = image.read_static_symbols()?;
        Ok(image)
    }

    fn read_interpreter(&self) -> Result<Option<String>, Cause> {
        let read = |segment: &Segment| {
            slice(&self.bytes, segment.offset, segment.file_size)
                .and_then(|text| string_at(text, 0))
                .ok_or_else(|| Cause::corrupt("the interpreter's name has no end"))
        };
        self.segment(abi::PT_INTERP).map(read).transpose()
    }

    fn read_static_symbols(&self) -> Result<Vec<Symbol>, Cause> {
        let Some(table) = self.sections.iter().find(|s| s.kind == abi::SHT_SYMTAB) else {
            return Ok(Vec::new());
        };
        let damaged = || Cause::corrupt("the symbol table's names are damaged");
        let names = self.sections.get(table.link as usize).ok_or_else(damaged)?;
        Symbol::parse_table(
            header::contents(&self.bytes, table)?,
            header::contents(&self.bytes, names)?,
        )?
        .ok_or_else(damaged)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// For a file of a [`crate::Sysroot`], the path that it has where that folder is `/`.
    pub fn installed_path(&self) -> Option<&Path> {
        self.installed.as_deref()
    }

    pub(crate) fn installed_at(mut self, path: &Path) -> Self {
        self.installed = Some(path.to_owned());
        self
    }

    pub(crate) fn is_program(&self) -> bool {
        self.interpreter.is_some() && self.soname.is_none()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The entry point, which is 0 in most libraries.
    pub fn entry(&self) -> Vaddr {
        Vaddr(u64_at(&self.bytes, header::E_ENTRY))
    }

    pub fn is_position_independent(&self) -> bool {
        u16_at(&self.bytes, header::E_TYPE) == abi::ET_DYN
    }

    pub fn interpreter(&self) -> Option<&str> {
        self.interpreter.as_deref()
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The first segment of a kind (`PT_*`).
    pub fn segment(&self, kind: u32) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.kind == kind)
    }

    /// Empty if the file has no section headers.
    pub fn sections(&self) -> &[Section] {
        &self.sections
    }

    /// The first section with this name.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| section.name == name)
    }

    /// The bytes at an address, if one segment stores them all. `.bss` is not stored.
    pub fn read(&self, address: Vaddr, len: usize) -> Option<&[u8]> {
        slice(&self.bytes, self.locate(address, len as u64)?, len as u64)
    }

    /// The stored bytes from an address to the end of its segment.
    pub fn read_to_end(&self, address: Vaddr) -> Option<&[u8]> {
        let segment = self.loads_around(address).find(|s| s.contains(address))?;
        self.read(
            address,
            segment.file_size.checked_sub(address - segment.vaddr)? as usize,
        )
    }

    pub fn offset_of(&self, address: Vaddr) -> Option<FileOffset> {
        self.locate(address, 1)
    }

    fn locate(&self, address: Vaddr, len: u64) -> Option<FileOffset> {
        self.loads_around(address)
            .find_map(|s| s.offset_of(address, len))
    }

    /// The loadable segments that hold an address, or end at it.
    fn loads_around(&self, address: Vaddr) -> impl Iterator<Item = &Segment> {
        let first = self.loads.partition_point(|load| load.end() < address);
        (self.loads[first..].iter()).take_while(move |load| load.vaddr <= address)
    }

    pub fn soname(&self) -> Option<&str> {
        self.soname.as_deref()
    }

    pub fn rpath(&self) -> Option<&str> {
        self.rpath.as_deref()
    }

    pub fn runpath(&self) -> Option<&str> {
        self.runpath.as_deref()
    }

    pub fn needed(&self) -> &[String] {
        &self.needed
    }

    /// The value of a `DT_*` tag. If it is repeated the last one counts, as in ld.so.
    pub fn dynamic(&self, tag: u32) -> Option<u64> {
        self.dynamic
            .iter()
            .rfind(|entry| entry.0 == u64::from(tag))
            .map(|entry| entry.1)
    }

    /// Every (tag, value) pair of the dynamic table, in order.
    pub fn dynamic_entries(&self) -> &[(u64, u64)] {
        &self.dynamic
    }

    pub fn dynamic_symbols(&self) -> &[Symbol] {
        &self.dynamic_symbols
    }

    /// Empty if the file is stripped.
    pub fn static_symbols(&self) -> &[Symbol] {
        &self.static_symbols
    }

    /// RELA, PLT and packed relocations, in that order. Packed ones appear as `R_X86_64_RELATIVE`.
    pub fn relocations(&self) -> &[Relocation] {
        &self.relocations
    }

    /// The description of the first matching note in a `PT_NOTE` segment.
    pub fn note(&self, owner: &str, kind: u32) -> Option<&[u8]> {
        let matches = |note: &note::Note| note.owner == owner.as_bytes() && note.kind == kind;
        self.notes().find(matches).map(|note| note.description)
    }

    /// What follows `prefix` in the first version note that starts with it.
    pub fn version_note(&self, prefix: &str) -> Option<&str> {
        let mut versions = self.notes().filter(note::Note::is_version);
        versions.find_map(|note| str::from_utf8(note.owner).ok()?.strip_prefix(prefix))
    }

    fn notes(&self) -> impl Iterator<Item = note::Note<'_>> {
        let segments = self.segments.iter().filter(|s| s.kind == abi::PT_NOTE);
        segments
            .filter_map(|s| {
                Some(note::parse(
                    slice(&self.bytes, s.offset, s.file_size)?,
                    s.align,
                ))
            })
            .flatten()
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image")
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}

fn read_file(path: &Path) -> Result<Vec<u8>, Cause> {
    let file = limits::open(path)?;
    let mut start = Vec::new();
    // A disk image or core dump named by mistake is refused without being read whole.
    ((&file).take(HEADER_SIZE as u64).read_to_end(&mut start)).map_err(ReadError::Io)?;
    header::identify(&start)?;
    Ok(limits::read_rest(&file, start, limits::ELF_FILE)?)
}
