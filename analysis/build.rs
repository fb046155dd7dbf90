//! Builds DynamoRIO, the tracer and the drivers, which the crate embeds.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use harden_build::{compile, out_dir, run, sources};

const CMAKE_NEEDS: &str = "CMake, make, a C++ compiler, Perl and zlib's headers";
/// The files of `tracer/` that both of its clients are made of.
const TRACER_CORE: [&str; 8] = [
    "branches",
    "config",
    "events",
    "flow",
    "instrument",
    "shadow",
    "special",
    "store",
];
const STRINGS: &str = "../runtime/static/strings.c";

fn dynamorio_source() -> PathBuf {
    let cargo = env::var_os("CARGO").expect("Cargo sets CARGO");
    let metadata = run(
        Command::new(cargo).args(["metadata", "--format-version=1"]),
        "access to the crate dynamorio-sys",
    );
    let metadata: serde_json::Value = serde_json::from_slice(&metadata).expect("Cargo prints JSON");
    let manifest = metadata["packages"]
        .as_array()
        .and_then(|all| all.iter().find(|crate_| crate_["name"] == "dynamorio-sys"))
        .and_then(|crate_| crate_["manifest_path"].as_str())
        .expect("dynamorio-sys is a dependency");
    Path::new(manifest).with_file_name("dynamorio")
}

/// Builds beside the build scripts' folders, so that `cargo clippy` and `cargo build` share it.
fn build_dynamorio() -> PathBuf {
    let folder = out_dir().join("../../../dynamorio");
    let source = dynamorio_source();
    let stamp = folder.join("built-from");
    let source_name = source.as_os_str().as_encoded_bytes();
    if fs::read(&stamp).is_ok_and(|built| built == source_name) {
        return folder;
    }
    fs::remove_dir_all(&folder).ok();
    let left_out = ["CLIENTS", "DOCS", "SAMPLES", "TESTS", "TOOLS"];
    run(
        Command::new("cmake")
            .arg("-S")
            .arg(&source)
            .arg("-B")
            .arg(&folder)
            .args(left_out.map(|part| format!("-DBUILD_{part}=OFF")))
            .arg("-DDISABLE_WARNINGS=ON"),
        CMAKE_NEEDS,
    );
    run(
        Command::new("cmake")
            .arg("--build")
            .arg(&folder)
            .args(["--target", "dynamorio", "api_headers", "--parallel"])
            .arg(env::var("NUM_JOBS").expect("Cargo sets NUM_JOBS")),
        CMAKE_NEEDS,
    );
    fs::write(stamp, source_name).expect("the build folder is writable");
    folder
}

/// The entries of a folder, in order.
fn entries(folder: &str) -> Vec<PathBuf> {
    println!("cargo::rerun-if-changed={folder}");
    let entries = fs::read_dir(folder).expect("the folder exists");
    let mut paths: Vec<PathBuf> = entries
        .map(|entry| entry.expect("the folder is readable").path())
        .collect();
    paths.sort();
    paths
}

/// Writes a slice for `include!`.
fn write_list(name: &str, items: &[String]) {
    fs::write(out_dir().join(name), format!("&[{}]", items.join(", ")))
        .expect("the build folder is writable");
}

/// Each folder in `drivers/` becomes the program `built-in:FOLDER`.
fn build_drivers() {
    let mut items = Vec::new();
    for folder in entries("drivers") {
        let name = folder.file_name().expect("it is an entry").display();
        if folder.ends_with("common") {
            continue;
        }
        let output = format!("{name}-driver");
        let link_flags = fs::read_to_string(folder.join("link_flags.txt")).unwrap_or_default();
        run(
            compile(&folder, &output)
                .args(["drivers/common/common.c", "drivers/common/wire.c", "-s"])
                .args(link_flags.lines()),
            "a C compiler and OpenSSL 3's headers (libssl-dev)",
        );
        let path = out_dir().join(output);
        items.push(format!("(\"built-in:{name}\", include_bytes!({path:?}))"));
    }
    write_list("drivers.rs", &items);
}

/// Each file in `models/` is built in. OpenSSL's comes first, since its domains name an output's.
fn list_models() {
    let mut paths = entries("models");
    paths.retain(|path| path.extension().is_some_and(|end| end == "toml"));
    paths.sort_by_key(|path| !path.ends_with("openssl.toml"));
    let include = |path: &PathBuf| {
        let path = path.canonicalize().expect("the model exists");
        format!("include_str!({path:?})")
    };
    write_list("models.rs", &Vec::from_iter(paths.iter().map(include)));
}

fn build_tracers(dynamorio: &Path) {
    let mut for_workloads = compile("tracer/workload", "workload-tracer.so");
    for_workloads.args(TRACER_CORE.map(|name| format!("tracer/{name}.c")));
    for_workloads.args(sources("tracer/leaks"));
    println!("cargo::rerun-if-changed=../runtime/mask/layout.h");
    println!("cargo::rerun-if-changed={STRINGS}");
    for mut command in [compile("tracer", "tracer.so"), for_workloads] {
        run(
            command
                .arg(STRINGS)
                .args(["-shared", "-nostdlib", "-s", "-Wl,-z,defs", "-isystem"])
                .arg(dynamorio.join("include"))
                .arg("-L")
                .arg(out_dir())
                .arg("-ldynamorio"),
            "a C compiler",
        );
    }
    run(
        compile("tracer/launcher", "launcher").arg("-s"),
        "a C compiler",
    );
}

fn main() {
    println!("cargo::rerun-if-env-changed=HARDEN_DYNAMORIO");
    let dynamorio = env::var_os("HARDEN_DYNAMORIO").map_or_else(build_dynamorio, PathBuf::from);
    let library = dynamorio.join("lib64/release/libdynamorio.so");
    fs::copy(&library, out_dir().join("libdynamorio.so"))
        .unwrap_or_else(|error| panic!("{}: {error}; check HARDEN_DYNAMORIO", library.display()));
    build_tracers(&dynamorio);
    build_drivers();
    list_models();
}
