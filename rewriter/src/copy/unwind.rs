//! Unwind and exception tables for copies of functions, derived from those of their originals.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};
use gimli::write::{Address, CallFrameInstruction as Set, FrameDescriptionEntry};
use harden_elf::unwinding::{CallSite, Cfa, Entries, Entry, Handlers, Row};
use harden_elf::{Access, Editor, Image, Vaddr};

use super::assembly::Assembly;
use super::link::Linked;

/// All versions of one function.
struct Copy {
    code: Range<Vaddr>,
    /// New addresses, rising from `code.start`, each with an old one: from there on, the frame is
    /// as before that instruction. Each call, and each instruction after a change of the frame,
    /// must have one.
    origins: Vec<(Vaddr, Vaddr)>,
    /// Those new addresses from which rsp is lower than in the original, and by how much.
    lowered: BTreeMap<Vaddr, i32>,
}

impl Copy {
    fn new(assembly: &Assembly, start: Vaddr) -> Self {
        let len = assembly.described_len();
        let origins = (assembly.origins.iter())
            .filter(|origin| origin.describes_frame && origin.offset < len)
            .map(|origin| (start + origin.offset as u64, origin));
        let lowered = origins.clone().filter(|(_, origin)| origin.depth != 0);
        Self {
            code: start..start + len as u64,
            origins: origins.map(|(at, origin)| (at, origin.original)).collect(),
            lowered: lowered.map(|(at, origin)| (at, origin.depth)).collect(),
        }
    }
}

/// The part of a copy that comes from the code of one unwind entry.
struct Piece<'a> {
    entry: Entry<'a>,
    code: Range<Vaddr>,
    origins: &'a [(Vaddr, Vaddr)],
    lowered: &'a BTreeMap<Vaddr, i32>,
}

/// Gives a copy's row for the original's, or `None` if a backtrace must end there.
type Adapt = fn(&Row) -> Option<Row>;

fn lower(row: &Row, depth: i32) -> Row {
    let mut row = row.clone();
    match &mut row.cfa {
        Cfa::Register(gimli::X86_64::RSP, offset) => *offset += depth,
        Cfa::Register(..) => {}
        Cfa::Expression(_) => return Row::last(),
    }
    row
}

/// Where exceptions land. Sorted.
pub fn landing_pads(image: &Image) -> Vec<Vaddr> {
    let entries = Entries::of(image);
    let read = |entry: Entry| Handlers::read(image, entry.lsda()?, entry.code().start);
    let mut pads = Vec::new();
    for handlers in entries.iter().filter_map(read) {
        pads.extend(handlers.pads());
    }
    pads.sort_unstable();
    pads.dedup();
    pads
}

/// Code whose original has no unwind entry gets none.
pub fn describe(
    editor: &mut Editor,
    image: &Image,
    (assemblies, linked): (&[Assembly], &Linked),
    adapt: Adapt,
) -> Result<()> {
    let placed = assemblies.iter().zip(&linked.starts);
    let copies = Vec::from_iter(placed.map(|(assembly, &start)| Copy::new(assembly, start)));
    let entries = Entries::of(image);
    let mut with_handlers = Vec::new();
    for piece in copies.iter().flat_map(|copy| pieces(&entries, copy)) {
        match piece.entry.lsda() {
            Some(table) => with_handlers.push((piece.handlers(image, table, linked)?, piece)),
            None => piece.describe(editor, None, adapt)?,
        }
    }
    if with_handlers.is_empty() {
        return Ok(());
    }
    let sizes = (with_handlers.iter())
        .map(|(handlers, piece)| handlers.encode(Vaddr(0), piece.code.start).len() as u64);
    let mut at = editor.add_section(".harden.except", Access::Read, sizes.sum(), 4)?;
    for (handlers, piece) in &with_handlers {
        let table = handlers.encode(at, piece.code.start);
        editor.patch(at, &table)?;
        piece.describe(editor, Some(at), adapt)?;
        at += table.len() as u64;
    }
    Ok(())
}

fn pieces<'a>(entries: &Entries<'a>, copy: &'a Copy) -> Vec<Piece<'a>> {
    let (mut pieces, mut rest) = (Vec::new(), &copy.origins[..]);
    while let [(start, old), after @ ..] = rest {
        let Some(entry) = entries.covering(*old) else {
            rest = after;
            continue;
        };
        let covered = entry.code();
        let same = after.iter().take_while(|next| covered.contains(&next.1));
        let origins;
        (origins, rest) = rest.split_at(1 + same.count());
        let code = *start..rest.first().map_or(copy.code.end, |next| next.0);
        if !code.is_empty() {
            pieces.push(Piece {
                entry,
                code,
                origins,
                lowered: &copy.lowered,
            });
        }
    }
    pieces
}

impl Piece<'_> {
    /// Each stretch of new code, with the old address that it stands for.
    fn stretches(&self) -> impl Iterator<Item = (Range<Vaddr>, Vaddr)> {
        let ends = self.origins[1..].iter().map(|next| next.0);
        let all = self.origins.iter().zip(ends.chain([self.code.end]));
        all.map(|(&(new, old), end)| (new..end, old))
            .filter(|(code, _)| !code.is_empty())
    }

    fn handlers(&self, image: &Image, table: Vaddr, linked: &Linked) -> Result<Handlers> {
        let function = self.entry.code().start;
        let refusal = |cause| format!("the function at {function} {cause}");
        let old = Handlers::read(image, table, function)
            .with_context(|| refusal("has an exception table of an unknown form"))?;
        let mut sites: Vec<CallSite> = Vec::new();
        for (code, origin) in self.stretches() {
            let index = old.sites.partition_point(|site| site.code.end <= origin);
            let site = old.sites.get(index);
            let Some(site) = site.filter(|site| site.code.contains(&origin)) else {
                continue;
            };
            let lost = || refusal("has an exception handler that cannot be copied");
            let pad = site
                .pad
                .map(|pad| linked.entries.get(&pad).copied().with_context(lost));
            let (pad, action) = (pad.transpose()?, site.action);
            match sites.last_mut() {
                Some(last)
                    if (last.code.end, last.pad, last.action) == (code.start, pad, action) =>
                {
                    last.code.end = code.end;
                }
                _ => sites.push(CallSite { code, pad, action }),
            }
        }
        Ok(Handlers { sites, ..old })
    }

    fn describe(&self, editor: &mut Editor, lsda: Option<Vaddr>, adapt: Adapt) -> Result<()> {
        let adapted = |(start, row): (Vaddr, Option<Row>)| {
            (
                start,
                row.as_ref().and_then(adapt).unwrap_or_else(Row::last),
            )
        };
        let rows: Vec<_> = self.entry.rows().into_iter().map(adapted).collect();
        let size = u32::try_from(self.code.end - self.code.start)?;
        let mut fde = FrameDescriptionEntry::new(Address::Constant(self.code.start.0), size);
        fde.lsda = lsda.map(|table| Address::Constant(table.0));
        let (mut changes, mut last) = (Vec::new(), None);
        for (code, origin) in self.stretches() {
            let index = rows
                .partition_point(|row| row.0 <= origin)
                .saturating_sub(1);
            let depth = self.lowered.get(&code.start).copied();
            if last.replace((index, depth)) != Some((index, depth)) {
                changes.push((
                    code.start,
                    index,
                    depth.map(|depth| lower(&rows[index].1, depth)),
                ));
            }
        }
        let mut table = Table::default();
        for (start, index, lowered) in &changes {
            for instruction in table.go_to(lowered.as_ref().unwrap_or(&rows[*index].1)) {
                fde.add_instruction((*start - self.code.start) as u32, instruction);
            }
        }
        Ok(editor.add_unwind(self.entry.cie(lsda.is_some()), fde)?)
    }
}

/// Goes from row to row in few bytes. The rule of a masked register takes 16, and versions of
/// blocks inside and outside the frame alternate, so rules that are dropped are remembered.
#[derive(Default)]
struct Table<'a> {
    current: Option<&'a Row>,
    remembered: Option<&'a Row>,
}

impl<'a> Table<'a> {
    fn go_to(&mut self, row: &'a Row) -> Vec<Set> {
        let mut changes = Vec::new();
        // Unwinders disagree on whether the size of arguments is remembered.
        let is_simple = |row: &Row| row.arguments_size == 0;
        let gained = |from: &Row| {
            let rules = row.registers.iter();
            rules
                .filter(|&(register, rule)| from.registers.get(register) != Some(rule))
                .count()
        };
        if let (Some(current), Some(remembered)) = (self.current, self.remembered)
            && is_simple(current)
            && gained(remembered) < gained(current)
        {
            changes.push(Set::RestoreState);
            self.current = self.remembered.take();
        }
        if let (Some(current), None) = (self.current, self.remembered)
            && is_simple(current)
            && current.registers.len() > row.registers.len()
        {
            changes.push(Set::RememberState);
            self.remembered = self.current;
        }
        changes.extend(row.changes_from(self.current.replace(row)));
        changes
    }
}
