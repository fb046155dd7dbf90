//! Plants every class in generated code, and compares all registers, the flags, the red zone and
//! the memory that each case leaves behind.

use std::collections::HashSet;
use std::fmt::Write;
use std::path::PathBuf;
use std::process::Command;

use harden_rewriter::gadgets::{Class, Remedy};

use crate::support::{Workshop, succeed};

/// Where `planted.c` maps the memory that cases work on.
const MEMORY: i64 = 0x1000_0000;
const SHAPES: usize = 24;
const REGISTERS: [[&str; 2]; 9] = [
    ["eax", "rax"],
    ["ebx", "rbx"],
    ["ecx", "rcx"],
    ["edx", "rdx"],
    ["esi", "rsi"],
    ["ebp", "rbp"],
    ["r8d", "r8"],
    ["r12d", "r12"],
    ["r13d", "r13"],
];
const OPERATIONS: [&str; 10] = [
    "add", "adc", "sub", "sbb", "and", "or", "xor", "cmp", "test", "mov",
];

struct Generator {
    state: u64,
    /// Code that must sit at a set distance from its branch, after all the cases.
    far: String,
}

impl Generator {
    fn next(&mut self) -> u64 {
        self.state = self
            .state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        self.state >> 32
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.next() as usize % choices.len()]
    }

    /// A number of `size` bytes with a sequence somewhere in it.
    fn constant(&mut self, size: u64) -> u64 {
        let xrstor = 0xae0f | (self.pick(&[0x28, 0x68, 0xa8]) + self.next() % 8) << 16;
        let sequence = self.pick(&[0xef010f, xrstor]);
        let shift = 8 * (self.next() % (size - 2));
        (self.next() << 32 | self.next()) & !(0xff_ffff << shift) | sequence << shift
    }

    fn case(&mut self, index: usize) -> String {
        let [r32, r64] = self.pick(&REGISTERS);
        let register = self.pick(&[r32, r64]);
        let operation = self.pick(&OPERATIONS);
        let (value, wide) = (self.constant(4) as i32, self.constant(8));
        let offset = i64::from(self.constant(4) as i32);
        let aim = format!("movabs rdi, {}", MEMORY - offset);
        match index % SHAPES {
            0 => format!("{operation} {register}, {value}"),
            1 => format!("movabs {r64}, {wide}"),
            2 => format!(
                "{operation} qword ptr [rsp - {}], {value}",
                8 + 8 * (self.next() % 16)
            ),
            3 => format!("{operation} {register}, {value}; mov ecx, 1; mov edx, 2; mov r9d, 3"),
            4 => format!("imul {r32}, [rsp - 16], {value}; seto r9b; cmp eax, eax"),
            5 => format!("push {value}; pop {r64}"),
            6 => format!("{aim}; {operation} [rdi + {offset}], {register}"),
            7 => format!("{aim}; lock add dword ptr [rdi + {offset}], {value}"),
            8 => format!(
                "{aim}; xchg [rdi + {offset}], ah; lea {register}, [rdi + rbx*4 + {offset}]"
            ),
            9 => format!("mov edi, {MEMORY}; or dword ptr [rdi], 0x1234ef01"),
            10 => format!(
                "mov edi, {}; mov ecx, 8; adc {r32}, [rdi + rcx + 0xef01]",
                MEMORY - 0xef01
            ),
            11 => format!(
                "mov ecx, {MEMORY}; movq xmm0, rax; palignr xmm0, [rcx], 0xef; movq rax, xmm0"
            ),
            12 => "rol r15d, 0xf; add edi, ebp".into(),
            13 => format!("mov edi, {MEMORY}; mov al, 0xf; scasb; sub eax, ecx"),
            14 => format!(
                "mov edi, {MEMORY}; cmp eax, ecx; jo 1f; 1: mov al, 0xf; 2: scasb; 3: sub eax, ecx; jmp 4f; jmp 2b; jmp 3b; 4:"
            ),
            15 => format!(
                "mov edi, {MEMORY}; jmp 1f; .p2align 4, 0xcc; .fill 8, 1, 0xcc; 1: mov al, 0xf; 2: scasb; 3: sub eax, ecx; jmp 4f; jmp 2b; jmp 3b; 4:"
            ),
            16 => self.far_branch(index, "call", "ret") + "mov qword ptr [rsp - 8], 0",
            17 => {
                let branch = self.pick(&["jmp", "jc", "jnz", "js"]);
                self.far_branch(index, branch, &format!("jmp .Lback{index}"))
            }
            18 => format!(
                "lea {r64}, [rip + 0x6cae0f]; lea rdi, [rip + case{index}]; sub {r64}, rdi; mov edi, 0"
            ),
            19 => {
                let area = self.pick(&["[rdi]", "[rdi + 64]", "[rdi + rax*8 - 0x1018]"]);
                format!(
                    "mov edi, {MEMORY} + 0x1000; mov eax, 0x203; mov edx, 0; movq xmm1, rbx; xsave {area}; pxor xmm1, xmm1; xrstor {area}; movq rsi, xmm1"
                )
            }
            20 => format!("nop dword ptr [rax + {value}]"),
            21 => format!(
                "lea rdi, [rip + 2f]; mov {r32}, [rdi + 4]; mov edi, 0; jmp 1f; 2: .long 6, {value}; 1:"
            ),
            22 => format!("jmp 1f; .byte 0x0f, 0x1f, 0x80; .long {value}; 1:"),
            _ => format!(
                "mov ax, 0xae0f; sub eax, ecx; mov edi, {MEMORY}; {operation} word ptr [rdi + 0xf], 0xef01"
            ),
        }
    }

    fn far_branch(&mut self, index: usize, branch: &str, back: &str) -> String {
        let place = format!(".org .Lback{index} + 0x28ae0f, 0xcc");
        writeln!(
            self.far,
            "{place}; .Lfar{index}: lea rbx, [rbx + {index}]; {back}"
        )
        .unwrap();
        format!("{branch} .Lfar{index}; .Lback{index}:")
    }

    fn program(&mut self, cases: usize) -> String {
        let mut text = String::from(".include \"planted.inc\"\n");
        for index in 0..cases {
            let body = self.case(index);
            writeln!(text, "begin_case case{index}\n{body}\nend_case").unwrap();
        }
        text + &self.far
    }
}

/// A stripped program with `rounds` cases of each shape.
pub fn build(workshop: &Workshop, seed: u64, rounds: usize) -> PathBuf {
    let source = workshop.path("cases.s");
    let mut generator = Generator {
        state: seed,
        far: String::new(),
    };
    std::fs::write(&source, generator.program(rounds * SHAPES)).unwrap();
    let program = workshop.build(
        &format!("seed-{seed}"),
        &format!("planted.c {}", source.display()),
    );
    succeed(Command::new("strip").arg(&program));
    program
}

#[test]
fn planted_sequences_go_and_results_stay() {
    let (mut classes, mut remedies) = (HashSet::new(), HashSet::new());
    let seeds = std::env::var("HARDEN_TEST_SEEDS").map_or(4, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let workshop = Workshop::new();
        let program = build(&workshop, seed, 10);
        let (_, fixes) = workshop.rewrite_and_compare(&program);
        classes.extend(fixes.iter().map(|fix| fix.class));
        remedies.extend(fixes.iter().map(|fix| fix.remedy));
    }
    use {Class::*, Remedy::*};
    let planted = [
        Instruction,
        SpansInstructions,
        BranchDisplacement,
        Displacement,
        Immediate,
        ModRm,
        Data,
        Padding,
    ];
    assert_eq!(classes, planted.into());
    assert!(
        remedies.is_superset(&[Reencoded, Rerouted, Moved, Guarded, Overwritten, DataMoved].into())
    );
}
