//! Writes `struct own_tables`, and the word of `layout.h` that a stub gives to `own_gate`.

use std::ops::Range;

use super::{Edge, Permit, Places, tree, word};

const MOST_GATES: u32 = 1 << 18;

pub struct OwnFile {
    /// Its name in the folder of libraries.
    pub name: String,
    /// Where the program would `dlopen` the stock file.
    pub stock_path: Option<Vec<u8>>,
    pub size: u64,
}

#[derive(Default)]
pub struct Own {
    /// The input first, unless there are none.
    pub files: Vec<OwnFile>,
    pub tree: Vec<Edge>,
    /// Sorted by fact, and then by place.
    pub permits: Vec<Permit>,
    pub environment: Vec<String>,
    pub reads_secret_input: bool,
    /// From the thread pointer.
    pub thread_pages: Option<Range<i64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OwnKind {
    Opens,
    /// Unless a checked argument points to protected memory.
    Closes,
    /// Opens only if a checked argument does, and the call would be admitted.
    Checks,
    /// The checked argument is the size of a piece, which is replaced.
    Pool,
}

/// What `own_gate` does around a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OwnCall {
    pub kind: OwnKind,
    /// A bit for each argument register.
    pub checked: u8,
    /// Vector registers may hold the result.
    pub keeps_vectors: bool,
    /// A closing gate must leave the vector registers of arguments as they are.
    pub passes_vectors: bool,
    pub stack_argument_bytes: u32,
}

impl OwnCall {
    pub fn has_many_arguments(self) -> bool {
        self.stack_argument_bytes > crate::FEW_ARGUMENT_BYTES
    }

    /// `None` if the gate's number is too large.
    pub fn word(self, number: u32) -> Option<u32> {
        let kind = match self.kind {
            OwnKind::Opens => 0,
            OwnKind::Closes => 1,
            OwnKind::Checks => 2,
            OwnKind::Pool => 2 | 4,
        };
        let flags = super::flags([
            self.keeps_vectors,
            self.stack_argument_bytes > 0,
            self.has_many_arguments(),
            self.passes_vectors,
        ]);
        let rest = u32::from(self.checked) << 18 | kind << 24 | u32::from(flags) << 27;
        (number < MOST_GATES).then_some(number | rest)
    }
}

impl Own {
    pub(super) fn encode(&self, places: &Places) -> Option<Vec<u8>> {
        let mut names = vec![0];
        let mut name = |text: &[u8]| {
            let at = names.len();
            names.extend([text, &[0]].concat());
            word(at)
        };
        let mut body = Vec::new();
        let firsts = &places.0[places.0.len() - self.files.len()..];
        for (file, &first_place) in self.files.iter().zip(firsts) {
            body.extend([word(first_place)?, word(file.size)?].concat());
            body.extend(name(file.name.as_bytes())?);
            body.extend(name(file.stock_path.as_deref().unwrap_or_default())?);
        }
        let [index_size, edge_count] = tree::encode(&self.tree, places, &mut body)?;
        for permit in &self.permits {
            body.extend(permit.encode(places)?);
        }
        let variables = self.environment.iter().map(|text| format!("{text}\0"));
        let variables = name(variables.collect::<String>().as_bytes())?;
        let pages = self.thread_pages.clone().unwrap_or_default();
        let header = [
            word(self.files.len())?,
            word(index_size)?,
            word(edge_count)?,
            word(self.permits.len())?,
            variables,
            word(self.reads_secret_input)?,
            i32::try_from(pages.start).ok()?.to_le_bytes(),
            word(pages.end - pages.start)?,
        ];
        Some([header.concat(), body, names].concat())
    }
}
