//! The part of a report that is about `--mask`. What it leaves out is among the warnings.

use harden_analysis::profile::Place;
use harden_elf::Vaddr;
use harden_rewriter::domain::Output;
use serde::{Deserialize, Serialize};

use super::Table;
use super::domains::Files;
use crate::analyse::Analysis;

#[derive(Serialize, Deserialize)]
pub struct Masking {
    generator: String,
    variables: Vec<Variable>,
    /// Empty in a plan.
    files: Vec<File>,
}

#[derive(Serialize, Deserialize)]
struct Variable {
    file: String,
    /// In the stock file.
    vaddr: u64,
    size: u64,
    name: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct File {
    file: String,
    functions: usize,
    instructions: usize,
    code_bytes: u64,
    unmasked: Vec<Instruction>,
}

#[derive(Serialize, Deserialize)]
struct Instruction {
    vaddr: u64,
    listing: String,
}

impl Masking {
    /// `None` if masking is off.
    pub fn of_plan(Analysis { plan, .. }: &Analysis, files: &Files) -> Option<Self> {
        let of_members = plan.members.iter().map(|member| &member.variables);
        let mut variables = Vec::new();
        for (index, all) in of_members.chain(&plan.program.variables).enumerate() {
            let masked = all.moved.iter().filter(|moved| moved.is_masked);
            variables.extend(masked.map(|moved| Variable {
                file: files.spot(Place::new(index, Vaddr(0))).file,
                vaddr: moved.bytes.start,
                size: moved.bytes.end - moved.bytes.start,
                name: moved.name.clone(),
            }));
        }
        Some(Self {
            generator: plan.mask?.name().to_owned(),
            variables,
            files: Vec::new(),
        })
    }

    /// `input` is the name of the file that the main output was made from.
    pub fn add_files(&mut self, outputs: &[Output], input: &str) {
        self.files.extend(outputs.iter().filter_map(|output| {
            let summary = output.mask.as_ref()?;
            let unmasked = summary.unmasked.iter().map(|(at, listing)| Instruction {
                vaddr: at.0,
                listing: listing.clone(),
            });
            Some(File {
                file: output.name.as_deref().unwrap_or(input).to_owned(),
                functions: summary.functions,
                instructions: summary.instructions,
                code_bytes: summary.code_bytes,
                unmasked: unmasked.collect(),
            })
        }));
    }

    pub fn summary(&self) -> String {
        let sum = |field: fn(&File) -> usize| self.files.iter().map(field).sum::<usize>();
        let mut text = format!(
            "Masking with {}: protected heaps and stacks; variables: {}",
            self.generator,
            self.variables.len()
        );
        if !self.files.is_empty() {
            text += &format!(
                "; {} functions copied, into {} KB; instructions left to the runtime: {}",
                sum(|file| file.functions),
                sum(|file| file.code_bytes as usize).div_ceil(1024),
                sum(|file| file.unmasked.len())
            );
        }
        text
    }

    pub fn tables(&self) -> [Table; 3] {
        let copies = self.files.iter().map(|file| {
            let size = file.code_bytes.div_ceil(1024);
            [
                file.file.clone(),
                format!("{} functions", file.functions),
                format!("{} instructions in {size} KB", file.instructions),
            ]
        });
        let variables = self.variables.iter().map(|variable| {
            [
                format!("{}+{:#x}", variable.file, variable.vaddr),
                format!("{} bytes", variable.size),
                variable.name.clone().unwrap_or_default(),
            ]
        });
        let left = self.files.iter().flat_map(|file| {
            let row = |own: &Instruction| {
                let at = format!("{:#x}", own.vaddr);
                [file.file.clone(), at, own.listing.clone()]
            };
            file.unmasked.iter().map(row)
        });
        [
            Table::new("Masked copies", ["File", "Copied", "Code"], copies),
            Table::new("Masked variables", ["Place", "Size", "Name"], variables),
            Table::new(
                "Instructions left to the runtime, which carries them out or stops the program",
                ["File", "Address", "Instruction"],
                left,
            ),
        ]
    }
}
