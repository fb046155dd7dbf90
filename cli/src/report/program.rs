//! The part of a report that is about the secrets in a program's own code.

use harden_analysis::plan::program::{Memory, OwnGate, Secret as Planned, Why};
use harden_analysis::profile::{Place, Workload};
use harden_runtime::tables::OwnKind;
use serde::{Deserialize, Serialize};

use super::domains::{Files, Spot};
use super::{Source, Table};
use crate::analyse::Analysis;

#[derive(Default, Serialize, Deserialize)]
pub struct Program {
    pub files: Vec<File>,
    pub secrets: Vec<Secret>,
    pub gates: Vec<Gate>,
    pub sent: Vec<Sent>,
}

#[derive(Serialize, Deserialize)]
pub struct File {
    pub name: String,
    pub(super) source: Source,
    functions: usize,
    functions_inside: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Secret {
    memory: Memory,
    name: Option<String>,
    places: Vec<Spot>,
    inferred: bool,
    protected: bool,
    cause: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unmasked_because: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Gate {
    #[serde(flatten)]
    at: Spot,
    form: String,
    effect: String,
    reason: Why,
    callee: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Sent {
    places: Vec<Spot>,
    to: String,
    bytes: u64,
    /// They were the secret itself, and not something made from it.
    copy: bool,
}

impl Secret {
    fn new(secret: &Planned, files: &Files) -> Self {
        let spot = |&at: &Place| match secret.memory {
            Memory::Global | Memory::ThreadLocal => Spot {
                near: None,
                ..files.spot(at)
            },
            _ => files.spot(at),
        };
        Self {
            memory: secret.memory,
            name: secret.name.clone(),
            places: secret.places.iter().map(spot).collect(),
            inferred: secret.inferred,
            protected: secret.exposed_because.is_none(),
            cause: secret.exposed_because.clone(),
            unmasked_because: secret.unmasked_because.clone(),
        }
    }

    fn kind(&self) -> &'static str {
        match self.memory {
            Memory::Heap => "heap objects",
            Memory::Pool => "pieces of a pool",
            Memory::Mapping => "mappings",
            Memory::Stream => "a stream's buffer",
            Memory::Frame => "a function's frame",
            Memory::Global => "a global variable",
            Memory::ThreadLocal => "a thread-local variable",
            Memory::Environment => "an environment variable",
            Memory::Other => "other memory",
        }
    }

    fn location(&self) -> String {
        let parts = self.name.iter().cloned().chain([route(&self.places)]);
        parts
            .filter(|part| !part.is_empty())
            .collect::<Vec<_>>()
            .join(", ")
    }

    fn state(&self) -> &'static str {
        match (self.protected, self.inferred) {
            (false, _) => "NOT PROTECTED",
            (true, true) => "inferred",
            (true, false) => "traced",
        }
    }
}

fn route(places: &[Spot]) -> String {
    let describe = |spot: &Spot| match &spot.near {
        Some(name) if !name.starts_with("after ") => format!("{} ({name})", spot.address()),
        _ => spot.address(),
    };
    places.iter().map(describe).collect::<Vec<_>>().join(" < ")
}

impl Gate {
    fn new(gate: &OwnGate, files: &Files) -> Self {
        let effect = match gate.call.kind {
            OwnKind::Opens => "opens",
            OwnKind::Closes => "closes",
            OwnKind::Checks => "checks",
            OwnKind::Pool => "replaces",
        };
        Self {
            at: files.spot(gate.at),
            form: gate.branch.map_or("entry", |_| "call").to_owned(),
            effect: effect.to_owned(),
            reason: gate.why,
            callee: gate.callee.clone(),
        }
    }
}

fn sent(workload: &Workload, files: &Files) -> Vec<Sent> {
    let spot = |at: &Place| {
        let name = &workload.files.get(at.member())?.name;
        Some(files.spot_in((at.member() > 0).then_some(name), at.address()))
    };
    let outlets = workload.outlets.iter().map(|(outlet, &bytes)| Sent {
        places: outlet.at.iter().take(3).filter_map(spot).collect(),
        to: outlet.to.clone(),
        bytes,
        copy: outlet.copy,
    });
    outlets.collect()
}

impl Program {
    pub fn new(analysis: &Analysis, files: &Files) -> Self {
        let program = &analysis.plan.program;
        let own = program.files.iter().zip(analysis.target.members.len()..);
        let own = own.map(|(file, number)| File {
            name: file.name.clone(),
            source: Source::new(file.image.path(), file.sha256.clone()),
            functions: file.cfg.functions().iter().filter(|f| f.callable).count(),
            functions_inside: program
                .inside
                .iter()
                .filter(|at| at.member() == number)
                .count(),
        });
        Self {
            files: own.collect(),
            secrets: program
                .secrets
                .iter()
                .map(|s| Secret::new(s, files))
                .collect(),
            gates: program
                .gates
                .iter()
                .map(|gate| Gate::new(gate, files))
                .collect(),
            sent: (analysis.workload.iter().flat_map(|w| sent(w, files))).collect(),
        }
    }

    /// What an operator must not miss.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let exposed = self.secrets.iter().filter_map(|secret| {
            let (lack, cause) = match &secret.cause {
                Some(cause) => ("protected", cause),
                None => ("masked", secret.unmasked_because.as_ref()?),
            };
            let (kind, place) = (secret.kind(), secret.location());
            Some(format!(
                "a secret in {kind} ({place}) is not {lack}: {cause}"
            ))
        });
        let leaks = self.sent.iter().filter(|sent| sent.copy).map(|sent| {
            let (to, place) = (&sent.to, route(&sent.places));
            format!(
                "a workload sent a secret itself to {to}, from {place}; check that this is no leak"
            )
        });
        exposed.chain(leaks)
    }

    pub fn summary(&self) -> Option<String> {
        let count = |effect| {
            self.gates
                .iter()
                .filter(|gate| gate.effect == effect)
                .count()
        };
        let sum = |field: fn(&File) -> usize| self.files.iter().map(field).sum::<usize>();
        (!self.files.is_empty()).then(|| {
            format!(
                "Own code: {} of {} places that hold secrets protected; {} gates open the domain and \
                 {} close it; {} of {} functions can run inside; outputs made public: {}",
                self.secrets.iter().filter(|secret| secret.protected).count(),
                self.secrets.len(),
                count("opens"),
                count("closes"),
                sum(|file| file.functions_inside),
                sum(|file| file.functions),
                self.sent.len(),
            )
        })
    }

    pub fn tables(&self) -> [Table; 3] {
        let secrets = self.secrets.iter().map(|secret| {
            [
                secret.kind().to_owned(),
                secret.state().to_owned(),
                secret.location(),
            ]
        });
        let sent = self.sent.iter().map(|sent| {
            let what = if sent.copy { "secret" } else { "derived" };
            [
                sent.to.clone(),
                format!("{} {what} bytes", sent.bytes),
                route(&sent.places),
            ]
        });
        let gates = self
            .gates
            .iter()
            .filter(|gate| gate.effect != "checks")
            .map(|gate| {
                let why = if gate.reason == Why::Traced {
                    "traced"
                } else {
                    "inferred"
                };
                let callee = gate.callee.iter().map(|name| format!(" to {name}"));
                let place = route(std::slice::from_ref(&gate.at)) + &callee.collect::<String>();
                [
                    format!("{} on {}", gate.effect, gate.form),
                    why.to_owned(),
                    place,
                ]
            });
        [
            Table::new(
                "Secrets in the program's own memory",
                ["Memory", "State", "Place"],
                secrets,
            ),
            Table::new(
                "Sent out, and public from there",
                ["To", "What", "From"],
                sent,
            ),
            Table::new(
                "Gates in the program's own code",
                ["Gate", "Reason", "Place"],
                gates,
            ),
        ]
    }
}
