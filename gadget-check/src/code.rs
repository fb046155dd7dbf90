//! Executable memory as the processor sees it, and the search through it.

use std::io;
use std::ops::Range;

use memchr::memmem::Finder;

use crate::sequence::{self, Kind};
use crate::{Error, Source};

/// Small enough to stay in the processor's cache between the read and the searches.
const CHUNK: u64 = 128 << 10;

/// Bytes of a source that are executable at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub vaddr: u64,
    /// Where the source has them.
    pub offset: u64,
    pub length: u64,
}

impl Region {
    pub fn end(&self) -> u64 {
        self.vaddr + self.length
    }

    /// The part between two addresses, if there is any.
    pub(crate) fn clip(&self, start: u64, end: u64) -> Option<Self> {
        let (start, end) = (start.max(self.vaddr), end.min(self.end()));
        (start < end).then(|| Self {
            vaddr: start,
            offset: self.offset + (start - self.vaddr),
            length: end - start,
        })
    }
}

/// All the executable regions of a file or a process.
pub struct Code<'a> {
    source: &'a dyn Source,
    regions: Vec<Region>,
}

impl<'a> Code<'a> {
    /// The regions must be in address order, and must not overlap.
    pub fn new(source: &'a dyn Source, regions: Vec<Region>) -> Self {
        Self { source, regions }
    }

    pub(crate) fn regions(&self) -> &[Region] {
        &self.regions
    }

    fn regions_from(&self, vaddr: u64) -> &[Region] {
        &self.regions[self.regions.partition_point(|region| region.end() <= vaddr)..]
    }

    /// The start of the region that holds this address.
    pub(crate) fn region_start(&self, vaddr: u64) -> u64 {
        let region = self.regions_from(vaddr).first();
        region.map_or(vaddr, |region| region.vaddr.min(vaddr))
    }

    /// Fills `buffer` with what the processor fetches from `vaddr` on, running into adjacent
    /// regions, and says how much there was.
    fn fetch(&self, vaddr: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let end = vaddr.saturating_add(buffer.len() as u64);
        let mut filled = 0;
        for region in self.regions_from(vaddr) {
            let next = vaddr + filled as u64;
            let Some(part) = region.clip(next, end).filter(|part| part.vaddr == next) else {
                break;
            };
            let room = &mut buffer[filled..][..part.length as usize];
            self.source.read_at(part.offset, room)?;
            filled += room.len();
        }
        Ok(filled)
    }

    /// As much of this range, from its start, as is executable.
    pub(crate) fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
        let length = self.fetch(range.start, &mut bytes)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    /// Adds the sequences that start in `region` to `found`, in address order.
    pub(crate) fn search(
        &self,
        region: &Region,
        found: &mut Vec<(u64, Kind)>,
    ) -> Result<(), Error> {
        let overlap = sequence::LENGTH - 1;
        let finders = sequence::OPENINGS.each_ref().map(Finder::new);
        let mut buffer = vec![0; region.length.min(CHUNK) as usize + overlap];
        for start in (region.vaddr..region.end()).step_by(CHUNK as usize) {
            let wanted = (region.end() - start).min(CHUNK) as usize + overlap;
            let length = self.fetch(start, &mut buffer[..wanted])?;
            let (chunk, first) = (&buffer[..length], found.len());
            for index in finders.iter().flat_map(|finder| finder.find_iter(chunk)) {
                if let Some(kind) = sequence::classify(&chunk[index..]) {
                    found.push((start + index as u64, kind));
                }
            }
            found[first..].sort_unstable_by_key(|&(vaddr, _)| vaddr);
            if found.len() as u64 > harden_limits::SEQUENCES {
                return Err(Error::TooMany);
            }
        }
        Ok(())
    }
}
