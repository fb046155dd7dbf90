//! What `--secret` and `--public` say.

use anyhow::{Result, anyhow, bail, ensure};
use harden_elf::printable;

use crate::model::{ARGUMENTS, Form, Source, Value};
use crate::trace::config::{argument, value};

const FORMS: &str = "write file:GLOB, env:NAME, stdin, random, symbol:NAME or \
                     arg:FUNCTION:INDEX:LENGTH";

#[derive(Debug, PartialEq, Eq)]
pub enum Origin {
    File(String),
    Environment(String),
    StandardInput,
    Random,
    /// Files that hold a private key. No option says this.
    KeyFiles,
    Symbol(String),
    Argument {
        function: String,
        bytes: Value,
        length: Value,
    },
}

pub struct Spec {
    pub text: String,
    pub is_public: bool,
    pub origin: Origin,
}

fn argument_index(text: &str) -> Option<u64> {
    text.parse().ok().filter(|&index| index < ARGUMENTS)
}

fn parse_argument(text: &str) -> Result<Origin> {
    let parts = Vec::from_iter(text.rsplitn(3, ':'));
    let [length, index, function] = parts[..] else {
        bail!("has too few parts; write arg:FUNCTION:INDEX:LENGTH, such as arg:crypt:0:text");
    };
    let last = ARGUMENTS - 1;
    ensure!(!function.is_empty(), "names no function; {FORMS}");
    let index = argument_index(index)
        .ok_or_else(|| anyhow!("INDEX counts arguments; write a number from 0 to {last}"))?;
    let length = match length.strip_prefix("arg") {
        // The upper half of an `int`'s register may hold anything.
        Some(other) => argument_index(other).map(|n| value(Source::Argument, Form::Low32, n)),
        None if length == "text" => Some(value(Source::Argument, Form::TextLength, index)),
        None => (length.parse::<u32>().ok().filter(|&bytes| bytes > 0))
            .map(|bytes| value(Source::Constant, Form::AsIs, bytes.into())),
    };
    Ok(Origin::Argument {
        function: function.to_owned(),
        bytes: argument(index),
        length: length.ok_or_else(|| {
            anyhow!("LENGTH is not valid; write a number of bytes, arg0 to arg{last}, or text")
        })?,
    })
}

fn parse(text: &str) -> Result<Origin> {
    Ok(match text.split_once(':') {
        None if text == "stdin" => Origin::StandardInput,
        None if text == "random" => Origin::Random,
        Some(("file" | "env" | "symbol", "")) => bail!("names nothing; {FORMS}"),
        Some(("file", glob)) => {
            glob::Pattern::new(glob)
                .map_err(|error| anyhow!("{}; write a literal [ or * as [[] or [*]", error.msg))?;
            Origin::File(glob.to_owned())
        }
        Some(("env", name)) => {
            ensure!(!name.contains('='), "holds a value; write only the name");
            Origin::Environment(name.to_owned())
        }
        Some(("symbol", name)) => Origin::Symbol(name.to_owned()),
        Some(("arg", rest)) => parse_argument(rest)?,
        _ => bail!("is of no known form; {FORMS}"),
    })
}

fn option(text: &str, is_public: bool) -> String {
    let name = if is_public { "public" } else { "secret" };
    format!("--{name} {}", printable(text))
}

impl Spec {
    pub fn parse(text: &str, is_public: bool) -> Result<Self> {
        Ok(Self {
            origin: parse(text).map_err(|error| error.context(option(text, is_public)))?,
            text: text.to_owned(),
            is_public,
        })
    }

    /// What a crypto library's secrets are made of.
    pub fn usual_secrets() -> [Self; 2] {
        [("key files", Origin::KeyFiles), ("random", Origin::Random)].map(|(text, origin)| Self {
            text: text.to_owned(),
            is_public: false,
            origin,
        })
    }

    /// As the user typed it.
    pub fn option(&self) -> String {
        option(&self.text, self.is_public)
    }

    /// What to try if no workload read it.
    pub fn advice(&self) -> &'static str {
        match self.origin {
            Origin::File(_) | Origin::KeyFiles => {
                "check the path, which counts from here, and that the program reads the file or \
                 is sent what it holds"
            }
            Origin::Environment(_) => {
                "set the variable for the program, in a workload that makes it look there"
            }
            Origin::StandardInput => "give the program some input, as in '{} < FILE'",
            Origin::Random => {
                "add a workload in which the program asks the kernel for random bytes"
            }
            Origin::Symbol(_) => "add a workload in which the program uses the variable",
            Origin::Argument { .. } => {
                "add a workload that calls the function, and check INDEX and LENGTH"
            }
        }
    }
}
