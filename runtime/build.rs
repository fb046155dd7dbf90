//! Builds the runtime in each of its forms, and the C library, which the crate embeds.

#[path = "src/builds/table.rs"]
mod table;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use harden_build::{compile, out_dir, run, sources};
use table::{BUILDS, Part};

const COMPILER: &str = "a C compiler and the C library's headers";

/// The folder of a part's own sources, and the name of its object.
fn files_of(part: Part) -> (&'static str, &'static str) {
    match part {
        Part::Plain => (".", "plain.o"),
        Part::Masked => ("mask", "masked.o"),
        Part::Keyed => ("keyed", "keyed.o"),
        Part::KeyedAll => ("keyed/all", "all.o"),
        Part::Sandbox => ("sandbox", "sandbox.o"),
        Part::Lockdown => ("lockdown", "lockdown.o"),
        Part::Fallback => ("fallback", "fallback.o"),
    }
}

fn build_part(part: Part) {
    let (folder, object) = files_of(part);
    let mut command = compile(folder, object);
    let shared = sources(".").into_iter();
    match part {
        Part::Masked => command.args(shared),
        Part::Keyed => command.args(shared.filter(|path| !path.ends_with("heap.c"))),
        _ => &mut command,
    };
    run(command.arg("-r"), COMPILER);
    keep_to_oldest_glibc(object);
}

fn link(parts: &[Part]) -> PathBuf {
    let flags = [
        "-shared",
        "-Wl,-soname,libharden-rt.so",
        // Its unwinder runs in signal handlers, where no library could be loaded.
        "-static-libgcc",
        // Binding lazily would call into the dynamic linker from signal handlers.
        "-Wl,-z,now,-z,relro,-z,nodelete,-z,defs",
    ];
    let mut command = Command::new(std::env::var_os("CC").unwrap_or_else(|| "cc".into()));
    let objects = Vec::from_iter(parts.iter().map(|&part| files_of(part).1));
    let library = out_dir().join(objects.join("-").replace(".o", "") + ".so");
    command.args(objects.iter().map(|name| out_dir().join(name)));
    run(command.args(flags).arg("-o").arg(&library), COMPILER);
    library
}

/// The headers of glibc 2.38 and later give `sscanf` a name that 2.35 lacks.
fn keep_to_oldest_glibc(object: &str) {
    let mut command = Command::new("objcopy");
    command.arg("--redefine-sym=__isoc23_sscanf=__isoc99_sscanf");
    run(command.arg(out_dir().join(object)), "binutils");
}

/// Also lists them for `include!`, in the table's order.
fn build_shared() {
    let mut parts = BUILDS.concat();
    parts.sort_by_key(|&part| part as u8);
    parts.dedup();
    parts.into_iter().for_each(build_part);
    let items = BUILDS.map(|parts| format!("include_bytes!({:?})", link(parts)));
    fs::write(
        out_dir().join("builds.rs"),
        format!("[{}]", items.join(", ")),
    )
    .expect("the build folder is writable");
}

/// The C library for developers, shared and static.
fn build_groups() {
    let needs = "a C compiler, binutils and the C library's headers";
    // Threads run its code when they exit, so it must never be unloaded.
    let linking = "-Wl,-soname,libharden.so.1,--version-script=groups/exports.map,\
                   -z,now,-z,relro,-z,nodelete,-z,defs";
    let mut shared = compile("groups", "libharden.so.1");
    run(shared.args(["-shared", linking]), needs);
    // One object, so that its inner names cannot clash with a program's.
    run(compile("groups", "groups.o").arg("-r"), needs);
    let tool = |name, arguments: &[&str]| {
        let mut command = Command::new(name);
        run(command.args(arguments).current_dir(out_dir()), needs)
    };
    tool("objcopy", &["--localize-hidden", "groups.o"]);
    tool("ar", &["rcsD", "libharden.a", "groups.o"]);
}

/// The one that goes inside a statically linked program.
fn build_embedded() {
    // All but one of the `system` files need ld.so, or a C library in a file of its own.
    let shared = sources(".").into_iter();
    run(
        compile("static", "embedded.so")
            .args(shared.filter(|path| !path.to_string_lossy().starts_with("./system")))
            .arg("system_filters.c")
            .args(["-shared", "-nostdlib", "-lgcc_eh", "-lgcc"])
            .arg("-Wl,--version-script=static/exports.map,--gc-sections,-Bsymbolic")
            .arg("-Wl,-z,now,-z,relro,-z,separate-code,-z,defs"),
        "a C compiler, and a definition in static/ for each C library function that it uses",
    );
}

fn main() {
    build_groups();
    build_shared();
    build_embedded();
}
