//! Adds the plan's tables to a copy of the runtime.

use std::path::Path;

use anyhow::{Context, Result};
use harden_analysis::plan::keyed::Scope;
use harden_analysis::plan::program::{OwnFact, OwnFile};
use harden_analysis::plan::{self, Next, Program};
use harden_analysis::{Plan, Target, shown};
use harden_cfg::FrameBase;
use harden_elf::{Access, Editor, Image, PAGE_SIZE, Vaddr};
use harden_runtime::SONAME;
use harden_runtime::builds::{self, Part};
use harden_runtime::tables::{self, Edge, Fact, Frame, Gate, Permit, Shortcut, Tables};

use super::library::Stubs;
use super::variables::Placed;
use super::{Output, Settings, end_of};

fn edge(edge: &plan::Edge) -> Edge {
    let next = match edge.next {
        Next::Leaf => None,
        Next::Node(node, rule) => {
            let frame = Frame {
                base_is_rbp: rule.base == FrameBase::Rbp,
                size: rule.cfa_offset,
                saved_rbp: rule.saved_rbp.unwrap_or(0),
            };
            Some((node, frame))
        }
    };
    Edge {
        node: edge.node,
        place: edge.place.map(|at| (at.member() + 1, at.address().0)),
        next,
        inverts: edge.inverts,
    }
}

fn permit(permit: &plan::Permit) -> Permit {
    Permit {
        image: permit.member + 1,
        code: permit.code.start.0..permit.code.end.0,
        fact: match permit.fact {
            plan::Fact::Unseen => Fact::Unseen,
            plan::Fact::KeyOperation => Fact::KeyOperation,
            plan::Fact::Handles(site) => Fact::Handles(site.member() + 1, site.address().0),
        },
    }
}

fn image(soname: &str, file: &Output, is_protocol: bool) -> Result<tables::Image> {
    let image = Image::parse(Path::new(soname), file.bytes.clone())?;
    Ok(tables::Image {
        soname: soname.to_owned(),
        size: end_of(&image).0,
        is_protocol,
    })
}

fn own_tables(program: &Program, files: &[Output], placed: &[Placed]) -> Result<tables::Own> {
    let describe = |(file, output): (&OwnFile, &Output)| {
        let path = file.image.path().as_os_str().as_encoded_bytes();
        Ok(tables::OwnFile {
            name: output.name.clone().unwrap_or_default(),
            stock_path: file.is_opened.then(|| path.to_vec()),
            size: image("", output, false)?.size,
        })
    };
    let permits = program.permits.iter().map(|permit| Permit {
        image: permit.file + 1,
        code: permit.code.start.0..permit.code.end.0,
        fact: match permit.fact {
            OwnFact::Unseen => Fact::Unseen,
            OwnFact::Loads => Fact::Loads,
            OwnFact::Passes => Fact::Passes,
            OwnFact::Brief => Fact::Brief,
            OwnFact::UsesPool => Fact::UsesPool,
            OwnFact::FeedsPool => Fact::FeedsPool,
        },
    });
    Ok(tables::Own {
        files: program
            .files
            .iter()
            .zip(files)
            .map(describe)
            .collect::<Result<_>>()?,
        tree: program.edges.iter().map(edge).collect(),
        permits: permits.collect(),
        environment: program.environment.clone(),
        reads_secret_input: program.reads_secret_input,
        thread_pages: placed.first().and_then(|input| input.thread_pages.clone()),
    })
}

/// `files` are the members, and then the input and the other own files unless the input is a member.
pub fn tables(
    target: &Target,
    plan: &Plan,
    (stubs, placed): (&[Stubs], &[Placed]),
    gates: Vec<Gate>,
    files: &[Output],
    settings: &Settings,
) -> Result<Tables> {
    let members = target.members.iter().zip(files).enumerate();
    let images =
        members.map(|(i, (member, file))| image(&member.soname, file, target.is_protocol(i)));
    let input = files
        .get(target.members.len())
        .map(|file| image("", file, false));
    let pages = plan.globals.pages.iter().map(|page| {
        let start = page.address().0;
        (page.member() + 1, start..start + PAGE_SIZE)
    });
    let own = placed.iter().zip(target.members.len() + 1..);
    let variables = own.flat_map(|(placed, image)| {
        (placed.pages.iter()).map(move |pages| (image, pages.start.0..pages.end.0))
    });
    let shortcuts = plan.members.iter().zip(1..).flat_map(|(member, image)| {
        member
            .shortcuts
            .iter()
            .filter_map(move |&(slot, function)| {
                Some(Shortcut {
                    image,
                    callee_image: function.member() + 1,
                    slot: slot.0,
                    stub: stubs[function.member()].get(&function.address())?.start.0,
                    function: function.address().0,
                })
            })
    });
    Ok(Tables {
        shortcuts: shortcuts.collect(),
        domain: target.domain().to_owned(),
        sources: target.sources(),
        images: images.collect::<Result<_>>()?,
        input: input.transpose()?.unwrap_or_default(),
        gates,
        trees: [&plan.heap.edges, &plan.long_term.edges].map(|all| all.iter().map(edge).collect()),
        pages: pages.chain(variables).collect(),
        fields: (plan.heap.fields.iter())
            .map(|f| (f.site.member() + 1, f.site.address().0, f.offset, f.size))
            .collect(),
        permits: plan.long_term.permits.iter().map(permit).collect(),
        own: own_tables(&plan.program, &files[target.members.len()..], placed)?,
        log: settings
            .log
            .map(|path| path.as_os_str().as_encoded_bytes().to_vec()),
    })
}

/// What the build of the runtime for a plan consists of.
fn parts(target: &Target, plan: &Plan, settings: &Settings) -> Vec<Part> {
    let scope = plan.keyed_scope();
    let has_secrets = !target.members.is_empty() || !plan.program.files.is_empty();
    // A keyed heap with no secrets needs no protection key.
    let falls_back = settings.falls_back || (scope.is_some() && !has_secrets);
    let wanted = [
        (Part::Plain, plan.mask.is_none() && scope.is_none()),
        (Part::Masked, plan.mask.is_some()),
        (Part::Keyed, scope.is_some()),
        (Part::KeyedAll, scope == Some(Scope::All)),
        (Part::Sandbox, !target.sandboxed.is_empty()),
        (Part::Lockdown, settings.locks_down),
        (Part::Fallback, falls_back),
    ];
    let parts = wanted.into_iter();
    parts
        .filter_map(|(part, is_wanted)| is_wanted.then_some(part))
        .collect()
}

/// The last pass is left out: the runtime's gates are WRPKRU instructions, and tables are not code.
pub fn with_tables(
    target: &Target,
    plan: &Plan,
    tables: &Tables,
    settings: &Settings,
) -> Result<Output> {
    let library = builds::library(&parts(target, plan, settings))?;
    let mut bytes = add_tables(library, &target.input, tables, settings.plan_id)?.0;
    if !target.sandboxed.is_empty() {
        let image = Image::parse(Path::new(SONAME), bytes)?;
        let mut editor = Editor::new(&image)?;
        super::sandbox::add_tables(&mut editor, target, plan, tables.gates.len())?;
        bytes = editor.finish()?;
    }
    Ok(Output::new(Some(SONAME), bytes))
}

/// Returns the new file, and where the tables are in it.
pub fn add_tables(
    library: &[u8],
    input: &Image,
    tables: &Tables,
    plan_id: &str,
) -> Result<(Vec<u8>, Vaddr)> {
    let bytes = tables.encode().with_context(|| {
        format!(
            "{}: the plan does not fit the runtime's tables; see the limits in docs/models.md",
            shown(input.path())
        )
    })?;
    let image = Image::parse(Path::new(SONAME), library.to_vec())?;
    let mut editor = Editor::new(&image)?;
    let at = editor.add_section(
        ".harden.tables",
        Access::Read,
        bytes.len() as u64,
        PAGE_SIZE,
    )?;
    editor.patch(at, &bytes)?;
    editor.add_version_note(&harden_runtime::note(plan_id, 0, at.0))?;
    Ok((editor.finish()?, at))
}
