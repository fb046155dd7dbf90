//! Tells the tracer which functions and variables to watch.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use harden_cfg::Cfg;
use harden_elf::{Vaddr, abi, printable};

use super::hardened::moved_offset;
use super::images::Images;
use super::sources::{Entries, Kind};
use super::spec::{Origin, Spec};
use crate::linked::{self, Functions};
use crate::model::{ARGUMENTS, Form, Source, Value};
use crate::profile::Place;
use crate::profile::workload::TracedFile;
use crate::trace::config::{
    Action, Hook, ONE, ROLE_PROGRAM, ROLE_SYSTEM, Writer, allocator_hooks, argument, public_hook,
    value,
};
use crate::{Sandboxed, Target};

const TEXT: Value = value(Source::Argument, Form::TextLength, 0);
const STANDARD_OUTPUT: u64 = ARGUMENTS;

/// Each function with two factors of the length of its first argument, and where its stream is.
const PRINTERS: &[(&str, Value, Value, u64)] = &[
    ("fwrite", argument(1), argument(2), 3),
    ("fwrite_unlocked", argument(1), argument(2), 3),
    ("fputs", TEXT, ONE, 1),
    ("fputs_unlocked", TEXT, ONE, 1),
    ("puts", TEXT, ONE, STANDARD_OUTPUT),
];
const SIDE_SANDBOXED: u64 = 1;
const SIDE_CALLERS: u64 = 2;
/// The tracer has room for no more hooks. What further functions touch is lent all the same.
const MOST_WAYS_IN: usize = 6000;
const BUFFER_ALLOCATOR: &str = "_IO_file_doallocate";

struct Hooks<'a> {
    out: &'a mut Writer,
    images: &'a Images<'a>,
    /// Those of a static program's C library.
    linked: Functions,
}

impl Hooks<'_> {
    /// Calls between masked copies never pass the function itself.
    fn add(&mut self, at: Place, hook: Hook) {
        self.out.hook(at, hook);
        if let Some(copy) = self.images.0[at.member()].copies.copy_of(at.address()) {
            self.out.hook(Place::new(at.member(), copy), hook);
        }
    }

    /// Where the C library has one of its functions, or the program a stand-in for it.
    fn standard(&self, name: &str) -> Vec<Place> {
        let mut found = self.images.symbols(name);
        for (_, renamed) in harden_runtime::ALLOCATOR.iter().filter(|f| f.0 == name) {
            found.extend(self.images.symbols(renamed));
        }
        found.retain(|(_, s)| s.kind == abi::STT_FUNC && s.binding != abi::STB_LOCAL);
        let linked = self.linked.entry_of(name).map(|entry| Place::new(0, entry));
        let mut places = Vec::from_iter(found.into_iter().map(|(at, _)| at).chain(linked));
        places.dedup();
        places
    }

    fn add_c_library(&mut self) {
        for (name, hook) in allocator_hooks() {
            (self.standard(name).into_iter()).for_each(|at| self.add(at, hook));
        }
        for &(name, length, extra, expected) in PRINTERS {
            let hook = Hook {
                action: Action::Print,
                pointer: argument(0),
                length,
                extra,
                expected,
                ..Hook::default()
            };
            (self.standard(name).into_iter()).for_each(|at| self.add(at, hook));
        }
        // In a static program a stream's buffer is protected as any other object of the heap is.
        if self.linked.malloc.is_some() {
            return;
        }
        let hook = Hook {
            action: Action::Buffer,
            ..Hook::default()
        };
        (self.standard(BUFFER_ALLOCATOR).into_iter()).for_each(|at| self.add(at, hook));
    }

    fn image_of(&self, soname: &str) -> Option<usize> {
        let mut all = self.images.0.iter();
        all.position(|known| known.image.soname() == Some(soname))
    }

    fn add_models(&mut self, target: &Target, source: usize) {
        for (index, model) in target.models.iter().enumerate() {
            let members = target.members_of(index);
            let mut rules = Vec::new();
            for rule in &model.public {
                let except_from = rule.except_from.as_ref().and_then(|n| self.image_of(n));
                let hook = Hook {
                    except_from: except_from.map_or(0, |image| image + 1),
                    ..public_hook(target, rule)
                };
                rules.push((&rule.functions, hook));
            }
            for rule in &model.secret {
                let hook = Hook {
                    action: if rule.written {
                        Action::SecretWritten
                    } else {
                        Action::Secret
                    },
                    pointer: rule.bytes,
                    length: rule.length,
                    expected: source as u64,
                    // For these actions any image stands for all of the models'.
                    except_from: 1,
                    ..Hook::default()
                };
                rules.push((&rule.functions, hook));
            }
            for (functions, hook) in rules {
                for at in (target.exported(functions)).filter(|at| members.contains(&at.member())) {
                    if let Some(image) = self.image_of(&target.members[at.member()].soname) {
                        self.add(Place::new(image, at.address()), hook);
                    }
                }
            }
        }
    }

    fn add_sandbox(&mut self, sandboxed: &Sandboxed) {
        for image in sandboxed
            .needed
            .iter()
            .filter_map(|name| self.image_of(name))
            .collect::<Vec<_>>()
        {
            self.out
                .entry("side", &[image as u64 + 1, SIDE_CALLERS], None);
        }
        for library in &sandboxed.libraries {
            let Some(image) = self.image_of(&library.soname) else {
                continue;
            };
            self.out
                .entry("side", &[image as u64 + 1, SIDE_SANDBOXED], None);
            let exports = BTreeSet::from_iter(library.exports().map(|symbol| symbol.value));
            for entry in exports
                .into_iter()
                .take(MOST_WAYS_IN / sandboxed.libraries.len())
            {
                let hook = Hook {
                    action: Action::Sandboxed,
                    expected: library.arguments_taken(entry).into(),
                    ..Hook::default()
                };
                self.add(Place::new(image, entry), hook);
            }
        }
    }

    fn find_offset(&self, file: &str, digits: &str) -> Result<Place> {
        let offset = u64::from_str_radix(digits, 16)
            .map_err(|_| anyhow!("the offset is not hexadecimal; write FILE+0x1a2b"))?;
        let index = self.images.0.iter().position(|known| {
            let paths = [known.image.path(), &known.path];
            TracedFile::name_of(known.image) == file || paths.iter().any(|p| p.ends_with(file))
        });
        let index = index.or((file == "image").then_some(0)).ok_or_else(|| {
            let file = printable(file);
            anyhow!("the input loads no file named {file}; if it is a module, name it with --with")
        })?;
        let mut segments = self.images.0[index].image.segments().iter();
        ensure!(
            segments.any(|s| {
                let is_code = s.kind == abi::PT_LOAD && s.flags & abi::PF_X != 0;
                is_code && offset.wrapping_sub(s.vaddr.0) < s.file_size
            }),
            "that file has no code there; give the function's address as objdump prints it"
        );
        Ok(Place::new(index, Vaddr(offset)))
    }

    fn add_function(&mut self, function: &str, hook: Hook) -> Result<()> {
        if let Some((file, digits)) = function.rsplit_once("+0x") {
            self.add(self.find_offset(file, digits)?, hook);
            return Ok(());
        }
        let mut found = self.images.symbols(function);
        found.retain(|(_, s)| {
            matches!(s.kind, abi::STT_FUNC | abi::STT_GNU_IFUNC | abi::STT_NOTYPE)
        });
        ensure!(
            !found.is_empty(),
            "no loaded file has a function of that name; if its file is stripped, write \
             FILE+0xOFFSET, and if it is a module, name it with --with"
        );
        for (at, symbol) in found {
            if symbol.kind == abi::STT_GNU_IFUNC {
                let resolver = Hook {
                    action: Action::Resolve,
                    ..Hook::default()
                };
                self.out.hook(at, resolver);
                self.out.hook(Place::new(at.member(), Vaddr(0)), hook);
            } else {
                self.add(at, hook);
            }
        }
        Ok(())
    }

    fn add_variable(&mut self, name: &str, number: usize, is_public: bool) -> Result<()> {
        let mut found = self.images.symbols(name);
        let is_named = !found.is_empty();
        found.retain(|(_, s)| matches!(s.kind, abi::STT_OBJECT | abi::STT_TLS) && s.size > 0);
        // The C library's private names are not what the user means.
        if found
            .iter()
            .any(|(at, _)| self.images.0[at.member()].role == ROLE_PROGRAM)
        {
            found.retain(|(at, _)| self.images.0[at.member()].role != ROLE_SYSTEM);
        }
        if found.is_empty() && is_named {
            bail!("is no variable of known size; for a function, write arg:FUNCTION:INDEX:LENGTH");
        }
        ensure!(
            !found.is_empty(),
            "no loaded file has a symbol of that name; use a build that is not stripped, or name \
             its module with --with"
        );
        let mut entries = Entries {
            out: self.out,
            number,
            is_public,
        };
        for (at, symbol) in found {
            let is_local = symbol.kind == abi::STT_TLS;
            let kind = if is_local {
                Kind::ThreadLocal
            } else {
                Kind::Variable
            };
            let file = &self.images.0[at.member()];
            let offset = moved_offset(file.image, file.running, is_local, at.address().0);
            entries.add(kind, [at.member() as u64 + 1, offset, symbol.size], "");
        }
        Ok(())
    }

    fn add_option(&mut self, number: usize, spec: &Spec) -> Result<()> {
        match &spec.origin {
            Origin::Symbol(name) => self.add_variable(name, number, spec.is_public),
            Origin::Argument {
                function,
                bytes,
                length,
            } => {
                let hook = Hook {
                    action: if spec.is_public {
                        Action::PublicArgument
                    } else {
                        Action::Secret
                    },
                    pointer: *bytes,
                    length: *length,
                    expected: number as u64,
                    ..Hook::default()
                };
                self.add_function(function, hook)
            }
            _ => Ok(()),
        }
    }
}

/// The models' rules are the source whose number follows those of `specs`.
pub fn write(out: &mut Writer, target: &Target, images: &Images, specs: &[Spec]) -> Result<()> {
    let input = &target.input;
    let cfg = linked::is_static(input).then(|| Cfg::recover(input));
    let linked = cfg.transpose()?.map(|cfg| Functions::find(input, &cfg));
    if let Some(functions) = &linked {
        functions.check(input)?;
    }
    let mut hooks = Hooks {
        out,
        images,
        linked: linked.unwrap_or_default(),
    };
    hooks.add_c_library();
    hooks.add_models(target, specs.len());
    hooks.add_sandbox(&target.sandboxed);
    for (number, spec) in specs.iter().enumerate() {
        hooks
            .add_option(number, spec)
            .with_context(|| spec.option())?;
    }
    Ok(())
}

/// `allocator` counts in the tracer's list of files, from 1.
pub fn write_pool(out: &mut Writer, allocator: Place, size_argument: u8) {
    let hook = Hook {
        action: Action::Pool,
        length: value(Source::Argument, Form::Low32, size_argument.into()),
        ..Hook::default()
    };
    out.hook(
        Place::new(allocator.member() - 1, allocator.address()),
        hook,
    );
}
