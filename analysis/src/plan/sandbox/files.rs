//! The traced files, and how the runtime will know places in them.

use std::cell::OnceCell;

use anyhow::Result;
use harden_cfg::{Callee, Cfg, Flow};
use harden_elf::{Image, Vaddr, abi};
use harden_runtime::sandbox::{Facts, file_identity, mix};

use crate::Target;
use crate::profile::{Place, Workload};
use crate::violations::Location;

pub struct Code {
    pub cfg: Cfg,
    pub flow: Flow,
}

struct File {
    image: Image,
    identity: u64,
    has_gates: bool,
    code: OnceCell<Option<Code>>,
}

pub struct Files<'a> {
    pub workload: &'a Workload,
    files: Vec<File>,
}

impl Code {
    fn of(image: &Image) -> Option<Self> {
        let cfg = Cfg::recover(image).ok()?;
        let callee = |target| match (cfg.slot_of(target), cfg.resolve(target)) {
            (None, Some(entry)) => Callee::Local(entry),
            (Some(_), _) => Callee::Import(None),
            (None, None) => Callee::Unknown,
        };
        let flow = cfg.stack_flow(image, &callee);
        Some(Self { cfg, flow })
    }
}

impl<'a> Files<'a> {
    pub fn new(target: &Target, workload: &'a Workload) -> Result<Self> {
        let mut files = Vec::new();
        for (index, traced) in workload.files.iter().enumerate() {
            let image = match traced.find(target) {
                _ if index == 0 => target.input.clone(),
                Some(image) => image.clone(),
                None => Image::open(&traced.path)?,
            };
            let name = if index == 0 { "" } else { &traced.name };
            files.push(File {
                identity: file_identity(image.note("GNU", abi::NT_GNU_BUILD_ID), name),
                has_gates: index > 0 && target.sandboxed.has_gates(name),
                image,
                code: OnceCell::new(),
            });
        }
        Ok(Self { workload, files })
    }

    /// Those outside the sandbox, by number.
    pub fn of_program(&self) -> impl Iterator<Item = (usize, &Image)> {
        let all = self.files.iter().enumerate();
        all.filter(|(_, file)| !file.has_gates)
            .map(|(index, file)| (index, &file.image))
    }

    pub fn has_gates(&self, at: Place) -> bool {
        self.files[at.member()].has_gates
    }

    pub fn number_of(&self, name: &str) -> Option<usize> {
        match name {
            "" => Some(0),
            _ => {
                (self.workload.files.iter()).position(|f| f.name == name || f.path.ends_with(name))
            }
        }
    }

    pub fn place(&self, Location(file, at): &Location) -> Option<Place> {
        Some(Place::new(self.number_of(file)?, Vaddr(*at)))
    }

    pub fn named(&self, at: Place) -> (String, Vaddr) {
        (self.workload.files[at.member()].name.clone(), at.address())
    }

    pub fn identity(&self, file: usize) -> u64 {
        self.files[file].identity
    }

    pub fn key(&self, at: Place) -> u64 {
        mix(self.identity(at.member()), at.address().0)
    }

    /// `None` if it cannot be recovered.
    pub fn code(&self, file: usize) -> Option<(&Image, &Code)> {
        let File { image, code, .. } = &self.files[file];
        Some((image, code.get_or_init(|| Code::of(image)).as_ref()?))
    }

    /// A call ends its block, so the block's end is its return address.
    pub fn add_calls(&self, facts: &mut Facts) {
        for &(call, _) in self.workload.calls.iter().filter(|c| !self.has_gates(c.0)) {
            let block = self.workload.blocks.range(..=call).next_back();
            if let Some((start, &length)) = block {
                let end = Place::new(start.member(), start.address() + u64::from(length));
                facts.call(self.key(end));
            }
        }
    }
}
