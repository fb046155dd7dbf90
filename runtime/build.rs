use std::process::Command;

use harden_build::{compile, out_dir, run, sources};

const COMPILER: &str = "a C compiler and the C library's headers";

fn link(library: &str, objects: &[&str]) {
    let flags = [
        "-shared",
        "-Wl,-soname,libharden-rt.so",
        // Its unwinder runs in signal handlers, where no library could be loaded.
        "-static-libgcc",
        // Binding lazily would call into the dynamic linker from signal handlers.
        "-Wl,-z,now,-z,relro,-z,nodelete,-z,defs",
    ];
    let mut command = Command::new(std::env::var_os("CC").unwrap_or_else(|| "cc".into()));
    command.args(objects.iter().map(|name| out_dir().join(name)));
    command.args(flags).arg("-o").arg(out_dir().join(library));
    run(&mut command, COMPILER);
}

/// The headers of glibc 2.38 and later give `sscanf` a name that 2.35 lacks.
fn keep_to_oldest_glibc(objects: &[&str]) {
    for object in objects {
        let mut command = Command::new("objcopy");
        command.arg("--redefine-sym=__isoc23_sscanf=__isoc99_sscanf");
        run(command.arg(out_dir().join(object)), "binutils");
    }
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

fn main() {
    build_groups();
    let mut masked = compile("mask", "masked.o");
    masked.args(sources("."));
    // The keyed heap takes the place of the protected one.
    let mut keyed = compile("keyed", "keyed.o");
    keyed.args(
        sources(".")
            .into_iter()
            .filter(|path| !path.ends_with("heap.c")),
    );
    for mut object in [
        keyed,
        compile("keyed/all", "all.o"),
        compile(".", "plain.o"),
        masked,
        compile("fallback", "fallback.o"),
        compile("sandbox", "sandbox.o"),
        compile("lockdown", "lockdown.o"),
    ] {
        run(object.arg("-r"), COMPILER);
    }
    keep_to_oldest_glibc(&["plain.o", "masked.o", "sandbox.o", "keyed.o"]);
    link("libharden-rt.so", &["plain.o"]);
    link("masked.so", &["masked.o"]);
    link("fallback.so", &["plain.o", "fallback.o"]);
    link("masked-fallback.so", &["masked.o", "fallback.o"]);
    link("sandbox.so", &["plain.o", "sandbox.o"]);
    link(
        "sandbox-fallback.so",
        &["plain.o", "sandbox.o", "fallback.o"],
    );
    link("lockdown.so", &["plain.o", "lockdown.o"]);
    link("masked-lockdown.so", &["masked.o", "lockdown.o"]);
    link("keyed.so", &["keyed.o"]);
    link("keyed-fallback.so", &["keyed.o", "fallback.o"]);
    link("keyed-all.so", &["keyed.o", "all.o"]);
    link("keyed-all-fallback.so", &["keyed.o", "all.o", "fallback.o"]);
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
