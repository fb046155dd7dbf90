//! What the runtime is told about masked variables must be all that points to them.

use harden_analysis::plan::variables::Variables;
use harden_elf::{Editor, Image, RelocationRecord, Vaddr};
use harden_gadget_check::verify::Check;
use harden_rewriter::domain::variables::apply;

use crate::support::{Program, Workshop};
use crate::{FIXED, THREAD};

/// Also returns the causes for those that stay as they are.
fn mask_all(program: &Program) -> (Variables, Vec<String>) {
    let mut variables = program.plan(&program.first_bytes(), &[]);
    let mut causes = Vec::new();
    for moved in &mut variables.moved {
        let cause = moved.cannot_be_masked(&program.image, false);
        moved.is_masked = cause.is_none();
        causes.extend(cause);
    }
    (variables, causes)
}

#[test]
fn every_address_comes_from_a_listed_word() {
    let workshop = Workshop::new();
    for compiler in [
        "gcc -O0",
        "gcc -O3 -Wl,-z,pack-relative-relocs",
        "clang-14 -O2",
        "gcc -O2 -no-pie",
    ] {
        let program = workshop.build(compiler, "shapes.c").stripped();
        let (variables, causes) = mask_all(&program);
        // The linker may put one address into the code of a program at a fixed place.
        let is_fixed = !program.image.is_position_independent();
        assert!(causes.len() <= is_fixed.into(), "{compiler}: {causes:?}");
        let mut editor = Editor::new(&program.image).unwrap();
        let placed = apply(&mut editor, &program.image, &variables).unwrap();
        assert_eq!(placed.pages.len(), causes.len());
        let output = program.rewrite(&variables);
        assert_eq!(output.run(), program.run(), "{compiler}");

        let image = &output.image;
        let is_masked = |at| placed.masked.pages.iter().any(|own| own.0.contains(&at));
        let cfg = harden_cfg::Cfg::recover(image).unwrap();
        let mut code = cfg
            .functions()
            .iter()
            .flat_map(|function| &function.blocks)
            .flat_map(|block| {
                let bytes = image.read(block.start, (block.end - block.start) as usize);
                iced_x86::Decoder::with_ip(64, bytes.unwrap(), block.start.0, 0)
            });
        assert!(!code.any(|own| {
            own.mnemonic() == iced_x86::Mnemonic::Lea
                && is_masked(Vaddr(own.ip_rel_memory_address()))
        }));
        for &word in &placed.masked.pointers {
            assert!(is_masked(value(image, word)), "{compiler}: {word}");
        }
        for own in image.relocations() {
            let is_listed = placed.masked.pointers.contains(&own.at);
            assert_eq!(is_masked(Vaddr(own.addend as u64)), is_listed, "{compiler}");
        }
    }
}

fn value(image: &Image, word: Vaddr) -> Vaddr {
    let relocation = image.relocations().iter().find(|own| own.at == word);
    let stored = || u64::from_le_bytes(image.read(word, 8).unwrap().try_into().unwrap());
    Vaddr(relocation.map_or_else(stored, |own| own.addend as u64))
}

#[test]
fn what_has_no_alias_keeps_its_key() {
    let workshop = Workshop::new();
    for (flags, cause) in [
        (FIXED, "-fPIE"),
        (THREAD, "thread pointer"),
        ("-rdynamic", "other files can name it"),
    ] {
        let program = workshop.build(&format!("gcc -O2 {flags}"), "shapes.c");
        let (variables, causes) = mask_all(&program);
        assert!(causes.iter().any(|own| own.contains(cause)), "{causes:?}");
        assert_eq!(program.rewrite(&variables).run(), program.run(), "{flags}");
    }
}

#[test]
fn a_wrong_word_is_noticed() {
    let workshop = Workshop::new();
    let program = workshop.build("gcc -O2", "shapes.c");
    let variables = mask_all(&program).0;
    let output = program.rewrite(&variables).image;
    let mut fields = variables.moved.iter().flat_map(|own| &own.fields);
    let lea = fields.find(|own| own.address_taken(&program.image).is_some());
    let lea = lea.unwrap();
    let words = output.section(".harden.aliases").unwrap();
    let mut relocations = output.relocations().iter();
    let word = relocations.find(|own| (words.vaddr..words.end()).contains(&own.at));
    let RelocationRecord::Rela(record) = word.unwrap().record else {
        panic!("the relocations are not packed");
    };
    for at in [
        lea.at(),
        lea.instruction + 1,
        lea.instruction + 2,
        word.unwrap().at,
        record + 16,
    ] {
        let mut bytes = output.bytes().to_vec();
        bytes[output.offset_of(at).unwrap().0 as usize] ^= 8;
        let problems = program.problems(&bytes);
        let is_noticed = problems.iter().any(|own| own.0 == Check::Instruction);
        assert!(is_noticed, "{at}: {problems:?}");
    }
}
