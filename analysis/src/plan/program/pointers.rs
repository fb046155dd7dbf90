//! Follows pointers to secrets forwards over all own code, traced or not: through registers, stack
//! slots, arguments, results and global words. What passes through other memory is only *loaded*.

use std::collections::{HashMap, HashSet};
use std::ops::BitOrAssign;

use harden_elf::Vaddr;

use super::code::{Call, Callee, Code, Source, Value, libc};
use super::secrets::Secrets;
use super::trace::Trace;
use crate::profile::Place;

/// What a value of one function may be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    /// It points to a secret object, or into a secret frame, whoever called.
    pub object: bool,
    pub secret_frame: bool,
    pub loaded: bool,
    pub in_frame: bool,
    /// A bit for each of the function's arguments.
    pub arguments: u8,
}

impl BitOrAssign for Flow {
    fn bitor_assign(&mut self, other: Self) {
        self.object |= other.object;
        self.secret_frame |= other.secret_frame;
        self.loaded |= other.loaded;
        self.in_frame |= other.in_frame;
        self.arguments |= other.arguments;
    }
}

impl Flow {
    pub fn is_own_secret(self) -> bool {
        self.object || self.secret_frame
    }

    /// What is left of it in another function.
    fn elsewhere(self) -> Self {
        Self {
            in_frame: false,
            arguments: 0,
            ..self
        }
    }
}

pub fn each_bit(mask: u8) -> impl Iterator<Item = usize> {
    (0..6).filter(move |index| mask >> index & 1 != 0)
}

pub struct Pointers<'a> {
    code: &'a Code,
    secrets: &'a Secrets,
    /// By the instruction that makes a value.
    made: HashMap<Place, Flow>,
    /// By function and argument, over all callers.
    given: HashMap<(Place, usize), Flow>,
    returned: HashMap<Place, Flow>,
    globals: HashMap<Place, Flow>,
    /// The arguments that each function uses as pointers, or keeps.
    used: HashMap<Place, u8>,
    changed: bool,
}

fn add<K: std::hash::Hash + Eq>(map: &mut HashMap<K, Flow>, key: K, flow: Flow) -> bool {
    if flow == Flow::default() {
        return false;
    }
    let known = map.entry(key).or_default();
    let before = *known;
    *known |= flow;
    *known != before
}

impl<'a> Pointers<'a> {
    pub fn follow(code: &'a Code, secrets: &'a Secrets, trace: &Trace) -> Self {
        let mut pointers = Self {
            code,
            secrets,
            made: HashMap::new(),
            given: HashMap::new(),
            returned: HashMap::new(),
            globals: HashMap::new(),
            used: HashMap::new(),
            changed: true,
        };
        pointers.seed();
        while std::mem::take(&mut pointers.changed) {
            for &entry in code.routines.keys() {
                pointers.pass(entry, trace);
            }
        }
        pointers
    }

    fn seed(&mut self) {
        let object = Flow {
            object: true,
            ..Flow::default()
        };
        let (code, secrets) = (self.code, self.secrets);
        let mut makers: HashSet<Place> = secrets.makers.iter().copied().collect();
        for (variables, file) in secrets.variables.iter().zip(code.first..) {
            for moved in &variables.moved {
                makers.extend(moved.references.iter().map(|&at| Place::new(file, at)));
                (self.globals).extend(
                    moved
                        .pointers
                        .iter()
                        .map(|&at| (Place::new(file, at), object)),
                );
            }
        }
        for (&entry, routine) in &code.routines {
            // A word that is loaded from a secret variable is not that variable's address.
            let loads = routine.notes.sources.iter();
            for (&at, _) in loads.filter(|(_, source)| matches!(source, Source::Global(_))) {
                makers.remove(&Place::new(entry.member(), Vaddr(at)));
            }
            let reads = code
                .sites(entry)
                .filter(|(_, call)| self.gets_secret_variable(entry, call));
            makers.extend(reads.map(|(at, _)| at));
        }
        self.made.extend(makers.into_iter().map(|at| (at, object)));
    }

    fn gets_secret_variable(&self, entry: Place, call: &Call) -> bool {
        let names = |at| {
            let source = self.code.routines[&entry].notes.sources.get(&at);
            let Some(&Source::Address(text)) = source else {
                return false;
            };
            let bytes = self.code.file(entry).image.read_to_end(Vaddr(text));
            let name = bytes.unwrap_or_default().split(|&byte| byte == 0).next();
            (self.secrets.environment.iter()).any(|secret| Some(secret.as_bytes()) == name)
        };
        let name = call.arguments[0];
        !self.secrets.environment.is_empty()
            && call
                .callee
                .name()
                .is_some_and(|own| libc::is_named(own, "getenv secure_getenv"))
            && (name.sources().any(names) || name.loaded || name.arguments != 0)
    }

    pub fn flow(&self, entry: Place, value: Value) -> Flow {
        let mut flow = Flow {
            object: false,
            secret_frame: value.is_frame() && self.secrets.frames.contains(&entry),
            loaded: value.loaded,
            in_frame: value.is_frame(),
            arguments: value.arguments,
        };
        for source in value.sources() {
            let at = Place::new(entry.member(), Vaddr(source));
            flow |= self.made.get(&at).copied().unwrap_or_default();
        }
        flow
    }

    /// Likewise, with what any caller may give as the arguments.
    fn in_any_call(&self, entry: Place, mut flow: Flow) -> Flow {
        for index in each_bit(flow.arguments) {
            flow |= self.given.get(&(entry, index)).copied().unwrap_or_default();
        }
        flow
    }

    /// Only the secret part of a value: what is its function's own, and the arguments that may be.
    pub fn secret(&self, entry: Place, value: Value) -> Option<Flow> {
        let mut flow = self.flow(entry, value);
        let given =
            each_bit(flow.arguments).filter(|&index| self.given.contains_key(&(entry, index)));
        flow.arguments = given.fold(0, |mask, index| mask | 1 << index);
        (flow.is_own_secret() || flow.arguments != 0).then_some(flow)
    }

    pub fn is_object(&self, entry: Place, value: Value) -> bool {
        self.in_any_call(entry, self.flow(entry, value)).object
    }

    /// The arguments of a call that may be pointers.
    pub fn used_by(&self, call: &Call) -> u8 {
        match &call.callee {
            Callee::Own(callee) => self.used.get(callee).copied().unwrap_or(0),
            Callee::Foreign(_, known, _) => known.pointers,
            Callee::Library(_) => libc::ALL_ARGUMENTS,
            Callee::Unknown => 0b1111,
        }
    }

    /// Whether a pointer to a secret frame is stored where it is no longer followed.
    pub fn any_escapes(&self) -> bool {
        self.code.routines.iter().any(|(&entry, routine)| {
            let mut stores = routine.notes.stores.iter();
            stores.any(|&(_, value)| self.secret(entry, value).is_some())
        })
    }

    fn give(&mut self, callee: Place, index: usize, flow: Flow) {
        let secret = Flow {
            loaded: false,
            ..flow.elsewhere()
        };
        self.changed |= add(&mut self.given, (callee, index), secret);
    }

    fn pass_call(&mut self, entry: Place, at: Place, call: &Call, trace: &Trace) {
        let arguments = call.arguments.map(|value| self.flow(entry, value));
        let mut result = Flow::default();
        let mut callees = trace.targets.get(&at).cloned().unwrap_or_default();
        match &call.callee {
            Callee::Own(callee) => {
                let returned = self.returned.get(callee).copied().unwrap_or_default();
                result = returned.elsewhere();
                each_bit(returned.arguments).for_each(|index| result |= arguments[index]);
                callees = vec![*callee];
            }
            other => {
                result.loaded = true;
                let is = |names| other.name().is_some_and(|name| libc::is_named(name, names));
                if is("realloc reallocarray") {
                    result |= arguments[0];
                } else if is("pthread_create") {
                    self.start_thread(entry, call, arguments[3]);
                }
            }
        }
        for callee in callees {
            for (index, &flow) in arguments.iter().enumerate() {
                self.give(callee, index, self.in_any_call(entry, flow));
            }
        }
        self.changed |= add(&mut self.made, at, result);
    }

    fn start_thread(&mut self, entry: Place, call: &Call, argument: Flow) {
        for source in call.arguments[2].sources() {
            if let Some(&Source::Address(start)) =
                self.code.routines[&entry].notes.sources.get(&source)
            {
                let flow = self.in_any_call(entry, argument);
                self.give(Place::new(entry.member(), Vaddr(start)), 0, flow);
            }
        }
    }

    fn pass(&mut self, entry: Place, trace: &Trace) {
        let code = self.code;
        let routine = &code.routines[&entry];
        let here = |address| Place::new(entry.member(), Vaddr(address));
        let mut used = 0;
        for (&at, source) in &routine.notes.sources {
            if let Source::Global(word) = *source {
                let mut flow = self.globals.get(&here(word)).copied().unwrap_or_default();
                flow.loaded = true;
                self.changed |= add(&mut self.made, here(at), flow);
            }
        }
        for (at, call) in code.sites(entry) {
            self.pass_call(entry, at, call, trace);
            let passed = each_bit(self.used_by(call)).map(|index| call.arguments[index]);
            for value in passed.chain(call.stacked) {
                used |= self.flow(entry, value).arguments;
            }
        }
        for &(word, value) in &routine.notes.stores {
            let flow = self.flow(entry, value);
            used |= flow.arguments;
            if let Some(word) = word {
                let flow = self.in_any_call(entry, flow).elsewhere();
                self.changed |= add(&mut self.globals, here(word), flow);
            }
        }
        for &(_, value) in &routine.notes.accesses {
            used |= self.flow(entry, value).arguments;
        }
        // A function's frame is over when it returns.
        let returned = Flow {
            secret_frame: false,
            ..self.flow(entry, routine.returned)
        };
        self.changed |= add(&mut self.returned, entry, returned);
        self.changed |= self.used.insert(entry, used) != Some(used);
    }
}
