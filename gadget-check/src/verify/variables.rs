//! Checks that each constant which names a moved variable changed by the distance that it moved.

use std::collections::HashMap;
use std::ops::Range;

use object::LittleEndian as Le;
use object::elf;
use object::read::elf::ProgramHeader;

use super::dynamic::Dynamic;
use super::loaded::Loaded;
use super::record::number;
use super::{Check, Error, Verdict};

const PREFIX: &str = "harden-variables ";
/// How far outside a variable a compiler may point for it.
const MOST_BIAS: i64 = 1 << 16;
const PAGE: u64 = 4096;
const MOV: u8 = 0x8b;
const LEA: u8 = 0x8d;

/// Thread-local places count from the thread pointer.
struct Move {
    is_thread_local: bool,
    from: Range<i64>,
    to: i64,
    /// The instruction, the field's offset in it, and the field's old value.
    fields: Vec<(u64, usize, i64)>,
    /// Each `lea` that now loads the address from a word, and its old distance.
    aliases: Vec<(u64, i64)>,
    pointers: Vec<u64>,
}

impl Move {
    fn distance(&self) -> i64 {
        self.to.wrapping_sub(self.from.start)
    }

    fn size(&self) -> u64 {
        self.from.end.wrapping_sub(self.from.start) as u64
    }

    fn is_near(&self, at: i64) -> bool {
        let Range { start, end } = self.from;
        (start.saturating_sub(MOST_BIAS)..=end.saturating_add(MOST_BIAS)).contains(&at)
    }
}

fn parse(text: &str) -> Option<Vec<Move>> {
    let mut moves: Vec<Move> = Vec::new();
    for entry in text.split("; ") {
        let (kind, numbers) = entry.split_once(' ')?;
        let numbers = numbers
            .split(' ')
            .map(|digits| Some(number(digits)? as i64));
        match (kind, &numbers.collect::<Option<Vec<_>>>()?[..]) {
            ("global" | "thread", &[start, end, to]) if start < end => moves.push(Move {
                is_thread_local: kind == "thread",
                from: start..end,
                to,
                fields: Vec::new(),
                aliases: Vec::new(),
                pointers: Vec::new(),
            }),
            ("field", &[at, offset, old]) => {
                (moves.last_mut()?.fields).push((at as u64, offset as usize, old));
            }
            ("alias", &[at, old]) => moves.last_mut()?.aliases.push((at as u64, old)),
            ("pointer", &[at]) => moves.last_mut()?.pointers.push(at as u64),
            _ => return None,
        }
    }
    Some(moves)
}

/// Leaves the instructions as the stock file has them.
pub fn check_and_undo(
    file: &mut Loaded,
    stock: Option<&Loaded>,
    verdict: &mut Verdict,
) -> Result<(), Error> {
    let note = file.notes.iter().find_map(|note| note.strip_prefix(PREFIX));
    let Some(note) = note.filter(|note| !is_inherited(note, stock)) else {
        return Ok(());
    };
    let Some(moves) = parse(note.strip_prefix("1; ").ok_or(Error::Version)?) else {
        verdict.fail(Check::Record, "its record of moved variables is damaged");
        return Ok(());
    };
    for moved in &moves {
        if !has_own_pages(file, stock, moved, &moves) {
            let text = "the variable that was here has no writable pages of its own";
            verdict.fail_at(Check::Data, moved.from.start as u64, text);
        }
        let mut judge = |at, follows: Option<()>| match follows {
            Some(()) => verdict.retargeted_instructions += 1,
            None => verdict.fail_at(Check::Instruction, at, "this does not follow its variable"),
        };
        for &(at, offset, old) in &moved.fields {
            judge(at, undo_field(file, moved, at, offset, old));
        }
        for &(at, old) in &moved.aliases {
            judge(at, undo_alias(file, moved, at, old));
        }
    }
    let globals: Vec<_> = moves.iter().filter(|own| !own.is_thread_local).collect();
    for moved in &globals {
        let mut left = file
            .rest(moved.from.start as u64)
            .iter()
            .take(moved.size() as usize);
        if left.any(|&byte| byte != 0) {
            let text = "a variable that moved has left its value here";
            verdict.fail_at(Check::Data, moved.from.start as u64, text);
        }
    }
    if let Some(stock) = stock {
        compare_data(file, stock, &globals, verdict);
    }
    Ok(())
}

fn is_inherited(note: &str, stock: Option<&Loaded>) -> bool {
    stock.is_some_and(|stock| {
        stock
            .notes
            .iter()
            .any(|own| own.strip_prefix(PREFIX) == Some(note))
    })
}

/// The thread-local block, counted from the thread pointer.
fn thread_block(file: &Loaded) -> Range<i64> {
    let header = file
        .headers
        .iter()
        .find(|own| own.p_type(Le) == elf::PT_TLS);
    let size = header.and_then(|own| {
        own.p_memsz(Le)
            .checked_next_multiple_of(own.p_align(Le).max(1))
    });
    (size.unwrap_or(0) as i64).wrapping_neg()..0
}

fn has_own_pages(file: &Loaded, stock: Option<&Loaded>, moved: &Move, all: &[Move]) -> bool {
    let place = |own: &Move| own.to..own.to.saturating_add(own.size() as i64);
    let new = place(moved);
    let others = all.iter().filter(|own| !std::ptr::eq(*own, moved));
    let is_alone = others
        .map(place)
        .all(|own| own.end <= new.start || new.end <= own.start);
    let is_mapped = if moved.is_thread_local {
        let old = stock.map_or(moved.from.start, |stock| thread_block(stock).start);
        thread_block(file).start <= new.start && new.end <= old & -(PAGE as i64)
    } else {
        let (first, last) = (new.start as u64, (new.end as u64).wrapping_sub(1));
        let is_writable = |at| {
            file.segment(at)
                .is_some_and(|own| own.flags == elf::PF_R | elf::PF_W)
        };
        let is_new = stock.is_none_or(|stock| stock.segment(first / PAGE * PAGE).is_none());
        is_writable(first) && is_writable(last) && is_new
    };
    is_alone && is_mapped && moved.distance() % 64 == 0
}

fn undo_field(file: &mut Loaded, moved: &Move, at: u64, offset: usize, old: i64) -> Option<()> {
    let instruction = file.instruction(at)?;
    let fields = [
        instruction.displacement_field(),
        instruction.immediate_field(),
    ];
    let index = fields
        .iter()
        .position(|own| own.start == offset && matches!(own.len(), 4 | 8))?;
    let size = fields[index].len();
    let is_relative = index == 0 && instruction.rip_target().is_some();
    let named = old.wrapping_add(if is_relative {
        instruction.end() as i64
    } else {
        0
    });
    let field = file.bytes_mut(at + offset as u64, size)?;
    let follows = *field == old.wrapping_add(moved.distance()).to_le_bytes()[..size];
    field.copy_from_slice(&old.to_le_bytes()[..size]);
    (follows && moved.is_near(named) && instruction.branch_target().is_none()).then_some(())
}

fn undo_alias(file: &mut Loaded, moved: &Move, at: u64, old: i64) -> Option<()> {
    let load = file.instruction(at)?;
    let word = load.rip_target()?;
    let named = old.wrapping_add(load.end() as i64);
    let target = named.wrapping_add(moved.distance());
    let follows = file.array(word) == Some(target.to_le_bytes())
        && (Dynamic::of(file).relocations())
            .filter(|own| own.r_offset.get(Le) == word)
            .all(|own| own.r_addend.get(Le) == target);
    let [.., 0x48..=0x4f, opcode @ MOV, _, a, b, c, d] = file.bytes_mut(at, load.bytes().len())?
    else {
        return None;
    };
    (*opcode, [*a, *b, *c, *d]) = (LEA, (old as i32).to_le_bytes());
    (follows && moved.is_near(named)).then_some(())
}

fn byte(file: &Loaded, at: u64) -> u8 {
    file.rest(at).first().copied().unwrap_or(0)
}

/// The copies, the pointers to them, the relocations in them and their symbols.
fn compare_data(file: &Loaded, stock: &Loaded, moves: &[&Move], verdict: &mut Verdict) {
    let follow = |at: u64| {
        let moved = moves.iter().find(|own| own.from.contains(&(at as i64)));
        at.wrapping_add_signed(moved.map_or(0, |own| own.distance()))
    };
    let (before, after) = (Dynamic::of(stock), Dynamic::of(file));
    let pairs = before.relocations_in(&after);
    let relocations: HashMap<_, _> = pairs.map(|pair| (pair.0.r_offset.get(Le), pair)).collect();
    // The initial image of thread-local data moves when it grows.
    let image_of = |file: &Loaded| {
        let header = file
            .headers
            .iter()
            .find(|own| own.p_type(Le) == elf::PT_TLS)?;
        Some(header.p_vaddr(Le)..header.p_vaddr(Le).saturating_add(header.p_filesz(Le)))
    };
    let word_at = |at: u64| match image_of(stock).zip(image_of(file)) {
        Some((old, new)) if old.contains(&at) => new.end.wrapping_sub(old.end - at),
        _ => follow(at),
    };
    let mut wrong = Vec::new();
    for moved in moves {
        for &at in &moved.pointers {
            let word = |file: &Loaded, at| file.array(at).map(i64::from_le_bytes);
            let values = match relocations.get(&at) {
                Some((old, new)) => Some((old.r_addend.get(Le), new.r_addend.get(Le))),
                None => word(stock, at).zip(word(file, word_at(at))),
            };
            let follows = |(old, new): (i64, i64)| {
                moved.is_near(old) && new.wrapping_sub(old) == moved.distance()
            };
            wrong.extend((!values.is_some_and(follows)).then_some(at));
        }
        let start = moved.from.start as u64;
        let is_pointer = |at: u64| {
            let mut starts = at.saturating_sub(7)..=at;
            starts.any(|at| {
                relocations.contains_key(&at) || moves.iter().any(|own| own.pointers.contains(&at))
            })
        };
        let stored = (stock.rest(start).len()).max(file.rest(moved.to as u64).len());
        let mut places = (start..=u64::MAX).take(stored.min(moved.size() as usize));
        wrong.extend(
            places.find(|&at| byte(stock, at) != byte(file, follow(at)) && !is_pointer(at)),
        );
    }
    let misplaced = relocations
        .iter()
        .filter(|(at, pair)| pair.1.r_offset.get(Le) != word_at(**at));
    wrong.extend(misplaced.map(|(&at, _)| at));
    for (old, new) in before.symbols().iter().zip(after.symbols()) {
        let (old_value, new_value) = (old.st_value.get(Le), new.st_value.get(Le));
        let is_variable = old.st_type() == elf::STT_OBJECT && old.st_size.get(Le) > 0;
        wrong.extend((is_variable && new_value != follow(old_value)).then_some(old_value));
    }
    wrong.sort_unstable();
    for at in wrong {
        verdict.fail_at(
            Check::Data,
            at,
            "this differs from what moving the variables should leave",
        );
    }
}
