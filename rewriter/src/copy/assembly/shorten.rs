//! Gives two bytes to each jump that is near its label. Most code runs once for a request, so its
//! size is its cost.

use super::{Aim, Assembly, JUMP};

const SHORT_LEN: usize = 2;
const SHORT_JUMP: u8 = 0xeb;
/// Each brings more jumps within reach, and the fourth finds next to none.
const ROUNDS: usize = 3;

/// A jump to a label, in its long form.
pub(super) struct Jump {
    pub start: usize,
    pub fixup: usize,
}

/// Where the code's offsets have gone.
#[derive(Default)]
pub struct Shifts {
    /// The old end of each shortened jump, and the bytes that were saved up to there.
    saved: Vec<(usize, usize)>,
}

impl Shifts {
    pub fn apply(&self, offset: &mut usize) {
        let passed = self.saved.partition_point(|&(end, _)| end <= *offset);
        *offset -= passed.checked_sub(1).map_or(0, |last| self.saved[last].1);
    }

    fn distance(&self, mut from: usize, mut to: usize) -> isize {
        self.apply(&mut from);
        self.apply(&mut to);
        to as isize - from as isize
    }
}

impl Assembly {
    fn short_distance(&self, jump: &Jump, shifts: &Shifts) -> Option<i8> {
        let fixup = &self.fixups[jump.fixup];
        let Aim::Label(label) = fixup.aim else {
            return None;
        };
        let distance = shifts.distance(fixup.next, self.offset_of(label)?);
        distance.try_into().ok()
    }

    /// No code may be added afterwards. Shortening only brings labels nearer, so no choice is undone.
    pub fn shorten(&mut self) -> Shifts {
        let jumps = std::mem::take(&mut self.jumps);
        let (mut shifts, mut short) = (Shifts::default(), Vec::new());
        for _ in 0..ROUNDS {
            let is_near = |jump: &&Jump| self.short_distance(jump, &shifts).is_some();
            short = jumps.iter().filter(is_near).collect();
            let ends = short.iter().scan(0, |saved, jump| {
                let end = self.fixups[jump.fixup].next;
                *saved += end - jump.start - SHORT_LEN;
                Some((end, *saved))
            });
            shifts.saved = ends.collect();
        }

        let (mut bytes, mut done) = (Vec::with_capacity(self.len()), 0);
        for jump in &short {
            bytes.extend(&self.bytes[done..jump.start]);
            bytes.push(match self.bytes[jump.start] {
                JUMP => SHORT_JUMP,
                _ => self.bytes[jump.start + 1] - 0x10,
            });
            let distance = self.short_distance(jump, &shifts);
            bytes.push(distance.expect("it has only come nearer") as u8);
            done = self.fixups[jump.fixup].next;
        }
        bytes.extend(&self.bytes[done..]);
        self.bytes = bytes;

        let mut gone = short.iter().map(|jump| jump.fixup).peekable();
        let fixups = std::mem::take(&mut self.fixups).into_iter().enumerate();
        let kept = fixups.filter(|(number, _)| gone.next_if_eq(number).is_none());
        self.fixups = kept.map(|(_, fixup)| fixup).collect();
        (self.fixups.iter_mut())
            .flat_map(|fixup| [&mut fixup.field, &mut fixup.next])
            .chain(self.origins.iter_mut().map(|origin| &mut origin.offset))
            .chain(self.entries.iter_mut().map(|(_, offset)| offset))
            .chain(self.labels.iter_mut().flatten())
            .chain(&mut self.frames_end)
            .for_each(|offset| shifts.apply(offset));
        shifts
    }
}
