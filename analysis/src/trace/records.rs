//! Merges what `tracer/output.c` wrote for each process into one profile.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use anyhow::{Context as _, Result, bail, ensure};
use harden_elf::Vaddr;

use super::needs::{self, Node, Origin, Trees};
use crate::profile::{Call, Contents, Context, Cost, Field, Objects, Place, Tags, TracedImage};
use crate::{Profile, Target};

pub struct Reader {
    profile: Profile,
    /// An instruction and the site of an object that it touched.
    touched: BTreeSet<(Place, Place)>,
    trees: Trees,
    /// For each node, a hash of the calls that led to it, which is the same in every process.
    paths: Vec<u64>,
    /// Indices of `trees.origins`, by the path of the allocation and its context.
    origins: HashMap<(u64, Context), usize>,
}

/// The numbered things of one process, which count from 1.
#[derive(Default)]
struct Process {
    /// Where each starts and ends, if it lies in the domain.
    instructions: Vec<Option<(Place, Place)>>,
    /// A call and the chain that led to it.
    chains: Vec<(u64, u64)>,
    contexts: Vec<Traced>,
    /// Indices in the trees.
    nodes: Vec<usize>,
}

/// A context as the tracer has it.
#[derive(Clone, Copy)]
struct Traced {
    chain: u64,
    site: u64,
    node: u64,
    in_system: bool,
    long_term: bool,
    /// Its index in the trees, once it has one.
    origin: Option<usize>,
}

impl Process {
    /// The context, and how many calls inside the allocator's wrappers were left out of it.
    fn context(&self, id: u64) -> Result<(Context, usize)> {
        let &Traced {
            chain,
            site,
            in_system,
            ..
        } = numbered(&self.contexts, id)?;
        let mut calls = Vec::new();
        let mut wrapper_calls = 0;
        let mut next = chain;
        while next != 0 {
            let &(call, parent) = numbered(&self.chains, next)?;
            if calls.is_empty() && call != site {
                wrapper_calls += 1;
            } else {
                let span = numbered(&self.instructions, call)?;
                calls.push(span.context("a chain leaves the domain")?.1);
            }
            next = parent;
        }
        ensure!(!calls.is_empty(), "a site is not in its chain");
        Ok((Context { calls, in_system }, wrapper_calls))
    }

    /// Instruction 0 lies outside the domain.
    fn start_of(&self, id: u64) -> Result<Option<Place>> {
        let span = (id != 0).then(|| numbered(&self.instructions, id));
        Ok(span.transpose()?.and_then(|span| Some((*span)?.0)))
    }
}

fn numbered<T>(items: &[T], id: u64) -> Result<&T> {
    let item = id.checked_sub(1).and_then(|i| items.get(i as usize));
    item.context("a record refers to one that is missing")
}

/// The direct ones, as in `tracer/tags.h`.
fn tags(number: u64) -> Tags {
    Tags(number as u8 & 3)
}

fn contents(all_tags: u64, longest_run: u64) -> Contents {
    Contents {
        tags: tags(all_tags),
        longest_run: longest_run as u8,
        dependent: all_tags as u8 != 0,
    }
}

impl Reader {
    pub fn new(images: Vec<TracedImage>) -> Self {
        Self {
            profile: Profile::new(images),
            touched: BTreeSet::new(),
            trees: Trees::default(),
            paths: Vec::new(),
            origins: HashMap::new(),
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
                ("context", &[chain, site, node, ref facts @ ..]) => {
                    self.add_context(&mut process, [chain, site, node], facts)?;
                }
                ("node", facts) => self.add_node(&mut process, facts)?,
                ("touch", &[node, context]) => self.add_touch(&mut process, node, context)?,
                // Instruction 0 is the kernel.
                ("access", &[0, _, _]) => {}
                ("access", &[at, site, _]) => {
                    let at = numbered(&process.instructions, at)?;
                    let site = numbered(&process.instructions, site)?;
                    let pair = at.zip(*site).map(|(at, site)| (at.0, site.1));
                    self.touched.extend(pair);
                }
                ("field", &[site, offset, size]) => {
                    let site = numbered(&process.instructions, site)?;
                    let (Ok(offset), Ok(size)) = (offset.try_into(), size.try_into()) else {
                        bail!("a public field must lie in the first 64 KB of its object");
                    };
                    let field = site.map(|(_, site)| Field { site, offset, size });
                    self.profile.fields.extend(field);
                }
                ("secret-global", &[image, offset, held]) => {
                    if let Some(word) = self.place(image, offset) {
                        *self.profile.secret_globals.entry(word).or_default() |=
                            contents(held, held >> 8);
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
        process: &mut Process,
        [chain, site, node]: [u64; 3],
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
            long_term,
        ] = facts
        else {
            bail!("a context has {} facts", facts.len());
        };
        process.contexts.push(Traced {
            chain,
            site,
            node,
            in_system: in_system != 0,
            long_term: long_term != 0,
            origin: None,
        });
        let (context, wrapper_calls) = process.context(process.contexts.len() as u64)?;
        self.profile.sites.insert(context.calls[0]);
        if held | handed_out | received | wiped == 0 {
            return Ok(());
        }
        let objects = Objects {
            count,
            contents: contents(held, run),
            owner_depth: (depth as usize)
                .saturating_sub(wrapper_calls)
                .min(context.calls.len() + 1),
            handed_out: handed_out != 0,
            received: received != 0,
            wiped: wiped != 0,
        };
        *self.profile.allocations.entry(context).or_default() |= objects;
        Ok(())
    }

    fn add_node(&mut self, process: &mut Process, facts: &[u64]) -> Result<()> {
        let &[
            parent,
            branch,
            function,
            calls,
            accesses,
            secret_accesses,
            holds,
            reaches_up,
            calls_program,
        ] = facts
        else {
            bail!("a node has {} facts", facts.len());
        };
        let parent = (parent != 0).then(|| numbered(&process.nodes, parent).copied());
        let function = process.start_of(function)?;
        self.trees.nodes.push(Node {
            parent: parent.transpose()?,
            call: Call(
                process.start_of(branch)?,
                function.context("a node is outside the domain")?,
            ),
            cost: Cost { calls, accesses },
            secret_accesses,
            holds_long_term: holds != 0,
            reaches_up: reaches_up != 0,
            calls_program: calls_program != 0,
        });
        let index = self.trees.nodes.len() - 1;
        let Node { parent, call, .. } = self.trees.nodes[index];
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        self.paths
            .push(hasher.hash_one((parent.map(|at| self.paths[at]), call)));
        process.nodes.push(index);
        Ok(())
    }

    fn origin(&mut self, process: &Process, id: u64) -> Result<usize> {
        let traced = numbered(&process.contexts, id)?;
        let node = (traced.node != 0).then(|| numbered(&process.nodes, traced.node));
        let node = node.transpose()?.copied();
        let path = node.map_or(0, |node| self.paths[node]);
        let key = (path, process.context(id)?.0);
        let index = *self.origins.entry(key).or_insert_with_key(|(_, context)| {
            self.trees.origins.push(Origin {
                context: context.clone(),
                long_term: false,
            });
            self.trees.origins.len() - 1
        });
        self.trees
            .allocations
            .extend(node.map(|node| (node, index)));
        self.trees.origins[index].long_term |= traced.long_term;
        Ok(index)
    }

    fn add_touch(&mut self, process: &mut Process, node: u64, id: u64) -> Result<()> {
        let known = numbered(&process.contexts, id)?.origin;
        let origin = known.map_or_else(|| self.origin(process, id), Ok)?;
        process.contexts[id as usize - 1].origin = Some(origin);
        self.trees
            .touches
            .push((*numbered(&process.nodes, node)?, origin));
        Ok(())
    }

    pub fn finish(mut self, target: &Target) -> Profile {
        self.profile.needs = needs::reduce(target, &self.trees, &self.profile.allocations);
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
