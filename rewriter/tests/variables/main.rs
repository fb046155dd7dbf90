//! Moves variables without any key, and runs the programs before and after.

mod masking;
mod support;
mod tampering;

use std::fs;

use harden_analysis::plan::variables::Variables;
use support::{Program, Workshop};

const FIXED: &str = "-fno-pie -no-pie";
const THREAD: &str = "-DSTORAGE=__thread";

/// Marks one byte of each variable as secret, so that each wrong cut tears something apart.
fn move_all(workshop: &Workshop, compiler: &str) {
    let program = workshop.build(compiler, "shapes.c");
    for program in [program.stripped(), program] {
        let variables = program.plan(&program.first_bytes(), &[]);
        assert_eq!(variables.refused, [], "{compiler}");
        assert!(variables.moved.len() >= 6, "{compiler}: {variables:#?}");
        let output = program.rewrite(&variables);
        assert_eq!(output.run(), program.run(), "{compiler}");
        let bytes = output.image.bytes();
        let copies = |text: &[u8]| memchr::memmem::find_iter(bytes, text).count();
        assert_eq!(copies(b"a constant that no file"), 1, "{compiler}");
    }
}

#[test]
fn every_shape_survives_gcc() {
    let workshop = Workshop::new();
    for flags in ["-O0", "-O1", "-O2 -Wl,-z,pack-relative-relocs", "-O3"] {
        move_all(&workshop, &format!("gcc {flags}"));
    }
    for flags in ["-O0", "-O3"] {
        move_all(&workshop, &format!("gcc {flags} {FIXED}"));
        move_all(&workshop, &format!("gcc {flags} {THREAD}"));
    }
}

#[test]
fn every_shape_survives_clang() {
    let workshop = Workshop::new();
    for flags in ["-O0", "-O1", "-O2"] {
        move_all(&workshop, &format!("clang-14 {flags}"));
        move_all(&workshop, &format!("clang-14 {flags} {FIXED} {THREAD}"));
    }
}

#[test]
fn every_shape_survives_static_linking() {
    let workshop = Workshop::new();
    move_all(&workshop, "gcc -O2 -static");
    move_all(&workshop, "gcc -O2 -static-pie");
}

#[test]
fn every_shape_survives_in_a_library() {
    let workshop = Workshop::new();
    let library = workshop
        .build("gcc -O2 -shared -fPIC", "shapes.c")
        .stripped();
    let variables = library.plan(&library.first_bytes(), &[]);
    assert_eq!(variables.refused, []);
    let output = library.rewrite(&variables);
    let run =
        |library: &Program| workshop.shell(&format!("gcc {} -o host; ./host", library.path()));
    assert_eq!(run(&output), run(&library));

    let exports = output.image.dynamic_symbols().iter();
    let export = { exports }.find(|own| own.name == "v_exported").unwrap();
    let pages = output.image.section(".harden.secrets").unwrap();
    assert!((pages.vaddr..pages.end()).contains(&export.value));
}

#[test]
fn a_key_leaves_the_buffers_beside_it() {
    let workshop = Workshop::new();
    for compiler in [
        "gcc -O0",
        "gcc -O2",
        "gcc -O2 -DSTORAGE=__thread",
        "gcc -O3 -fno-pie -no-pie",
        "gcc -O2 -static",
        "gcc -O2 -static -DSTORAGE=__thread",
        "clang-14 -O0 -DSTORAGE=__thread",
        "clang-14 -O2",
    ] {
        let program = workshop.build(compiler, "neighbours.c").stripped();
        let variables = program.plan(&program.first_bytes(), &[]);
        let key = program.variable("v_key").1;
        let moved: Vec<_> = variables
            .moved
            .iter()
            .map(|own| own.bytes.clone())
            .collect();
        assert_eq!(moved, [key], "{compiler}: {variables:?}");
        let stock = program.run();
        assert!(stock.ends_with("leaks\n"), "{compiler}");
        assert_eq!(
            program.rewrite(&variables).run(),
            stock.replace("leaks", "tight")
        );
    }
}

#[test]
fn a_trace_joins_what_no_constant_does() {
    let workshop = Workshop::new();
    let program = workshop.build("gcc -O2", "neighbours.c").stripped();
    let (key, buffers) = (program.variable("v_key").1, ["request", "reply"]);
    let next = buffers.map(|name| program.variable(name).1);
    let next = next.into_iter().find(|own| own.start == key.end).unwrap();
    let touch = (program.image.entry(), false, key.start..next.start + 8);
    let variables = program.plan(&program.first_bytes(), &[touch]);
    assert!(variables.moved[0].bytes.end >= next.end, "{variables:?}");
}

#[test]
fn a_large_arena_costs_no_file_space() {
    let workshop = Workshop::new();
    let program = workshop
        .build("gcc -O2 -DARENA=67108864", "shapes.c")
        .stripped();
    let variables = program.plan(&[program.variable("v_arena")], &[]);
    assert_eq!(variables.refused, []);
    let output = program.rewrite(&variables);
    assert_eq!(output.run(), program.run());
    assert!(fs::metadata(output.path()).unwrap().len() < 1 << 16);
}

#[test]
fn what_cannot_move_is_refused_with_its_cause() {
    let workshop = Workshop::new();
    let library = format!("gcc -O2 -shared -fPIC {THREAD}");
    let fixed = format!("gcc -O2 {FIXED}");
    for (compiler, source, name, cause) in [
        (
            &*library,
            "neighbours.c",
            "v_key",
            "v_key: a library's thread-local",
        ),
        (
            &fixed,
            "immovable.c",
            "v_preset",
            "v_preset: each thread copies",
        ),
        (
            &fixed,
            "immovable.c",
            "v_arena",
            "may be its address or a number",
        ),
        (
            &fixed,
            "immovable.c",
            "optarg",
            "a library's variable optarg",
        ),
    ] {
        let program = workshop.build(compiler, source);
        let Variables { moved, refused } = program.plan(&[program.variable(name)], &[]);
        assert!(
            moved.is_empty() && refused[0].2.contains(cause),
            "{refused:?}"
        );
    }
}
