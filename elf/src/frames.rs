//! Finds the unwind entry (FDE) of an address as libgcc does: by the index in `.eh_frame_hdr`.

use gimli::{
    BaseAddresses, CieOrFde, EhFrame, EhFrameOffset, EndianSlice, LittleEndian, UnwindSection,
};

use crate::records::u32_at;
use crate::{Image, Vaddr, abi};

pub(crate) type Reader<'a> = EndianSlice<'a, LittleEndian>;

/// Version 1, then the encodings that every linker uses, and the only ones that libgcc searches.
const FORMAT: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
const HEADER: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct IndexEntry {
    pub code: Vaddr,
    pub record: Vaddr,
}

/// The sorted table of `PT_GNU_EH_FRAME`.
#[derive(Clone, Debug)]
pub(crate) struct FrameIndex {
    /// The start of `.eh_frame`.
    pub frames: Vaddr,
    pub entries: Vec<IndexEntry>,
}

/// An FDE, with what is needed to evaluate it.
pub(crate) struct Frame<'a> {
    pub section: EhFrame<Reader<'a>>,
    pub bases: BaseAddresses,
    pub entry: gimli::FrameDescriptionEntry<Reader<'a>>,
}

impl FrameIndex {
    /// The file's index. One is made from `.eh_frame` if the linker wrote none, as in static programs.
    pub fn of(image: &Image) -> Option<Self> {
        match (
            image.segment(abi::PT_GNU_EH_FRAME),
            image.section(".eh_frame"),
        ) {
            (Some(index), _) => Self::parse(
                image.read(index.vaddr, index.file_size as usize)?,
                index.vaddr,
            ),
            (None, Some(frames)) => Self::build(
                image.read(frames.vaddr, frames.size as usize)?,
                frames.vaddr,
            ),
            (None, None) => Some(Self {
                frames: Vaddr(0),
                entries: Vec::new(),
            }),
        }
    }

    fn parse(bytes: &[u8], at: Vaddr) -> Option<Self> {
        let header = bytes
            .get(..HEADER)
            .filter(|header| header.starts_with(&FORMAT))?;
        let target = |bytes, field| at + u32_at(bytes, field) as i32 as u64;
        let pairs = bytes[HEADER..]
            .get(..8 * u32_at(header, 8) as usize)?
            .chunks_exact(8);
        let entries = pairs.map(|pair| IndexEntry {
            code: target(pair, 0),
            record: target(pair, 4),
        });
        Some(Self {
            frames: target(header, 4) + 4,
            entries: entries.collect(),
        })
    }

    fn build(records: &[u8], at: Vaddr) -> Option<Self> {
        let mut entries: Vec<_> = Self::list(records, at)?
            .into_iter()
            .map(|(entry, _)| entry)
            .collect();
        entries.sort();
        Some(Self {
            frames: at,
            entries,
        })
    }

    /// Each FDE in a run of records at `at`, with the end of the code that it covers.
    pub fn list(records: &[u8], at: Vaddr) -> Option<Vec<(IndexEntry, Vaddr)>> {
        let section = EhFrame::new(records, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(at.0);
        let mut cursor = section.entries(&bases);
        let mut found = Vec::new();
        while let Some(entry) = cursor.next().ok()? {
            if let CieOrFde::Fde(partial) = entry {
                let fde = partial.parse(EhFrame::cie_from_offset).ok()?;
                let code = Vaddr(fde.initial_address());
                found.push((
                    IndexEntry {
                        code,
                        record: at + fde.offset() as u64,
                    },
                    code + fde.len(),
                ));
            }
        }
        Some(found)
    }

    pub fn size(&self) -> usize {
        HEADER + 8 * self.entries.len()
    }

    /// `None` if something is more than 2 GB from `at`.
    pub fn encode(&self, at: Vaddr) -> Option<Vec<u8>> {
        let distance =
            |to: Vaddr, from| i32::try_from((to - from) as i64).ok().map(i32::to_le_bytes);
        let mut bytes = FORMAT.to_vec();
        bytes.extend(distance(self.frames, at + 4)?);
        bytes.extend(u32::try_from(self.entries.len()).ok()?.to_le_bytes());
        for entry in &self.entries {
            bytes.extend(distance(entry.code, at)?);
            bytes.extend(distance(entry.record, at)?);
        }
        Some(bytes)
    }

    /// The FDE of `image` that covers an address.
    pub fn frame_at<'a>(&self, image: &'a Image, address: Vaddr) -> Option<Frame<'a>> {
        let record = self.entries[..self.entries.partition_point(|e| e.code <= address)]
            .last()?
            .record;
        let segment = image
            .segments()
            .iter()
            .find(|s| s.is_load() && s.contains(record))?;
        let section = EhFrame::new(image.read_to_end(segment.vaddr)?, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(segment.vaddr.0);
        let offset = EhFrameOffset((record - segment.vaddr) as usize);
        let entry = section
            .fde_from_offset(&bases, offset, EhFrame::cie_from_offset)
            .ok()?;
        entry.contains(address.0).then_some(Frame {
            section,
            bases,
            entry,
        })
    }
}
