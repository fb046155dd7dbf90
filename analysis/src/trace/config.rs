//! Tells the tracer what to watch, in the form that `tracer/config.c` reads.
//!
//! The tracer numbers images from 1: first the domain's members, then the C library.

use std::path::{Path, PathBuf};

use harden_elf::{Image, Vaddr};

use crate::Target;
use crate::model::{Form, Public, Source, Value};
use crate::profile::Place;

pub struct Paths {
    pub traces: PathBuf,
    /// Files whose path starts with this hold long-term secrets.
    pub secrets: PathBuf,
    /// Likewise for connection secrets.
    pub connection_secrets: PathBuf,
    pub members: Vec<PathBuf>,
    pub system: PathBuf,
}

const TAG_LONG_TERM: u64 = 1;
const TAG_CONNECTION: u64 = 2;

pub const ROLE_PROGRAM: u64 = 0;
pub const ROLE_DOMAIN: u64 = 1;
pub const ROLE_SYSTEM: u64 = 2;

#[derive(Clone, Copy, Default)]
pub enum Action {
    #[default]
    Allocate,
    Reallocate,
    Free,
    Public,
    PublicResult,
    Wipe,
    Connection,
    Secret,
    SecretWritten,
    PublicArgument,
    Print,
    Buffer,
    Pool,
    Resolve,
    Sandboxed,
}

#[derive(Clone, Copy, Default)]
pub struct Hook {
    pub action: Action,
    pub pointer: Value,
    pub length: Value,
    pub extra: Value,
    pub expected: u64,
    pub except_from: usize,
}

pub const fn value(source: Source, form: Form, number: u64) -> Value {
    Value {
        source,
        form,
        number,
        plus: 0,
    }
}

pub const fn argument(index: u64) -> Value {
    value(Source::Argument, Form::AsIs, index)
}

const RESULT: Value = value(Source::Result, Form::AsIs, 0);
pub const ONE: Value = value(Source::Constant, Form::AsIs, 1);

/// The C library's allocator. An object's size is the product of `length` and `extra`.
pub fn allocator_hooks() -> [(&'static str, Hook); 7] {
    let hook = |action, pointer, length, extra| Hook {
        action,
        pointer,
        length,
        extra,
        ..Hook::default()
    };
    let makes = |length, extra| hook(Action::Allocate, RESULT, length, extra);
    let stored = value(Source::Argument, Form::Load64, 0);
    [
        ("malloc", makes(argument(0), ONE)),
        ("calloc", makes(argument(0), argument(1))),
        (
            "realloc",
            hook(Action::Reallocate, RESULT, argument(1), ONE),
        ),
        ("free", hook(Action::Free, argument(0), ONE, ONE)),
        ("memalign", makes(argument(1), ONE)),
        ("aligned_alloc", makes(argument(1), ONE)),
        (
            "posix_memalign",
            hook(Action::Allocate, stored, argument(2), ONE),
        ),
    ]
}

#[derive(Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    pub fn entry(&mut self, kind: &str, numbers: &[u64], path: Option<&Path>) {
        let mut field = |bytes: &[u8]| {
            self.0.extend(bytes);
            self.0.push(0);
        };
        field(kind.as_bytes());
        for number in numbers {
            field(number.to_string().as_bytes());
        }
        if let Some(path) = path {
            field(path.as_os_str().as_encoded_bytes());
        }
    }

    pub fn hook(&mut self, at: Place, hook: Hook) {
        let mut numbers = vec![at.member() as u64 + 1, at.address().0, hook.action as u64];
        for value in [hook.pointer, hook.length, hook.extra] {
            numbers.extend([value.source as u64, value.form as u64, value.number]);
            numbers.push(value.plus.cast_unsigned().into());
        }
        numbers.extend([hook.expected, hook.except_from as u64]);
        self.entry("hook", &numbers, None);
    }
}

pub fn public_hook(target: &Target, rule: &Public) -> Hook {
    let mut sonames = target.models[0].libraries.iter();
    Hook {
        action: rule.bytes.map_or(Action::PublicResult, |_| Action::Public),
        pointer: rule.bytes.unwrap_or_default(),
        length: rule.length.unwrap_or_default(),
        extra: rule.when.as_ref().map(|c| c.value).unwrap_or_default(),
        expected: rule.when.as_ref().map_or(0, |c| c.is),
        except_from: sonames
            .position(|name| Some(name) == rule.except_from.as_ref())
            .map_or(0, |index| index + 1),
    }
}

fn definition(image: &Image, name: &str) -> Option<Vaddr> {
    let mut symbols = image.dynamic_symbols().iter();
    Some(symbols.find(|s| s.defined && s.name == name)?.value)
}

pub fn write(target: &Target, system: &Image, paths: &Paths) -> Vec<u8> {
    let mut out = Writer::default();
    out.entry("output", &[], Some(&paths.traces));
    out.entry("secret-files", &[TAG_LONG_TERM], Some(&paths.secrets));
    out.entry(
        "secret-files",
        &[TAG_CONNECTION],
        Some(&paths.connection_secrets),
    );
    out.entry(
        "shortest-secret",
        &[target.models[0].shortest_secret.into()],
        None,
    );
    for path in &paths.members {
        out.entry("image", &[ROLE_DOMAIN], Some(path));
    }
    out.entry("image", &[ROLE_SYSTEM], Some(&paths.system));

    for (name, hook) in allocator_hooks() {
        if let Some(entry) = definition(system, name) {
            out.hook(Place::new(target.members.len(), entry), hook);
        }
    }
    for rule in &target.models[0].public {
        for entry in target.exported(&rule.functions) {
            out.hook(entry, public_hook(target, rule));
        }
    }
    for rule in &target.models[0].connection {
        let hook = Hook {
            action: Action::Connection,
            ..public_hook(target, rule)
        };
        target
            .exported(&rule.functions)
            .for_each(|entry| out.hook(entry, hook));
    }
    for (member, image) in target.members.iter().zip(1..) {
        for function in member.cfg.functions().iter().filter(|f| f.callable) {
            out.entry("function", &[image, function.entry.0], None);
        }
    }
    for entry in target.exported(&target.models[0].allocator.wipers) {
        let hook = Hook {
            action: Action::Wipe,
            pointer: argument(0),
            ..Hook::default()
        };
        out.hook(entry, hook);
    }
    for index in (0..target.members.len()).filter(|&index| target.is_general(index)) {
        out.entry("wrapper", &[index as u64 + 1, 0, u32::MAX.into()], None);
    }
    for entry in target.single_wrappers() {
        let cfg = &target.members[entry.member()].cfg;
        if let Some(function) = cfg.function_at(entry.address()) {
            let image = entry.member() as u64 + 1;
            out.entry("wrapper", &[image, function.entry.0, function.end.0], None);
        }
    }
    out.0
}
