//! Every shape of code that harden adds. `template.rs` describes the notation.

/// What follows each WRPKRU. Both operands lie in one page of data, which the runtime seals.
pub const GATE: &[&str] = &[
    "wrpkru",
    "and eax, dword ptr [{mask}]",
    "cmp eax, dword ptr [{expected}]",
    "jz {end}",
    "ud2",
];

/// The `pkey_alloc` system call, and what replaces it where a WRPKRU was neutralised.
pub const KEY_ALLOCATION: &[&str] = &["mov eax, 0x14a", "syscall"];
pub const NO_KEYS: &[&str] = &["mov rax, 0xffffffffffffffe4"];

/// The one way from a file's stubs into the runtime.
pub const SHARED_JUMP: &[&str] = &["jmp qword ptr [{gate}]"];

/// Leads to the runtime with a word, or past it by `skip`, and changes no register.
const fn own_gate(skip: &'static str) -> [&'static str; 8] {
    [
        "mov qword ptr [rsp-0x8], r11",
        "mov r11, qword ptr [{level_offset}]",
        "cmp byte ptr fs:[r11], {own_level}",
        "mov r11, qword ptr [rsp-0x8]",
        skip,
        "?lea rsp, ptr [rsp+{dropped}]",
        "mov dword ptr [rsp-0x10], {word}",
        "jmp qword ptr [{own_gate}]",
    ]
}

/// What may stand in the code that is added for the domain. Names have these meanings:
///
/// | Name | Must be |
/// |---|---|
/// | `level_offset`, `gate`, `own_gate` | That word of the file's `struct links` |
/// | `shared` | The address of a [`SHARED_JUMP`] |
/// | `number` | A gate in the runtime's table; the stub stands for its function |
/// | `word` | What `own_gate` does, with the number of a gate to `function` |
/// | `dropped` | 16, for the first call of the function that the gate then starts again |
/// | `own_level` | The level at which that has something to do |
/// | `level` | The level that the table asks for, which is 0 if the stub has none |
/// | `import` | A slot, which the stub stands for |
/// | `function` | That function. Without a `number`, the stub stands for this one |
/// | `verdict` | The name of a heap |
pub const STUBS: &[&[&str]] = &[
    // A way into the domain.
    &["?endbr64", "mov r11d, {number}", "jmp {shared}"],
    // The same, for a function that the domain often calls through a pointer.
    &[
        "?endbr64",
        "mov r11, qword ptr [{level_offset}]",
        "cmp byte ptr fs:[r11], 0x0",
        "jnz {function}",
        "mov r11d, {number}",
        "jmp {shared}",
    ],
    // The same, for a function that needs the long-term domain open, or closed.
    &[
        "?endbr64",
        "mov r11, qword ptr [{level_offset}]",
        "cmp byte ptr fs:[r11], {level}",
        "jz {function}",
        "mov r11d, {number}",
        "jmp {shared}",
    ],
    // Where a gate on a call to another file leads.
    &["nop", "jmp qword ptr [{import}]"],
    // An allocation that names its heap.
    &[
        "mov r11, qword ptr [{level_offset}]",
        "mov byte ptr fs:[r11+0x1], {verdict}",
        "push rbp",
        "?mov qword ptr fs:[r11+0x48], rsp",
        "call {function}",
        "pop rbp",
        "mov r11, qword ptr [{level_offset}]",
        "mov byte ptr fs:[r11+0x1], 0x0",
        "ret",
    ],
    SHARED_JUMP,
    // A gate on a call in a program's own code.
    &own_gate("jnz {function}"),
    &own_gate("jnbe {function}"),
];

/// A sandboxed library's indirect call and tail call, by way of the runtime's gate. Each counts as a
/// branch to what it loads, and the call returns to `back`.
pub const GATED_BRANCHES: [&[&str]; 2] = [
    &[
        "mov r11, *",
        "?nop",
        "call qword ptr [{branch}]",
        "?nop",
        "jmp {back}",
    ],
    &["mov r11, *", "?nop", "jmp qword ptr [{branch}]"],
];

/// Code that may stand among moved instructions, although their original has nothing like it.
pub struct Inset {
    /// It counts as the instruction that it wraps, if there is one, and otherwise as nothing.
    pub code: &'static [&'static str],
    /// What the code around it must save, or nothing may read again.
    pub clobbers: &'static [&'static str],
}

pub const INSETS: &[Inset] = &[
    // An XRSTOR that cannot load PKRU.
    Inset {
        code: &[
            "and eax, 0xfffffdff",
            "xrstor*",
            "test eax, 0x200",
            "jz {end}",
            "ud2",
        ],
        clobbers: &["rax", "flags"],
    },
    // A gate on the entry of a program's own function.
    Inset {
        code: &own_gate("jnz {end}"),
        clobbers: &[],
    },
    // The same in a masked file, where it leads to the function's copy at every level.
    Inset {
        code: &own_gate("jnbe {end}"),
        clobbers: &[],
    },
    // One end of a gate around instructions, in an output that may run without keys.
    Inset {
        code: &[
            "mov rax, qword ptr [{level_offset}]",
            "cmp byte ptr fs:[rax], {level}",
            "jnz {end}",
            "call qword ptr [{setter}]",
        ],
        clobbers: &["rax", "rcx", "rdx", "flags"],
    },
    // One end of a gate around instructions. Its WRPKRU is checked as every other is.
    Inset {
        code: &[
            "mov rax, qword ptr [{level_offset}]",
            "cmp byte ptr fs:[rax], {level}",
            "jnz {end}",
            "xor ecx, ecx",
            "rdpkru",
            "and eax, dword ptr [{others}]",
            "or eax, dword ptr [{expected}]",
            "wrpkru",
            "and eax, dword ptr [{mask}]",
            "cmp eax, dword ptr [{expected}]",
            "jz {end}",
            "ud2",
        ],
        clobbers: &["rax", "rcx", "rdx", "flags"],
    },
];
