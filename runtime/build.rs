use harden_build::{compile, run, sources};

fn main() {
    let mut masked = compile("mask", "masked.so");
    masked.args(sources("."));
    for mut library in [compile(".", "libharden-rt.so"), masked] {
        run(
            library.args([
                "-shared",
                "-Wl,-soname,libharden-rt.so",
                // Its unwinder runs in signal handlers, where no library could be loaded.
                "-static-libgcc",
                // Binding lazily would call into the dynamic linker from signal handlers.
                "-Wl,-z,now,-z,relro,-z,nodelete,-z,defs",
            ]),
            "a C compiler and the C library's headers",
        );
    }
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
