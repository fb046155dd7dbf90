//! Adds the plan's tables to a copy of the runtime.

use std::path::Path;

use anyhow::{Context, Result};
use harden_analysis::plan::{self, Next};
use harden_analysis::{Plan, Target, shown};
use harden_cfg::FrameBase;
use harden_elf::{Access, Editor, Image, PAGE_SIZE};
use harden_runtime::tables::{self, Edge, Frame, Gate, NODE_PROTECT, NODE_ROOT, Tables};
use harden_runtime::{LIBRARY, SONAME};

use super::Output;

fn edge(edge: &plan::Edge) -> Edge {
    let (next, frame) = match edge.next {
        Next::Protect => (NODE_PROTECT, Frame::default()),
        Next::Node(node, rule) => {
            let frame = Frame {
                base_is_rbp: rule.base == FrameBase::Rbp,
                size: rule.cfa_offset,
                saved_rbp: rule.saved_rbp.unwrap_or(0),
            };
            (NODE_ROOT + node, frame)
        }
    };
    Edge {
        node: NODE_ROOT + edge.node,
        place: edge.place.map(|at| (at.member() + 1, at.address().0)),
        next,
        frame,
    }
}

fn tables(target: &Target, plan: &Plan) -> Tables {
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
    Tables {
        domain: target.model.name.clone(),
        images: images.collect(),
        gates: gates.collect(),
        edges: plan.heap.edges.iter().map(edge).collect(),
        pages: pages.collect(),
    }
}

/// The last pass is left out: the runtime's gates are WRPKRU instructions, and tables are not code.
pub fn with_tables(target: &Target, plan: &Plan, plan_id: &str) -> Result<Output> {
    let bytes = tables(target, plan).encode().with_context(|| {
        format!(
            "{}: the plan does not fit the runtime's tables; see the limits in docs/models.md",
            shown(target.input.path())
        )
    })?;
    let image = Image::parse(Path::new(SONAME), LIBRARY.to_vec())?;
    let mut editor = Editor::new(&image)?;
    let at = editor.add_section(".harden.tables", Access::Read, bytes.len() as u64, 64)?;
    editor.patch(at, &bytes)?;
    editor.add_version_note(&harden_runtime::note(plan_id, Some((0, at.0))))?;
    Ok(Output {
        name: Some(SONAME.to_owned()),
        bytes: editor.finish()?,
        fixes: Vec::new(),
    })
}
