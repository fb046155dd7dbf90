//! Finds secrets with no trace: the memory that own code hands to a library as a key or a state.
//!
//! The pointer is followed back through arguments and results, and never through memory.

use std::collections::HashSet;

use harden_cfg::{BranchKind, Target as Aim};
use harden_elf::{Image, Vaddr, abi};

use super::code::{Callee, Code, Source, Value, libc};
use super::secrets::{Memory, Secrets};
use crate::Target;
use crate::model::{self, Form};
use crate::profile::Place;

/// How many functions a pointer is followed through.
const DEPTH: usize = 5;

/// The rules that name an argument itself, each with that argument.
fn rules(target: &Target) -> impl Iterator<Item = (&model::Secret, usize)> {
    let all = target.models.iter().flat_map(|model| &model.secret);
    all.filter_map(|rule| {
        let is_plain = rule.bytes.source == model::Source::Argument
            && rule.bytes.form == Form::AsIs
            && rule.bytes.plus == 0;
        is_plain.then_some((rule, rule.bytes.number as usize))
    })
}

/// Whether there is anything to infer in a file.
pub fn hands_over_secrets(target: &Target, image: &Image) -> bool {
    let mut imports = image.dynamic_symbols().iter().filter(|s| !s.defined);
    imports.any(|symbol| rules(target).any(|(rule, _)| rule.functions.contains(&symbol.name)))
}

struct Search<'a> {
    target: &'a Target,
    code: &'a Code,
    secrets: &'a mut Secrets,
    length: u64,
    seen: HashSet<(Place, usize)>,
}

pub fn add(target: &Target, code: &Code, secrets: &mut Secrets) {
    let mut search = Search {
        target,
        code,
        secrets,
        length: 0,
        seen: HashSet::new(),
    };
    for (&entry, routine) in &code.routines {
        for call in &routine.calls {
            let Callee::Library(name) = &call.callee else {
                continue;
            };
            for (rule, argument) in rules(target).filter(|rule| rule.0.functions.contains(name)) {
                let is_constant = rule.length.source == model::Source::Constant;
                let length = if is_constant { rule.length.number } else { 1 };
                search.length = rule.size.map_or(length.max(1), u64::from);
                // Arguments on the stack are not told apart.
                if let Some(value) = call.arguments.get(argument).copied().or(call.stacked) {
                    search.follow(entry, value, &[], 0);
                }
            }
        }
    }
}

impl Search<'_> {
    /// `outer` holds the return addresses of the calls whose results led here, innermost first.
    fn follow(&mut self, entry: Place, value: Value, outer: &[Place], depth: usize) {
        let code = self.code;
        if depth > DEPTH {
            return;
        }
        if value.is_frame() && outer.is_empty() {
            self.secrets.add_frame(entry, true);
        }
        for source in value.sources() {
            self.follow_source(
                entry,
                Place::new(entry.member(), Vaddr(source)),
                outer,
                depth,
            );
        }
        for index in (0..6).filter(|index| value.arguments >> index & 1 != 0) {
            let callers = match outer.first() {
                Some(&returns_to) => code.call_before(returns_to).into_iter().collect(),
                None if self.seen.insert((entry, index)) => code.callers(entry).to_vec(),
                None => Vec::new(),
            };
            for at in callers {
                if let Some((owner, call)) = code.owner(at).zip(code.call_at(at)) {
                    let further = outer.get(1..).unwrap_or_default();
                    self.follow(owner, call.arguments[index], further, depth + 1);
                }
            }
        }
    }

    fn follow_source(&mut self, entry: Place, at: Place, outer: &[Place], depth: usize) {
        let code = self.code;
        let Some(call) = code.call_at(at) else {
            let source = code.routines[&entry].notes.sources.get(&at.address().0);
            return match source {
                Some(&Source::Address(start)) => self.add_variable(entry, start),
                Some(&Source::Global(word)) => self.follow_global(entry.member(), word, depth),
                _ => {}
            };
        };
        let returns_to = Place::new(at.member(), at.address() + call.branch.len.into());
        let own = (call.branch.kind == BranchKind::Call).then_some(returns_to);
        let chain: Vec<Place> = own.into_iter().chain(outer.iter().copied()).collect();
        match &call.callee {
            _ if chain.is_empty() => {}
            Callee::Own(callee) => {
                let returned = code.routine(*callee).map(|routine| routine.returned);
                self.follow(*callee, returned.unwrap_or_default(), &chain, depth + 1);
            }
            Callee::Foreign(name, ..) => self.add_allocation(name, chain),
            Callee::Library(name) => {
                for export in self.target.exported(std::slice::from_ref(name)) {
                    self.search_library(export, chain.clone(), 0);
                }
            }
            Callee::Unknown => {}
        }
    }

    fn follow_global(&mut self, file: usize, word: u64, depth: usize) {
        let routines = self
            .code
            .routines
            .iter()
            .filter(|(at, _)| at.member() == file);
        for (&entry, routine) in routines {
            for &(_, value) in routine.notes.stores.iter().filter(|s| s.0 == Some(word)) {
                self.follow(entry, value, &[], depth + 2);
            }
        }
    }

    fn add_variable(&mut self, entry: Place, start: u64) {
        let mut segments = self.code.file(entry).image.segments().iter();
        if segments.any(|s| {
            s.is_load() && s.flags & abi::PF_W != 0 && (s.vaddr.0..s.end().0).contains(&start)
        }) {
            let all = self.secrets.secret_bytes.entry(entry.member()).or_default();
            all.push((false, start..start.saturating_add(self.length.max(1))));
        }
    }

    fn add_allocation(&mut self, name: &str, chain: Vec<Place>) {
        let heap = "malloc calloc realloc reallocarray memalign aligned_alloc strdup strndup";
        let memory = match name {
            _ if libc::is_named(name, heap) => Memory::Heap,
            _ if libc::is_named(name, "mmap") => Memory::Mapping,
            _ => return,
        };
        self.secrets
            .infer_rule(self.target, self.code, memory, chain);
    }

    /// A library that hands out guarded memory maps it within a call or two.
    fn search_library(&mut self, function: Place, chain: Vec<Place>, depth: usize) {
        let member = &self.target.members[function.member()];
        let found = member
            .cfg
            .function_at(function.address())
            .filter(|_| depth < 3);
        for branch in found.map_or(&[][..], |own| member.cfg.branches_in(own)) {
            let mut chain = chain.clone();
            if branch.kind == BranchKind::Call {
                chain.insert(
                    0,
                    Place::new(function.member(), branch.at + branch.len.into()),
                );
            }
            match (
                member.symbol_behind(branch),
                member.cfg.resolve(branch.target),
            ) {
                (Some(symbol), None) if libc::is_named(&symbol.name, "mmap") => {
                    self.add_allocation(&symbol.name, chain);
                }
                (_, Some(to)) if branch.target != Aim::Unknown => {
                    self.search_library(Place::new(function.member(), to), chain, depth + 1);
                }
                _ => {}
            }
        }
    }
}
