//! The forms of the report.

mod html;
mod json;
mod sarif;
mod text;
mod wording;

use std::fmt::Write as _;
use std::io::{self, Write};

use serde::Serialize;

pub use html::{Html, escape};
pub use json::Json;
pub use sarif::Sarif;
pub use text::Text;

use crate::{Entry, Summary, names};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Writes a report as its entries arrive.
pub trait Report {
    fn start(&mut self, _out: &mut dyn Write) -> io::Result<()> {
        Ok(())
    }
    fn add(&mut self, out: &mut dyn Write, entry: Entry) -> io::Result<()>;
    fn finish(&mut self, out: &mut dyn Write, summary: &Summary) -> io::Result<()>;
}

/// The same JSON, with escapes for the control characters that JSON itself allows in strings.
pub(crate) fn inert_json(json: &str) -> String {
    let mut inert = String::with_capacity(json.len());
    for character in json.chars() {
        if character > '~' && names::is_active(character) {
            let _ = write!(inert, "\\u{:04x}", u32::from(character));
        } else {
            inert.push(character);
        }
    }
    inert
}

fn to_json(value: &impl Serialize) -> io::Result<String> {
    Ok(inert_json(&serde_json::to_string(value)?))
}

/// The elements of a JSON array, one to a line.
#[derive(Default)]
struct Elements {
    has_any: bool,
}

impl Elements {
    fn add(&mut self, out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
        let separator = if self.has_any { "," } else { "" };
        self.has_any = true;
        write!(out, "{separator}\n{}", to_json(value)?)
    }
}
