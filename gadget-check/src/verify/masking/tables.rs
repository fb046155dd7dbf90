//! The tables that the runtime searches without checking them.

use object::LittleEndian as Le;
use object::elf;

use super::code::Starts;
use super::{Description, PAGE};
use crate::verify::dynamic::Dynamic;
use crate::verify::loaded::Loaded;
use crate::verify::{Check, Verdict};

const GENERATORS: u64 = 3;
const LEVELS: u64 = 3;

/// Rows of 32-bit words, if they are stored where nothing can change them.
pub fn read<const N: usize>(file: &Loaded, (at, count): (u64, u64)) -> Option<Vec<[u64; N]>> {
    let words = file.rest(at).as_chunks::<4>().0;
    let rows = words.as_chunks::<N>().0.get(..count as usize)?;
    let widen = |row: &[[u8; 4]; N]| row.map(|word| u32::from_le_bytes(word).into());
    (count == 0 || !is_writable(file, at)).then(|| rows.iter().map(widen).collect())
}

fn is_writable(file: &Loaded, at: u64) -> bool {
    file.segment(at)
        .is_some_and(|own| own.flags & elf::PF_W != 0)
}

/// Reports the first row that is not right, given the one before it.
fn check_rows<const N: usize>(
    file: &Loaded,
    (name, table): (&str, (u64, u64)),
    is_right: impl Fn([u64; N], Option<[u64; N]>) -> bool,
    verdict: &mut Verdict,
) -> Vec<[u64; N]> {
    let Some(rows) = read(file, table) else {
        let text = format!("its table of masked {name} is not in read-only data");
        verdict.fail_at(Check::Mask, table.0, text);
        return Vec::new();
    };
    let before = |index: usize| Some(rows[index.checked_sub(1)?]);
    if let Some(index) = (0..rows.len()).find(|&index| !is_right(rows[index], before(index))) {
        let text = format!("this row of its masked {name} is out of order or out of range");
        verdict.fail_at(Check::Mask, table.0 + (4 * N * index) as u64, text);
    }
    rows
}

pub fn check(file: &Loaded, own: &Description, starts: &Starts, verdict: &mut Verdict) {
    let is_pages = |start: u64, size: u64| {
        (start | size).is_multiple_of(PAGE)
            && is_writable(file, start)
            && is_writable(file, (start + size).wrapping_sub(1))
    };
    if own.generator >= GENERATORS || !is_pages(own.links, PAGE) {
        verdict.fail(
            Check::Mask,
            "its masked code has no generator, or no page of links",
        );
    }
    let is_original =
        |at| !own.code.contains(&at) && file.segment(at).is_some_and(|own| own.is_executable());
    let rises = |first: u64, before: Option<u64>| before < Some(first);

    let is_entry = |[from, copy, level]: [u64; 3], before: Option<[u64; 3]>| {
        rises(from, before.map(|row| row[0]))
            && is_original(from)
            && starts.contains(copy)
            && level < LEVELS
    };
    check_rows(file, ("entries", own.entries), is_entry, verdict);

    let is_origin = |[copy, original]: [u64; 2], before: Option<[u64; 2]>| {
        // A return address may be the end of the code.
        rises(copy, before.map(|row| row[0]))
            && (starts.contains(copy) || copy == own.code.end)
            && (is_original(original) || is_original(original.wrapping_sub(1)))
    };
    check_rows(file, ("origins", own.origins), is_origin, verdict);

    let is_variable = |[start, size, slot]: [u64; 3], _| {
        is_pages(start, size) && is_writable(file, slot) && !(start..start + size).contains(&slot)
    };
    let variables = check_rows(file, ("variables", own.variables), is_variable, verdict);
    let is_masked = |at: u64| variables.iter().any(|row| at.wrapping_sub(row[0]) < row[1]);

    let dynamic = Dynamic::of(file);
    let relative = dynamic
        .relocations()
        .filter(|own| own.r_type(Le, false) == elf::R_X86_64_RELATIVE);
    let to_masked = relative.filter(|own| is_masked(own.r_addend.get(Le) as u64));
    let mut relocated: Vec<u64> = to_masked.map(|own| own.r_offset.get(Le)).collect();
    relocated.sort_unstable();
    let is_pointer = |[at]: [u64; 1], before: Option<[u64; 1]>| {
        rises(at, before.map(|row| row[0]))
            && (relocated.binary_search(&at).is_ok()
                || file
                    .array(at)
                    .map(u64::from_le_bytes)
                    .is_some_and(is_masked))
    };
    let pointers = check_rows(file, ("pointers", own.pointers), is_pointer, verdict);
    if let Some(&at) = relocated
        .iter()
        .find(|&&at| pointers.binary_search(&[at]).is_err())
    {
        let text = "this points into a masked variable, and would not get its alias";
        verdict.fail_at(Check::Mask, at, text);
    }
}
