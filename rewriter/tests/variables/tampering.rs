//! `verify` notices each kind of mistake in a move.

use harden_elf::{RelocationRecord, Vaddr};
use harden_gadget_check::verify::Check;

use crate::support::Workshop;

#[test]
fn a_wrong_move_is_noticed() {
    let workshop = Workshop::new();
    let program = workshop.build("gcc -O2", "shapes.c");
    let variables = program.plan(&program.first_bytes(), &[]);
    let output = program.rewrite(&variables).image;

    let preset = Vaddr(program.variable("v_preset").1.start);
    let pages = output.section(".harden.secrets").unwrap();
    let text = b"a value that is there";
    let copy = memchr::memmem::find(output.read_to_end(pages.vaddr).unwrap(), text).unwrap();
    let points_there = |addend| (pages.vaddr..pages.end()).contains(&Vaddr(addend as u64));
    let mut relocations = output.relocations().iter();
    let pointer = relocations.find(|own| points_there(own.addend) && own.at >= pages.vaddr);
    let RelocationRecord::Rela(record) = pointer.unwrap().record else {
        panic!("the relocations are not packed");
    };
    let field = variables
        .moved
        .iter()
        .find_map(|own| own.fields.first())
        .unwrap();
    for (at, check) in [
        (field.at(), Check::Instruction),
        (preset, Check::Data),
        (pages.vaddr + copy as u64, Check::Data),
        (record, Check::Data),
        (record + 16, Check::Data),
    ] {
        let mut bytes = output.bytes().to_vec();
        bytes[output.offset_of(at).unwrap().0 as usize] ^= 8;
        let problems = program.problems(&bytes);
        assert!(
            problems.iter().any(|own| own.0 == check),
            "{at}: {problems:?}"
        );
    }
}
