//! Adds the plan's tables to a copy of the runtime.

use std::path::Path;

use anyhow::{Context, Result};
use harden_analysis::plan::{self, Next};
use harden_analysis::{Plan, Target, shown};
use harden_cfg::FrameBase;
use harden_elf::{Access, Editor, Image, PAGE_SIZE};
use harden_runtime::tables::{self, Edge, Frame, Gate, Shortcut, Tables};
use harden_runtime::{LIBRARY, SONAME};

use super::Output;
use super::stubs::Stubs;

fn edge(edge: &plan::Edge) -> Edge {
    let next = match edge.next {
        Next::Protect => None,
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
    }
}

fn tables(target: &Target, plan: &Plan, stubs: &[Stubs]) -> Tables {
    let images = target.members.iter().map(|member| {
        let loads = member.image.segments().iter().filter(|s| s.is_load());
        tables::Image {
            soname: member.soname.clone(),
            size: loads.map(|load| load.end().0).max().unwrap_or(0),
        }
    });
    let gates = plan.members.iter().zip(1..).flat_map(|(member, image)| {
        member.gates.gates.iter().map(move |gate| Gate {
            image,
            address: gate.entry.0,
            many_arguments: gate.many_arguments,
            wide_result: gate.wide_result,
            lent_bytes: gate.lent_bytes,
        })
    });
    let pages = plan.globals.pages.iter().map(|page| {
        let start = page.address().0;
        (page.member() + 1, start..start + PAGE_SIZE)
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
                    stub: stubs[function.member()].get(&function.address())?.0.0,
                    function: function.address().0,
                })
            })
    });
    Tables {
        shortcuts: shortcuts.collect(),
        domain: target.model.name.clone(),
        images: images.collect(),
        gates: gates.collect(),
        edges: plan.heap.edges.iter().map(edge).collect(),
        pages: pages.collect(),
    }
}

/// The last pass is left out: the runtime's gates are WRPKRU instructions, and tables are not code.
pub fn with_tables(target: &Target, plan: &Plan, stubs: &[Stubs], plan_id: &str) -> Result<Output> {
    let bytes = tables(target, plan, stubs).encode().with_context(|| {
        format!(
            "{}: the plan does not fit the runtime's tables; see the limits in docs/models.md",
            shown(target.input.path())
        )
    })?;
    let image = Image::parse(Path::new(SONAME), LIBRARY.to_vec())?;
    let mut editor = Editor::new(&image)?;
    let at = editor.add_section(
        ".harden.tables",
        Access::Read,
        bytes.len() as u64,
        PAGE_SIZE,
    )?;
    editor.patch(at, &bytes)?;
    editor.add_version_note(&harden_runtime::note(plan_id, Some((0, at.0))))?;
    Ok(Output {
        name: Some(SONAME.to_owned()),
        bytes: editor.finish()?,
        fixes: Vec::new(),
    })
}
