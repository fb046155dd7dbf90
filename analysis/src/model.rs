//! What is known about a crypto library, read from a TOML file.

mod check;
mod names;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use harden_limits::{self as limits, ReadError};
use serde::Deserialize;

use crate::shown;
use check::Mistake;

const SCHEMA: u32 = 1;
const BUILT_IN: &[&str] = include!(concat!(env!("OUT_DIR"), "/models.rs"));
static BUILT_IN_DRIVERS: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/drivers.rs"));

/// How many of a hooked function's arguments the tracer keeps.
pub(crate) const ARGUMENTS: u64 = 12;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    schema: u32,
    /// Also the name of the domain.
    pub name: String,
    /// SONAMEs. A program that loads one of them gets all.
    pub libraries: Vec<String>,
    /// The same libraries under the SONAMEs of other releases.
    #[serde(default)]
    other_versions: Vec<Vec<String>>,
    /// Those of `libraries` that face a peer, and are kept away from long-term secrets.
    #[serde(default)]
    pub protocol: Vec<String>,
    /// Those of `libraries` that programs use for other things too. Loading one does not call for
    /// the model, and what it allocates belongs to its caller.
    #[serde(default)]
    pub general: Vec<String>,
    #[serde(default)]
    pub results_fit_rax: bool,
    /// Exports that must run on their caller's stack.
    #[serde(default)]
    pub ungated: Vec<String>,
    pub shortest_secret: u8,
    pub driver: Driver,
    #[serde(default)]
    pub allocator: Allocator,
    #[serde(default)]
    pub public: Vec<Public>,
    /// Output that is a connection secret although long-term ones flow into it.
    #[serde(default)]
    pub connection: Vec<Public>,
    #[serde(default)]
    pub secret: Vec<Secret>,
    #[serde(default)]
    pub lends: Vec<Lends>,
    #[serde(default)]
    pub leftovers: Vec<Leftover>,
    #[serde(default)]
    pub warnings: Vec<Warning>,
    /// The file's text, which is part of a cached profile's name.
    #[serde(skip)]
    pub text: String,
    #[serde(skip)]
    pub is_users: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Driver {
    program: String,
    pub prepare: String,
    pub workloads: Vec<String>,
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
    #[serde(skip)]
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Allocator {
    pub wrappers: Vec<String>,
    pub secure: Vec<String>,
    pub wipers: Vec<String>,
    pub keepers: Vec<String>,
    /// Wrappers that serve from the library's own pool, each with the one that uses `malloc`.
    pub pooled: BTreeMap<String, String>,
    pub scratch_mappings: Option<ScratchMappings>,
}

/// The libraries keep what they map to themselves, and compute on secrets there.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScratchMappings {
    /// Exports that map memory for the program.
    #[serde(default)]
    pub except_under: Vec<String>,
}

/// Output that is public although secrets flow into it. Without `bytes`, the function's result.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Public {
    #[serde(deserialize_with = "names::patterns")]
    pub functions: Vec<String>,
    pub bytes: Option<Value>,
    pub length: Option<Value>,
    pub when: Option<Condition>,
    pub except_from: Option<String>,
}

/// Memory of the caller's in which a function is given a secret, or leaves one.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    #[serde(deserialize_with = "names::patterns")]
    pub functions: Vec<String>,
    pub bytes: Value,
    pub length: Value,
    /// The function writes it. `bytes` is then taken on entry, unless it is the result.
    #[serde(default)]
    pub written: bool,
    /// Of the object at `bytes`, if only part of it is a source of secrets.
    pub size: Option<u32>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Condition {
    pub value: Value,
    pub is: u64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lends {
    #[serde(deserialize_with = "names::patterns")]
    pub functions: Vec<String>,
    pub length: u16,
}

/// Dead secret bytes that a successful call leaves in an object which a program may read.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Leftover {
    #[serde(deserialize_with = "names::patterns")]
    pub functions: Vec<String>,
    /// From the first argument.
    pub offset: u8,
    pub length: u8,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Warning {
    pub imports: Vec<String>,
    pub text: String,
}

/// A number that is known when a function returns. The discriminants are the tracer's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Value {
    pub source: Source,
    pub form: Form,
    pub number: u64,
    /// Added last.
    pub plus: i32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    #[default]
    Constant,
    Argument,
    Result,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    #[default]
    AsIs,
    Low32,
    Load32,
    Load64,
    TextLength,
}

impl TryFrom<String> for Value {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let forms = [
            ("u32(", ")", Form::Low32),
            ("u32[", "]", Form::Load32),
            ("u64[", "]", Form::Load64),
            ("strlen(", ")", Form::TextLength),
        ];
        let (term, plus) = text.split_at(text.find(['+', '-']).unwrap_or(text.len()));
        let plus = match plus {
            "" => Some(0),
            _ => plus.replace(' ', "").parse().ok(),
        };
        let term = term.trim();
        let (inner, form) = forms
            .iter()
            .find_map(|(open, close, form)| {
                Some((term.strip_prefix(open)?.strip_suffix(close)?, *form))
            })
            .unwrap_or((term, Form::AsIs));
        let (source, number) = match inner.strip_prefix("arg") {
            Some(index) => (
                Source::Argument,
                index.parse().ok().filter(|&n| n < ARGUMENTS),
            ),
            None if inner == "result" => (Source::Result, Some(0)),
            None => (Source::Constant, inner.parse().ok()),
        };
        let (number, plus) = number.zip(plus).ok_or_else(|| {
            format!(
                "{text:?} is not a value; write a number, `result` or `arg0` to `arg{}`, alone or \
                 inside u32(), u32[], u64[] or strlen(), and perhaps + or - a number",
                ARGUMENTS - 1
            )
        })?;
        Ok(Self {
            source,
            form,
            number,
            plus,
        })
    }
}

impl Model {
    pub fn built_in() -> Vec<Self> {
        let parse = |text| Self::parse(text, Path::new("")).expect("built-in models are tested");
        BUILT_IN.iter().copied().map(parse).collect()
    }

    /// A user's model, whose driver is found relative to the file.
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable = |error: &dyn Display| anyhow!("{error}; name a model saved as UTF-8");
        limits::read_stream(path, limits::MODEL)
            .map_err(|error| match error {
                ReadError::Io(error) => unreadable(&error),
                error => error.into(),
            })
            .and_then(|bytes| String::from_utf8(bytes).map_err(|error| unreadable(&error)))
            .and_then(|text| Self::parse(&text, path.parent().unwrap_or(path)))
            .map(|model| Self {
                is_users: true,
                ..model
            })
            .with_context(|| shown(path))
    }

    /// The model itself, and then as it reads for each of `other_versions`.
    pub fn versions(&self) -> impl Iterator<Item = Self> {
        let all = [&self.libraries].into_iter().chain(&self.other_versions);
        all.map(|names| {
            let mut model = self.clone();
            let rules = model.public.iter_mut().chain(&mut model.connection);
            let excepted = rules.filter_map(|rule| rule.except_from.as_mut());
            let subsets = model.protocol.iter_mut().chain(&mut model.general);
            for name in excepted.chain(subsets) {
                let index = self.libraries.iter().position(|known| known == name);
                name.clone_from(&names[index.expect("a model is checked")]);
            }
            model.libraries.clone_from(names);
            model
        })
    }

    fn parse(text: &str, folder: &Path) -> Result<Self> {
        let mut model = Self::from_text(text)?;
        (model.driver.load(folder))
            .map_err(|mistake| at_line(mistake.line(text), &mistake.cause))?;
        Ok(model)
    }

    /// A checked model, whose driver is not loaded.
    pub fn from_text(text: &str) -> Result<Self> {
        let mut model: Self = toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            at_line(check::line_at(text, offset), error.message())
        })?;
        names::expand_all(&mut model)
            .and_then(|()| check::check(&model))
            .map_err(|mistake| at_line(mistake.line(text), &mistake.cause))?;
        model.text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        Ok(model)
    }
}

fn at_line(line: usize, cause: &str) -> anyhow::Error {
    anyhow!("line {line}: {}", harden_elf::printable(cause))
}

impl Driver {
    fn load(&mut self, folder: &Path) -> Result<(), Mistake> {
        let built_in = BUILT_IN_DRIVERS.iter().find(|pair| pair.0 == self.program);
        self.bytes = match built_in {
            Some((_, bytes)) => bytes.to_vec(),
            None => harden_elf::Image::open(&folder.join(&self.program))
                .map(|image| image.bytes().to_vec())
                .map_err(|error| Mistake {
                    path: "driver.program".to_owned(),
                    cause: error.to_string(),
                })?,
        };
        Ok(())
    }
}
