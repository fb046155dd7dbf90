//! A [`Workload`] as a file, and whether it still fits the files that it was made for.

use anyhow::{Result, anyhow, bail, ensure};
use harden_elf::{Image, printable};
use serde::Deserialize;
use serde_json::Value;

use super::workload::{Holder, TracedFile, Workload};
use crate::{Target, digest, shown};

const KIND: &str = "harden-workload";
const SCHEMA: u32 = 1;
/// The tracer's places have no more bits than this.
const ADDRESS_BITS: u32 = 40;

impl TracedFile {
    pub fn name_of(image: &Image) -> String {
        let file_name = || {
            image
                .path()
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
        };
        (image.soname()).map_or_else(|| file_name().into_owned(), str::to_owned)
    }

    /// The file that it stands for today, if the target knows it.
    pub fn find<'a>(&self, target: &'a Target) -> Option<&'a Image> {
        let is_at = |image: &&Image| image.path().canonicalize().is_ok_and(|p| p == self.path);
        let others = || target.images().skip(1);
        let by_path = others().find(|image| self.is_module && is_at(image));
        let is_named = |image: &&Image| Self::name_of(image) == self.name;
        by_path.or_else(|| {
            let is_same = |image: &&Image| !self.is_module || digest(image.bytes()) == self.sha256;
            others().filter(is_named).find(is_same)
        })
    }

    fn check(&self, image: Option<&Image>) -> Result<()> {
        let name = printable(&self.name);
        let (path, sha256) = match image {
            Some(image) => (image.path(), digest(image.bytes())),
            None if self.is_module && self.path.is_file() => {
                let bytes = harden_limits::read(&self.path, harden_limits::ELF_FILE);
                let bytes = bytes.map_err(|e| anyhow!("{}: {e}", shown(&self.path)));
                (self.path.as_path(), digest(&bytes?))
            }
            None if self.is_module => bail!(
                "was recorded with the module {}, which is gone; name it with --with, or trace again",
                shown(&self.path)
            ),
            None => bail!("was recorded with {name}, which the input no longer loads; trace again"),
        };
        ensure!(
            sha256 == self.sha256,
            "was recorded with another build of {}; trace again",
            shown(path)
        );
        Ok(())
    }
}

impl Workload {
    /// Whether a file's first bytes are those of [`Self::to_json`], however it was indented since.
    pub fn is_json(bytes: &[u8]) -> bool {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let dense = bytes.iter().filter(|byte| !byte.is_ascii_whitespace());
        let start = format!("{{\"kind\":\"{KIND}\"");
        dense.take(start.len()).eq(start.as_bytes())
    }

    /// One fact to a line, so that two profiles can be compared with `diff`.
    pub fn to_json(&self) -> Vec<u8> {
        let fields = serde_json::to_value(self).expect("the tracer takes only paths in UTF-8");
        let mut text = format!("{{\"kind\":\"{KIND}\",\"schema\":{SCHEMA}");
        for (name, field) in fields.as_object().into_iter().flatten() {
            let items = field.as_array().into_iter().flatten().map(Value::to_string);
            text += &format!(",\n\"{name}\":[\n{}]", Vec::from_iter(items).join(",\n"));
        }
        (text + "}\n").into_bytes()
    }

    pub fn from_json(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            schema: u32,
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let damaged = |cause: &str| {
            let cause = printable(cause);
            anyhow!("damaged profile: {cause}; delete it and trace again")
        };
        let unreadable = |error: serde_json::Error| damaged(&error.to_string());
        let Header { schema } = serde_json::from_slice(bytes).map_err(unreadable)?;
        ensure!(
            schema == SCHEMA,
            "the profile has schema {schema}, and this version reads {SCHEMA}; upgrade harden"
        );
        let workload: Self = serde_json::from_slice(bytes).map_err(unreadable)?;
        match workload.flaw() {
            Some(flaw) => Err(damaged(flaw)),
            None => Ok(workload),
        }
    }

    fn flaw(&self) -> Option<&'static str> {
        let mut is_placed = !self.files.is_empty();
        self.clone().renumber(&mut |file, address| {
            is_placed &= file < self.files.len() && address >> ADDRESS_BITS == 0;
            file
        });
        let is_whole = |holder: &Holder| match holder {
            Holder::Heap { calls, .. } | Holder::Mapping { calls } | Holder::Stream { calls } => {
                !calls.is_empty()
            }
            Holder::Pool {
                calls,
                size_argument,
                ..
            } => !calls.is_empty() && *size_argument < 6,
            _ => holder.variable().is_none_or(|(_, _, b)| !b.is_empty()),
        };
        if !is_placed {
            Some("a place lies in none of its files")
        } else if !self.holders.keys().chain(self.touches.keys()).all(is_whole) {
            Some("a holder has no calls or no bytes")
        } else if (self.loans.lent_frames.iter()).any(|&(_, low, high)| low >= high || high > 0) {
            Some("a lent frame has no bytes")
        } else if (self.touches.values().flatten().chain(&self.handlers)).any(Vec::is_empty) {
            Some("a touch has no instruction")
        } else {
            None
        }
    }

    /// Refuses a profile that was made for other builds than the target's.
    pub fn check(&self, target: &Target) -> Result<()> {
        let mut files = self.files.iter();
        (files.next()).map_or(Ok(()), |input| input.check(Some(&target.input)))?;
        files.try_for_each(|file| file.check(file.find(target)))
    }
}
