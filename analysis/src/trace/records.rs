//! Merges what `tracer/output.c` wrote for each process into one profile.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context as _, Result, bail};
use harden_elf::Vaddr;

use crate::Profile;
use crate::profile::{Contents, Context, Objects, Place, Tags, TracedImage};

pub struct Reader {
    profile: Profile,
    /// An instruction and the site of an object that it touched.
    touched: BTreeSet<(Place, Place)>,
}

/// The numbered things of one process, which count from 1.
#[derive(Default)]
struct Process {
    /// Where each starts and ends, if it lies in the domain.
    instructions: Vec<Option<(Place, Place)>>,
    /// A call and the chain that led to it.
    chains: Vec<(u64, u64)>,
}

fn numbered<T>(items: &[T], id: u64) -> Result<&T> {
    let item = id.checked_sub(1).and_then(|i| items.get(i as usize));
    item.context("a record refers to one that is missing")
}

fn tags(number: u64) -> Tags {
    Tags(number as u8)
}

impl Reader {
    pub fn new(images: Vec<TracedImage>) -> Self {
        Self {
            profile: Profile::new(images),
            touched: BTreeSet::new(),
        }
    }

    fn place(&self, image: u64, offset: u64) -> Option<Place> {
        let member = (image as usize).checked_sub(1)?;
        (member < self.profile.images.len()).then(|| Place::new(member, Vaddr(offset)))
    }

    pub fn add(&mut self, text: &str) -> Result<()> {
        let mut process = Process::default();
        for line in text.lines() {
            let mut words = line.split(' ');
            let kind = words.next().unwrap_or_default();
            let numbers = words.map(str::parse).collect::<Result<Vec<u64>, _>>()?;
            match (kind, &numbers[..]) {
                ("instruction", &[image, offset, length, runs, starts_block, ref moved @ ..]) => {
                    let start = self.place(image, offset);
                    let span = start.zip(self.place(image, offset + length));
                    process.instructions.push(span);
                    if let (Some(start), &[loaded, stored, frame]) = (start, moved) {
                        let runs = (starts_block != 0).then_some(runs);
                        self.add_instruction(start, runs, [loaded, stored, frame].map(tags));
                    }
                }
                ("chain", &[call, parent]) => process.chains.push((call, parent)),
                ("context", &[chain, site, ref facts @ ..]) => {
                    self.add_context(&process, chain, site, facts)?;
                }
                // Instruction 0 is the kernel.
                ("access", &[0, _, _]) => {}
                ("access", &[at, site, _]) => {
                    let at = numbered(&process.instructions, at)?;
                    let site = numbered(&process.instructions, site)?;
                    let pair = at.zip(*site).map(|(at, site)| (at.0, site.1));
                    self.touched.extend(pair);
                }
                ("secret-global", &[image, offset, held]) => {
                    if let Some(word) = self.place(image, offset) {
                        *self.profile.secret_globals.entry(word).or_default() |= Contents {
                            tags: tags(held),
                            longest_run: (held >> 8) as u8,
                        };
                    }
                }
                ("touched-global", &[image, offset, _]) => {
                    let word = self.place(image, offset);
                    self.profile.touched_globals.extend(word);
                }
                ("end", &[tagged_output]) => {
                    self.profile.tagged_output += tagged_output;
                    return Ok(());
                }
                _ => bail!("unknown record {line:?}"),
            }
        }
        bail!("it is cut short")
    }

    fn add_instruction(&mut self, at: Place, runs: Option<u64>, moved: [Tags; 3]) {
        if let Some(runs) = runs {
            *self.profile.blocks.entry(at).or_default() += runs;
        }
        if moved.iter().any(|tags| tags.any()) {
            let access = self.profile.accesses.entry(at).or_default();
            access.loaded |= moved[0];
            access.stored |= moved[1];
            access.frame |= moved[2];
        }
    }

    fn add_context(
        &mut self,
        process: &Process,
        chain: u64,
        site: u64,
        facts: &[u64],
    ) -> Result<()> {
        let &[
            count,
            held,
            run,
            depth,
            in_system,
            handed_out,
            received,
            wiped,
        ] = facts
        else {
            bail!("a context has {} facts", facts.len());
        };
        let mut calls = Vec::new();
        let mut wrapper_calls = 0;
        let mut next = chain;
        while next != 0 {
            let &(call, parent) = numbered(&process.chains, next)?;
            if calls.is_empty() && call != site {
                wrapper_calls += 1;
            } else {
                let span = numbered(&process.instructions, call)?;
                calls.push(span.context("a chain leaves the domain")?.1);
            }
            next = parent;
        }
        self.profile
            .sites
            .insert(*calls.first().context("a site is not in its chain")?);
        if held | handed_out | received | wiped == 0 {
            return Ok(());
        }
        let objects = Objects {
            count,
            contents: Contents {
                tags: tags(held),
                longest_run: run as u8,
            },
            owner_depth: (depth as usize)
                .saturating_sub(wrapper_calls)
                .min(calls.len() + 1),
            handed_out: handed_out != 0,
            received: received != 0,
            wiped: wiped != 0,
        };
        let context = Context {
            calls,
            in_system: in_system != 0,
        };
        *self.profile.allocations.entry(context).or_default() |= objects;
        Ok(())
    }

    pub fn finish(mut self) -> Profile {
        let allocations = self.profile.allocations.iter();
        let secret_sites: HashSet<Place> = allocations
            .filter(|(_, objects)| objects.contents.tags.any())
            .map(|(context, _)| context.calls[0])
            .collect();
        for (at, site) in self.touched {
            if secret_sites.contains(&site) {
                self.profile
                    .accesses
                    .entry(at)
                    .or_default()
                    .sites
                    .insert(site);
            }
        }
        self.profile
    }
}
