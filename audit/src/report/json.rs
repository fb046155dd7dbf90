//! The JSON report.

use std::io::{self, Write};

use super::{Elements, Report, VERSION, to_json};
use crate::{Entry, Summary};

#[derive(Default)]
pub struct Json {
    files: Elements,
}

impl Report for Json {
    fn start(&mut self, out: &mut dyn Write) -> io::Result<()> {
        write!(
            out,
            r#"{{"schema":1,"harden_version":"{VERSION}","files":["#
        )
    }

    fn add(&mut self, out: &mut dyn Write, entry: Entry) -> io::Result<()> {
        self.files.add(out, &entry)
    }

    fn finish(&mut self, out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
        writeln!(out, "\n],\"summary\":{}}}", to_json(summary)?)
    }
}
