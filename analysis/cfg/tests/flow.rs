//! Asks the whole-file dataflow about stripped fixtures whose answers are known.

use std::process::Command;

use harden_cfg::{CallFacts, Callee, Cfg, Flow, FrameBase, Heights, Registers, Target};
use harden_elf::{Image, Vaddr};
use iced_x86::{Register, RflagsBits};

struct Fixture {
    named: Image,
    image: Image,
    cfg: Cfg,
    flow: Flow,
}

fn import_name(image: &Image, cfg: &Cfg, target: Target) -> Option<String> {
    let slot = cfg.slot_of(target)?;
    let relocation = image.relocations().iter().find(|r| r.at == slot)?;
    Some(image.dynamic_symbols()[relocation.symbol].name.clone())
}

impl Fixture {
    fn build(command: &str) -> Fixture {
        let folder = tempfile::tempdir().unwrap();
        let library = folder.path().join("library.so");
        let mut words = command.split(' ');
        let mut compiler = Command::new(words.next().unwrap());
        compiler.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures"));
        compiler.args(words).args(["-shared", "-fPIC", "-o"]);
        assert!(compiler.arg(&library).status().unwrap().success());
        let named = Image::open(&library).unwrap();
        assert!(
            Command::new("strip")
                .arg(&library)
                .status()
                .unwrap()
                .success()
        );
        let image = Image::open(&library).unwrap();
        let cfg = Cfg::recover(&image).unwrap();
        let callee_of = |target| match (import_name(&image, &cfg, target), target) {
            (Some(name), _) => Callee::Import(Some(name)),
            (None, Target::Direct(entry)) => Callee::Local(entry),
            _ => Callee::Unknown,
        };
        let flow = cfg.flow(&image, &callee_of, &[], &[]);
        Fixture {
            named,
            image,
            cfg,
            flow,
        }
    }

    fn assembly() -> Fixture {
        Fixture::build("gcc flow.s")
    }

    fn at(&self, label: &str) -> Vaddr {
        let mut symbols = self.named.static_symbols().iter();
        symbols.find(|s| s.name == label).expect(label).value
    }

    fn before(&self, at: Vaddr) -> (Registers, Heights) {
        let block = self.cfg.block_containing(at).unwrap();
        let index = block
            .instructions(&self.image)
            .position(|i| i.ip() == at.0)
            .unwrap();
        (
            self.flow.live_in_block(&self.image, block)[index].0,
            self.flow.heights_in_block(&self.image, block)[index],
        )
    }

    fn live(&self, label: &str) -> Registers {
        self.before(self.at(label)).0
    }

    /// Which of r8 to r11 are live.
    fn scratch(&self, label: &str) -> Vec<usize> {
        (8..12)
            .filter(|number| self.live(label).general & 1 << number != 0)
            .collect()
    }

    fn call_of(&self, name: &str) -> CallFacts {
        let is_it = |target| import_name(&self.image, &self.cfg, target).as_deref() == Some(name);
        let branch = self.cfg.branches().iter().find(|b| is_it(b.target));
        self.flow.call(branch.expect(name).at)
    }
}

#[test]
fn a_helper_keeps_what_any_caller_needs_and_callers_stay_apart() {
    let fixture = Fixture::assembly();
    assert_eq!(fixture.scratch("at_helper"), [8, 9, 10]);
    assert_eq!(fixture.scratch("at_helper_return"), [8, 9, 11]);
    assert_eq!(fixture.scratch("at_first_call"), [8, 10]);
    assert_eq!(fixture.scratch("at_second_call"), [9, 10]);
    assert_eq!(fixture.live("at_second_call").flags, RflagsBits::CF);
    assert_eq!(fixture.live("keeps_r9").flags, 0);
}

#[test]
fn vectors_are_live_by_width() {
    let fixture = Fixture::assembly();
    let parts = |label, number: u32| {
        let live = fixture.live(label);
        [live.xmm, live.ymm, live.zmm].map(|part| part >> number & 1)
    };
    assert_eq!(parts("at_legacy_write", 3), [0, 1, 0]);
    assert_eq!(parts("at_vex_write", 3), [0, 0, 0]);
    assert_eq!(parts("at_merge", 20), [1, 1, 1]);
    assert_eq!(parts("at_zeroing", 20), [0, 0, 0]);
    assert_eq!(parts("at_vzeroupper", 4), [1, 0, 0]);
    assert_eq!(parts("at_wide_return", 0), [1, 1, 0]);
    assert_eq!(parts("at_narrow_return", 0), [1, 0, 0]);
}

#[test]
fn idioms_read_nothing_and_partial_writes_kill_nothing() {
    let fixture = Fixture::assembly();
    assert_eq!(fixture.scratch("at_idioms"), [10, 11]);
    assert_eq!(fixture.live("at_idioms").xmm >> 8, 0);
}

#[test]
fn flags_are_live_one_by_one() {
    let fixture = Fixture::assembly();
    let (carry, zero, overflow) = (RflagsBits::CF, RflagsBits::ZF, RflagsBits::OF);
    assert_eq!(fixture.live("at_bit_test").flags, zero);
    assert_eq!(fixture.live("at_shift_by_cl").flags, carry);
    assert_eq!(fixture.live("at_increment").flags, carry);
    assert_eq!(fixture.live("at_adox").flags, carry | overflow);
    assert_eq!(fixture.live("at_byte_add").flags, 0);
}

#[test]
fn an_import_reads_its_arguments_and_keeps_what_the_abi_says() {
    use Register::{R12, R13, R14, R15, RBP, RBX, RDI, RSP};
    let general = [RDI, RBX, RSP, RBP, R12, R13, R14, R15].map(|register| 1 << register.number());
    let expected = Registers {
        general: general.iter().sum(),
        ..Registers::NONE
    };
    assert_eq!(Fixture::assembly().live("at_before_import"), expected);
}

#[test]
fn a_computed_jump_may_arrive_inside_a_block() {
    let fixture = Fixture::assembly();
    assert_eq!(fixture.live("at_computed_goto").xmm >> 8, 1 << 4);
    assert_eq!(fixture.scratch("at_tail_call"), [8, 9]);
}

#[test]
fn a_label_is_not_given_the_height_of_an_entry() {
    let fixture = Fixture::assembly();
    assert_ne!(
        fixture.before(fixture.at("at_label_in_frame")).1.rsp,
        Some(0)
    );
}

#[test]
fn an_unused_way_into_a_function_costs_nothing() {
    let fixture = Fixture::assembly();
    let (live, heights) = fixture.before(fixture.at("at_shared_body"));
    assert_eq!((live.xmm, heights.rsp), (0b11, Some(0)));
}

#[test]
fn a_frame_pointer_outlasts_realignment() {
    let fixture = Fixture::assembly();
    for (label, rsp) in [
        ("at_framed", Some(-16)),
        ("at_realigned", None),
        ("at_restored", Some(-16)),
    ] {
        assert_eq!(
            fixture.before(fixture.at(label)).1,
            Heights { rsp, rbp: Some(-8) }
        );
    }
}

fn check_arguments(fixture: &Fixture, command: &str) {
    let words = [
        ("no_words", 0),
        ("one_word", 1),
        ("four_words", 4),
        ("three_words", 3),
        ("fifty_words", 50),
        ("aligned_words", 4),
        ("after_alloca", 2),
        ("snprintf", 2),
    ];
    for (name, count) in words {
        // A push that only aligns the stack looks like an argument.
        let found = fixture.call_of(name).stack_words;
        assert!(
            (count..=count + count % 2).contains(&found),
            "{command}: {name} has {found}"
        );
    }
    for (name, vectors) in [
        ("printf", true),
        ("snprintf", false),
        ("takes_double", true),
        ("takes_no_double", false),
    ] {
        assert_eq!(fixture.call_of(name).vectors, vectors, "{command}: {name}");
    }
    assert_eq!(fixture.call_of("fprintf").registers, 4, "{command}");
    assert!(fixture.call_of("dprintf").registers >= 4, "{command}");
    assert_eq!(fixture.call_of("strlen").registers, 1);
    assert_eq!(fixture.call_of("no_words").registers, 6);
}

fn check_heights(fixture: &Fixture, command: &str) {
    let described =
        fixture.cfg.branches().iter().filter_map(|branch| {
            Some((branch.at, fixture.cfg.frame_rule(Vaddr(branch.at.0 + 1))?))
        });
    let described: Vec<_> = described.collect();
    assert!(described.len() > 10);
    for (at, rule) in described {
        let heights = fixture.before(at).1;
        let height = match rule.base {
            FrameBase::Rsp => heights.rsp,
            FrameBase::Rbp => heights.rbp,
        };
        assert_eq!(height, Some(8 - rule.cfa_offset), "{command}: {at:?}");
    }
}

#[test]
fn compiled_calls_show_their_arguments_and_heights() {
    let compilers = [
        "gcc",
        "gcc -maccumulate-outgoing-args",
        "gcc -mavx2 -fstack-clash-protection",
        "clang-14",
    ];
    let is_installed = |command: &&str| {
        Command::new(command.split(' ').next().unwrap())
            .output()
            .is_ok()
    };
    for compiler in compilers.into_iter().filter(is_installed) {
        for level in ["-O0", "-Os", "-O2"] {
            let command = format!(
                "{compiler} {level} -fexceptions -fstack-protector-strong -U_FORTIFY_SOURCE calls.c"
            );
            let fixture = Fixture::build(&command);
            check_arguments(&fixture, &command);
            check_heights(&fixture, &command);
        }
    }
}
