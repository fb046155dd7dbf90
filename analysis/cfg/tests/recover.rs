//! Recovers stripped fixtures and system libraries, and checks the result against their symbols.

use std::path::Path;
use std::process::Command;

use harden_cfg::{Cfg, Exit, FrameBase, StackArguments, Target};
use harden_elf::{Image, Vaddr};
use iced_x86::{Register, RflagsBits};

struct Fixture {
    named: Image,
    image: Image,
    cfg: Cfg,
}

impl Fixture {
    fn build(flags: &[&str]) -> Fixture {
        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join("program");
        let mut gcc = Command::new("gcc");
        gcc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures"));
        gcc.args(["-O2", "program.c", "shapes.s", "-o"])
            .arg(&program)
            .args(flags);
        assert!(gcc.status().unwrap().success());
        let named = Image::open(&program).unwrap();
        assert!(
            Command::new("strip")
                .arg(&program)
                .status()
                .unwrap()
                .success()
        );
        let image = Image::open(&program).unwrap();
        Fixture {
            cfg: Cfg::recover(&image).unwrap(),
            named,
            image,
        }
    }

    fn at(&self, name: &str) -> Vaddr {
        let mut symbols = self.named.static_symbols().iter();
        symbols
            .find(|symbol| symbol.name == name)
            .expect(name)
            .value
    }
}

#[test]
fn data_in_text_is_not_code_and_undescribed_code_is() {
    let fixture = Fixture::build(&[]);
    for name in ["table_that_decodes", "text_message"] {
        let address = fixture.at(name);
        assert!(!fixture.cfg.is_instruction(address), "{name}");
        assert!(
            fixture
                .cfg
                .data_in_code()
                .iter()
                .any(|data| data.contains(&address)),
            "{name}"
        );
        assert!(
            fixture
                .cfg
                .address_loads()
                .iter()
                .any(|load| load.target == address),
            "{name}"
        );
    }
    for name in ["only_pointed_to", "only_called", "main", "frame_dummy"] {
        assert!(fixture.cfg.is_callable(fixture.at(name)), "{name}");
    }
}

#[test]
fn tables_are_resolved_and_labels_are_not_callable() {
    for flags in [
        &[][..],
        &["-fno-pie", "-no-pie"],
        &["-O0"],
        &["-fno-asynchronous-unwind-tables", "-rdynamic"],
    ] {
        let fixture = Fixture::build(flags);
        let cfg = &fixture.cfg;
        let choose = cfg.function_at(fixture.at("choose")).unwrap();
        let table = cfg
            .jump_tables()
            .iter()
            .find(|table| choose.contains(table.jump_at));
        assert_eq!(table.map(|table| table.targets.len()), Some(6), "{flags:?}");

        let interpret = cfg.function_at(fixture.at("interpret")).unwrap();
        let labels = interpret.blocks[1..]
            .iter()
            .filter(|block| block.entered_indirectly);
        assert_eq!(
            labels.filter(|label| !cfg.is_callable(label.start)).count(),
            3,
            "{flags:?}"
        );
    }
}

#[test]
fn an_address_inside_a_table_does_not_end_it() {
    for flags in [&[][..], &["-fno-pie", "-no-pie"]] {
        let fixture = Fixture::build(flags);
        for name in ["switches_on_offsets", "switches_on_addresses"] {
            let function = fixture.cfg.function_at(fixture.at(name)).unwrap();
            let mut tables = fixture.cfg.jump_tables().iter();
            let table = tables.find(|table| function.contains(table.jump_at));
            assert_eq!(table.map(|t| t.targets.len()), Some(4), "{name} {flags:?}");
        }
    }
}

#[test]
fn cold_parts_and_the_entry_point_are_not_callable() {
    let fixture = Fixture::build(&[]);
    for name in ["split.cold", "_start"] {
        assert!(
            !fixture.cfg.function_at(fixture.at(name)).unwrap().callable,
            "{name}"
        );
    }
    assert!(fixture.cfg.is_callable(fixture.at("split")));
}

#[test]
fn not_returning_spreads_to_callers() {
    let fixture = Fixture::build(&[]);
    let returns = |name| fixture.cfg.function_at(fixture.at(name)).unwrap().returns;
    assert_eq!(
        ["die", "dies_too", "main", "split"].map(returns),
        [false, false, true, true]
    );
    assert_eq!(
        fixture.cfg.callees(fixture.at("dies_too")),
        [fixture.at("die")]
    );
    assert_eq!(
        fixture.cfg.callers(fixture.at("die")),
        [fixture.at("dies_too")]
    );
}

#[test]
fn calls_to_imports_arrive_at_plt_entries() {
    for flags in [&[][..], &["-fcf-protection=full", "-Wl,-z,ibtplt"]] {
        let fixture = Fixture::build(flags);
        let mut headless = fixture.image.bytes().to_vec();
        headless[40..48].fill(0);
        headless[60..64].fill(0);
        let headless = Image::parse(Path::new("headless"), headless).unwrap();
        for image in [&fixture.image, &headless] {
            let cfg = Cfg::recover(image).unwrap();
            let call = cfg.branches_in(cfg.function_at(fixture.at("die")).unwrap())[0];
            let Target::Direct(entry) = call.target else {
                panic!("{call:?}")
            };
            let slot = cfg.plt_entry_at(entry).unwrap().slot;
            let relocation = image.relocations().iter().find(|r| r.at == slot).unwrap();
            assert_eq!(image.dynamic_symbols()[relocation.symbol].name, "puts");
            assert!(cfg.function_containing(entry).is_none());
        }
    }
}

#[test]
fn frame_rules_follow_the_unwind_tables() {
    for (flags, expected) in [
        (&[][..], (FrameBase::Rsp, 16, None)),
        (&["-O0"], (FrameBase::Rbp, 16, Some(-16))),
    ] {
        let fixture = Fixture::build(flags);
        let call = fixture.cfg.function_at(fixture.at("die")).unwrap().blocks[0];
        assert!(matches!(call.exit, Exit::Call { .. }));
        let rule = fixture.cfg.frame_rule(call.end).unwrap();
        assert_eq!((rule.base, rule.cfa_offset, rule.saved_rbp), expected);
    }
}

#[test]
fn stack_arguments_are_measured() {
    use StackArguments::{Bytes, Unbounded};
    for flags in [&[][..], &["-O0"]] {
        let fixture = Fixture::build(flags);
        let measure = |name| {
            fixture
                .cfg
                .stack_arguments(&fixture.image, fixture.at(name))
        };
        let names = [
            "pure",
            "split",
            "eight",
            "variadic",
            "realigns",
            "jumps_to_realigns",
        ];
        assert_eq!(
            names.map(measure),
            [
                Bytes(0),
                Bytes(0),
                Bytes(16),
                Unbounded,
                Bytes(16),
                Bytes(16)
            ]
        );
    }
}

#[test]
fn only_pure_leaves_touch_no_memory() {
    let fixture = Fixture::build(&[]);
    let touches = |name| fixture.cfg.touches_memory(&fixture.image, fixture.at(name));
    let names = [
        "pure",
        "only_called",
        "reads_table",
        "jumps_to_realigns",
        "split",
    ];
    assert_eq!(names.map(touches), [false, false, true, true, true]);
}

#[test]
fn liveness_tracks_registers_and_single_flags() {
    let fixture = Fixture::build(&[]);
    let function = fixture.cfg.function_at(fixture.at("carries")).unwrap();
    let liveness = fixture.cfg.liveness(&fixture.image, function);
    let live = liveness.before(fixture.at("carry_live"));
    assert!(live.contains(Register::ECX) && !live.contains(Register::RDX));
    assert_eq!(
        live.flags() & (RflagsBits::CF | RflagsBits::ZF),
        RflagsBits::CF
    );
    let dead = liveness.before(fixture.at("carry_dead"));
    assert!(!dead.any_status_flag() && !dead.contains(Register::RCX));
    assert!(
        dead.contains(Register::R11),
        "a caller may keep a value in any register"
    );
}

#[test]
fn every_export_of_the_system_libraries_is_callable() {
    for name in ["libcrypto.so.3", "libssl.so.3"] {
        let found = Command::new("gcc")
            .arg(format!("-print-file-name={name}"))
            .output()
            .unwrap();
        let path = String::from_utf8(found.stdout).unwrap();
        let image = Image::open(Path::new(path.trim())).unwrap();
        let cfg = Cfg::recover(&image).unwrap();
        let exports = image.dynamic_symbols().iter();
        for export in exports.filter(|s| s.defined && s.kind == harden_elf::abi::STT_FUNC) {
            assert!(cfg.is_callable(export.value), "{}", export.name);
            if export.name == "BIO_printf" {
                assert_eq!(
                    cfg.stack_arguments(&image, export.value),
                    StackArguments::Unbounded
                );
            }
        }
    }
}

#[test]
fn damaged_files_never_panic() {
    let original = Fixture::build(&[]).image.bytes().to_vec();
    let mut seed = 1u64;
    for _ in 0..3000 {
        let mut bytes = original.clone();
        for _ in 0..24 {
            seed = seed
                .wrapping_mul(6364136223846793005)
                .wrapping_add(1442695040888963407);
            bytes[(seed >> 33) as usize % original.len()] = (seed >> 24) as u8;
        }
        let Ok(image) = Image::parse(Path::new("damaged"), bytes) else {
            continue;
        };
        let Ok(cfg) = Cfg::recover(&image) else {
            continue;
        };
        for function in cfg.functions() {
            cfg.stack_arguments(&image, function.entry);
            cfg.liveness(&image, function);
        }
    }
}
