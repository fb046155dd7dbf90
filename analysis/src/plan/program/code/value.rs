//! Where a register's value may have come from, were it a pointer.

/// More are forgotten, and the value counts as loaded.
const MOST_SOURCES: usize = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Frame {
    #[default]
    Outside,
    /// This far from rsp at the function's entry.
    At(i64),
    Somewhere,
}

/// The default is a plain number, such as a parsed address. No secret is reached through one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value {
    /// A bit for each of the function's argument registers.
    pub arguments: u8,
    /// Read from memory whose contents are not followed.
    pub loaded: bool,
    /// The thread pointer.
    pub thread: bool,
    pub frame: Frame,
    /// The instructions that made it, sorted, and then zeros.
    sources: [u32; MOST_SOURCES],
}

impl Value {
    pub fn loaded() -> Self {
        Self {
            loaded: true,
            ..Self::default()
        }
    }

    pub fn argument(index: usize) -> Self {
        Self {
            arguments: 1 << index,
            ..Self::default()
        }
    }

    pub fn in_frame(frame: Frame) -> Self {
        Self {
            frame,
            ..Self::default()
        }
    }

    pub fn thread() -> Self {
        Self {
            thread: true,
            ..Self::default()
        }
    }

    pub fn made_by(instruction: u64) -> Self {
        let mut value = Self::default();
        value.add_source(instruction as u32);
        value
    }

    pub fn sources(&self) -> impl Iterator<Item = u64> + use<> {
        let sources = self.sources.into_iter();
        sources.take_while(|&at| at != 0).map(u64::from)
    }

    pub fn is_frame(&self) -> bool {
        self.frame != Frame::Outside
    }

    pub fn is_number(&self) -> bool {
        *self == Self::default()
    }

    fn add_source(&mut self, source: u32) {
        let count = self.sources().count();
        match self.sources[..count].binary_search(&source) {
            Ok(_) => {}
            Err(_) if count == MOST_SOURCES => self.loaded = true,
            Err(at) => {
                self.sources.copy_within(at..count, at + 1);
                self.sources[at] = source;
            }
        }
    }

    /// Either of the two.
    pub fn or(mut self, other: Self) -> Self {
        if self == other {
            return self;
        }
        self.arguments |= other.arguments;
        self.loaded |= other.loaded;
        self.thread |= other.thread;
        self.frame = match (self.frame, other.frame) {
            (one, Frame::Outside) | (Frame::Outside, one) => one,
            (ours, theirs) if ours == theirs => ours,
            _ => Frame::Somewhere,
        };
        other.sources().for_each(|at| self.add_source(at as u32));
        self
    }

    /// Moved by a distance, if that is known.
    pub fn moved(mut self, distance: Option<i64>) -> Self {
        if let Frame::At(offset) = self.frame {
            self.frame = distance.map_or(Frame::Somewhere, |by| Frame::At(offset.wrapping_add(by)));
        }
        self
    }
}
