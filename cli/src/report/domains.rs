//! The part of a report that says which code runs in which domain, and why.

use std::collections::HashSet;

use harden_analysis::plan::{Fact, GateReason, Point, file_name};
use harden_analysis::profile::Place;
use harden_analysis::violations::Domain;
use harden_elf::Vaddr;
use serde::{Deserialize, Serialize};

use super::Names;
use crate::analyse::Analysis;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Amount {
    pub functions: usize,
    pub memory_instructions: usize,
}

/// What may be open while a function runs, least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Colour {
    Outside,
    NeverSeen,
    Connection,
    LongTermReachable,
    LongTerm,
}

#[derive(Serialize, Deserialize)]
pub struct Share {
    pub name: Domain,
    pub traced: Amount,
    pub reachable: Amount,
}

#[derive(Serialize, Deserialize)]
pub struct Map {
    pub file: String,
    /// The start and end of neighbouring functions of one colour.
    pub ranges: Vec<(u64, u64, Colour)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Spot {
    pub file: String,
    pub vaddr: u64,
    pub near: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    Entry,
    Call,
    Instructions,
    Loop,
}

#[derive(Serialize, Deserialize)]
pub struct Gate {
    #[serde(flatten)]
    pub at: Spot,
    pub form: Form,
    pub domain: Domain,
    /// False if it closes the domain.
    pub opens: bool,
    pub reason: GateReason,
    /// Where a call leads, if that is known.
    pub function: Option<Spot>,
}

/// How much each rule for unseen paths covers.
#[derive(Serialize, Deserialize)]
pub struct Rules {
    /// Basic blocks.
    pub never_seen: usize,
    /// Functions.
    pub key_operations: usize,
    /// Pairs of a function and an allocation site.
    pub handlers: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Domains {
    /// Of the input and the bundled libraries.
    pub code: Amount,
    pub domains: [Share; 2],
    pub inner_gates: Vec<Gate>,
    pub unseen_rules: Rules,
    pub open_callbacks: Vec<Spot>,
    pub map: Vec<Map>,
}

/// The members, then the input, and then the other own files.
pub struct Files<'a>(Vec<(String, Names<'a>)>, usize);

impl<'a> Files<'a> {
    pub fn of(Analysis { target, plan, .. }: &'a Analysis) -> Self {
        let members = target.members.iter().map(|m| (m.soname.clone(), &m.image));
        let all = members.chain([(file_name(&target.input), &target.input)]);
        let own = plan.program.files.iter().skip(1);
        let all = all.chain(own.map(|file| (file.name.clone(), &file.image)));
        let named = all.map(|(name, image)| (name, Names::of(image)));
        Self(named.collect(), target.members.len())
    }

    /// In the file of that name, which need not be one of these, or else in the input.
    pub fn spot_in(&self, name: Option<&String>, at: Vaddr) -> Spot {
        let known = |name: &String| self.0.iter().position(|file| file.0 == *name);
        match name.map_or(Some(self.1), known) {
            Some(index) => self.spot(Place::new(index, at)),
            None => Spot {
                file: name.cloned().unwrap_or_default(),
                vaddr: at.0,
                near: None,
            },
        }
    }

    pub fn spot(&self, place: Place) -> Spot {
        let (file, names) = &self.0[place.member()];
        Spot {
            file: file.clone(),
            vaddr: place.address().0,
            near: names.near(place.address()),
        }
    }
}

fn inner_gates(Analysis { plan, .. }: &Analysis, files: &Files) -> Vec<Gate> {
    let traced = plan.long_term.gates.iter().map(|(point, gate)| {
        let (at, form) = match *point {
            Point::Branch(at) => (at, Form::Call),
            Point::Entry(at) => (at, Form::Entry),
        };
        Gate {
            at: files.spot(at),
            form,
            domain: Domain::LongTerm,
            opens: gate.opens(),
            reason: gate.reason,
            function: (form == Form::Call).then(|| files.spot(gate.function)),
        }
    });
    let calls = plan
        .logged_calls
        .iter()
        .map(|&(at, domain)| (at, Form::Call, domain));
    let runs = plan.local.iter().enumerate().flat_map(|(index, local)| {
        local.runs.iter().map(move |run| {
            let form = if run.hoisted {
                Form::Loop
            } else {
                Form::Instructions
            };
            (Place::new(index, run.opens.instruction()), form, run.domain)
        })
    });
    let logged = calls.chain(runs).map(|(at, form, domain)| Gate {
        at: files.spot(at),
        form,
        domain,
        opens: true,
        reason: GateReason::Logged,
        function: None,
    });
    traced.chain(logged).collect()
}

impl Amount {
    fn add_function(&mut self, memory_instructions: usize) {
        self.functions += 1;
        self.memory_instructions += memory_instructions;
    }
}

impl Map {
    fn add(&mut self, start: Vaddr, end: Vaddr, colour: Colour) {
        match self.ranges.last_mut() {
            Some(last) if last.2 == colour => last.1 = end.0,
            _ => self.ranges.push((start.0, end.0, colour)),
        }
    }
}

impl Domains {
    pub fn new(analysis: &Analysis, files: &Files) -> Self {
        let Analysis {
            target,
            profile,
            plan,
            ..
        } = analysis;
        let count = |is_wanted: fn(Fact) -> bool| {
            let permits = plan.long_term.permits.iter();
            permits
                .filter(|permit| is_wanted(permit.fact))
                .map(|permit| permit.pieces)
                .sum()
        };
        let mut report = Self {
            code: Amount::default(),
            domains: [Domain::Connection, Domain::LongTerm].map(|name| Share {
                name,
                traced: Amount::default(),
                reachable: Amount::default(),
            }),
            inner_gates: inner_gates(analysis, files),
            unseen_rules: Rules {
                never_seen: count(|fact| fact == Fact::Unseen),
                key_operations: count(|fact| fact == Fact::KeyOperation),
                handlers: count(|fact| matches!(fact, Fact::Handles(_))),
            },
            open_callbacks: profile
                .needs
                .open_callbacks
                .iter()
                .map(|&at| files.spot(at))
                .collect(),
            map: Vec::new(),
        };
        let seen = target.functions_seen(profile);
        for index in 0..=target.members.len() {
            report.add_file(analysis, index, &files.0[index].0, &seen);
        }
        report
    }

    fn add_file(&mut self, analysis: &Analysis, index: usize, name: &str, seen: &HashSet<Place>) {
        let Analysis { target, plan, .. } = analysis;
        let Some((image, cfg)) = target.code(index) else {
            return;
        };
        let mut map = Map {
            file: name.to_owned(),
            ranges: Vec::new(),
        };
        for function in cfg.functions() {
            let entry = Place::new(index, function.entry);
            let colour = match () {
                () if plan.reach.traced.contains(&entry) => Colour::LongTerm,
                () if plan.reach.reachable.contains(&entry) => Colour::LongTermReachable,
                () if seen.contains(&entry) => Colour::Connection,
                () if index < target.members.len() => Colour::NeverSeen,
                () if plan.program.inside.contains(&entry) => Colour::Connection,
                () => Colour::Outside,
            };
            map.add(function.entry, function.end, colour);
            let blocks = function.blocks.iter();
            let size = blocks
                .map(|block| block.memory_instructions(image).count())
                .sum();
            let [connection, long_term] = &mut self.domains;
            let amounts = [
                (&mut self.code, true),
                (
                    &mut connection.traced,
                    seen.contains(&entry) || plan.program.inside.contains(&entry),
                ),
                (&mut connection.reachable, colour > Colour::Outside),
                (&mut long_term.traced, colour == Colour::LongTerm),
                (
                    &mut long_term.reachable,
                    colour >= Colour::LongTermReachable,
                ),
            ];
            for (amount, _) in amounts.into_iter().filter(|amount| amount.1) {
                amount.add_function(size);
            }
        }
        self.map.push(map);
    }

    /// As percentages of all functions, and of all memory instructions.
    pub fn percentages(&self, amount: Amount) -> [f64; 2] {
        let of = |part: usize, whole: usize| 100.0 * part as f64 / whole.max(1) as f64;
        [
            of(amount.functions, self.code.functions),
            of(amount.memory_instructions, self.code.memory_instructions),
        ]
    }
}

impl Spot {
    pub fn address(&self) -> String {
        format!("{}+{:#x}", self.file, self.vaddr)
    }

    pub fn name(&self) -> &str {
        self.near.as_deref().unwrap_or_default()
    }
}

impl Gate {
    pub fn effect(&self) -> String {
        let what = match self.form {
            Form::Entry => "a function",
            Form::Call => "one call",
            Form::Instructions => "instructions",
            Form::Loop => "a loop",
        };
        let verb = if self.opens { "opens" } else { "closes" };
        format!("{verb} {} for {what}", self.domain.name())
    }

    pub fn why(&self) -> &'static str {
        match self.reason {
            GateReason::HandlesSecrets => "handled secrets",
            GateReason::Hoisted => "cheaper than several",
            GateReason::Backup => "always handled secrets",
            GateReason::Unseen => "never seen: like the rest",
            GateReason::NeedsNoSecret => "long, needs no secret",
            GateReason::Logged => "logged violation",
        }
    }

    /// The caller and the callee, as far as they have names.
    pub fn route(&self) -> String {
        match &self.function {
            Some(function) => format!("{} -> {}", self.at.name(), function.name()),
            None => self.at.name().to_owned(),
        }
    }
}
