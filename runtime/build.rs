use harden_build::{compile, run};

fn main() {
    run(
        compile(".", "libharden-rt.so").args([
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
