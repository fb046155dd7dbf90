// Built with: cc @compile_flags.txt -DMASKED sweep.c bare.c and the runtime's emulation
// Runs every opcode that this processor has, once on plain memory and once through a fault on
// masked memory. Registers, flags and memory must come out the same, unless the runtime refuses the
// form. Prints each that it refuses, and then how many it emulated and how many it ran as single
// steps.
#include "../../runtime/faults.h"
#include "../../runtime/signals.h"
#include "bare.h"

#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, GENERAL = 16 };
enum { TRAP_FLAG = 0x100, DIRECTION_FLAG = 0x400, ARITHMETIC_FLAGS = 0x8d5, FAULT_WAS_WRITE = 2 };
enum { CMC = 0xf5, RET = 0xc3, XSAVE_SIZE = 832, WINDOW = 1024, START = 2 * PAGE - WINDOW / 2 };

struct __attribute__((aligned(64))) state {
    uint8_t vectors[XSAVE_SIZE];
    uint64_t general[GENERAL]; // The flags take the place of rsp.
} running;

uint8_t *code;
void run_code(void);

__asm__(".intel_syntax noprefix\n"
        ".macro each_register move\n"
        ".set at, 832\n"
        ".irp name, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15\n"
        ".ifnc \\name, rsp\n \\move \\name\n .endif\n .set at, at + 8\n .endr\n .endm\n"
        ".macro take name\n mov \\name, [rip + running + at]\n .endm\n"
        ".macro give name\n mov [rip + running + at], \\name\n .endm\n"
        "run_code:\n"
        ".irp name, rbx, rbp, r12, r13, r14, r15\n push \\name\n .endr\n"
        "mov eax, 7\n xor edx, edx\n xrstor [rip + running]\n"
        "push [rip + running + 832 + 32]\n popf\n"
        "each_register take\n call [rip + code]\n each_register give\n"
        "pushf\n pop [rip + running + 832 + 32]\n cld\n"
        "mov eax, 7\n xor edx, edx\n xsave [rip + running]\n fninit\n"
        ".irp name, r15, r14, r13, r12, rbp, rbx\n pop \\name\n .endr\n ret\n"
        ".att_syntax");

static sigjmp_buf escape;
enum ending { RAN, FAILED, REFUSED };
static unsigned faults, steps;

uintptr_t mask_alias_of(uintptr_t address) {
    return is_within(masked, AREA, address) ? address : 0;
}

void mask_thread_ready(void) {
}

enum domain mask_domain_of(uintptr_t address) {
    (void)address;
    return CONNECTION;
}

void faults_judge(struct signal_frame *frame, uintptr_t address, bool writes) {
    (void)frame, (void)address, (void)writes;
}

void faults_step(struct signal_frame *frame, uintptr_t address) {
    (void)address;
    context_of(frame)->uc_mcontext.gregs[REG_EFL] |= TRAP_FLAG;
    steps++;
}

void violation_stop_masked(uintptr_t instruction, const char *obstacle) {
    (void)instruction, (void)obstacle;
    siglongjmp(escape, REFUSED);
}

static void handle(int number, siginfo_t *info, void *context) {
    (void)info;
    struct signal_frame *frame = (struct signal_frame *)((void **)context - 1);
    greg_t *registers = context_of(frame)->uc_mcontext.gregs;
    registers[REG_EFL] &= ~TRAP_FLAG;
    mask_step_end(frame);
    if (number == SIGSEGV && mask_mend(frame, registers[REG_ERR] & FAULT_WAS_WRITE))
        faults++;
    else if (number != SIGTRAP)
        siglongjmp(escape, FAILED);
}

// A sparse one has the small numbers that divisions, indices and control words need.
static void fill(void *bytes, size_t size, bool is_sparse) {
    for (size_t i = 0; i < size; i += sizeof(uint64_t))
        *(uint64_t *)(bytes + i) = !is_sparse ? draw() << 32 ^ draw() : draw() % 24;
}

static enum ending run(struct state *state, unsigned pointers, const uint8_t *memory) {
    running = *state;
    for (unsigned i = 0; i < GENERAL; i++)
        running.general[i] += pointers >> i & 1 ? (uintptr_t)memory : 0;
    enum ending ending = sigsetjmp(escape, false);
    if (ending)
        return ending;
    run_code();
    *state = running;
    // The last x87 instruction, and its operand's address.
    memset(state->vectors + 6, 0, 18);
    // Which components are in use.
    memset(state->vectors + 512, 0, 8);
    return RAN;
}

static unsigned emulated, stepped;

static void show(const char *verdict, size_t length) {
    printf("%s ", verdict);
    for (size_t i = 0; i < length; i++)
        printf("%02x", code[i]);
    puts("");
}

// The code's first bytes are an instruction. What follows is its immediate, and changes a flag if
// it is run instead. `pointers` has a bit for each register that points to the operand.
static enum ending compare(size_t length, unsigned pointers, struct state *given, bool is_sparse) {
    static uint8_t model[AREA] __attribute__((aligned(PAGE)));
    uint8_t before[WINDOW], after[WINDOW];
    memset(code + length, CMC, 4);
    code[length + 4] = RET;
    size_t offset = draw() % 2 ? draw() % 4 * 64 : draw() % 256;
    for (unsigned i = 0; i < GENERAL; i++)
        given->general[i] =
            pointers >> i & 1 ? START + 256 + offset + 8 * (i == RSI) : given->general[i];
    fill(before, WINDOW, is_sparse);
    memcpy(model + START, before, WINDOW);
    mask_memmove(masked + START, before, WINDOW);
    struct state plain = *given, hidden = *given;
    if (run(&plain, pointers, model) != RAN)
        return FAILED;
    faults = steps = 0;
    enum ending ending = run(&hidden, pointers, masked);
    if (ending == REFUSED || (ending == RAN && !faults))
        return ending;
    for (unsigned i = 0; i < GENERAL; i++)
        if (pointers >> i & 1 && plain.general[i] != hidden.general[i])
            hidden.general[i] += model - masked;
    mask_memmove(after, masked + START, WINDOW);
    bool is_unmasked = false;
    for (size_t at = START; at < START + WINDOW; at += sizeof(uint64_t))
        is_unmasked |= !*(uint64_t *)(shares + MASK_DISTANCE + at);
    if (ending != RAN || memcmp(&plain, &hidden, sizeof plain) != 0 ||
        memcmp(after, model + START, WINDOW) != 0 || is_unmasked)
        show("wrong", length);
    *(steps ? &stepped : &emulated) += 1;
    return RAN;
}

static struct state draw_state(bool is_sparse) {
    struct state state = {.vectors = {0x7f, 3, [24] = 0x80, 0x1f, [512] = draw() % 2 ? 7 : 3}};
    state.vectors[4] = 0x0f; // Four of the x87 registers are in use.
    fill(state.vectors + 32, 384, is_sparse && draw() % 2);
    fill(state.vectors + 576, 256, is_sparse);
    fill(state.general, sizeof state.general, is_sparse);
    state.general[RSP] = (draw() & ARITHMETIC_FLAGS) | 2;
    return state;
}

// The operand is [rbx + 0], or that with an index.
static void try_operands(size_t length, unsigned regs) {
    bool is_refused = false;
    for (unsigned round = 0; round < 2 * regs; round++) {
        unsigned reg = regs == 8 ? round / 2 : draw() % 4 == 0 ? RAX : RDX;
        bool has_index = draw() % 2, is_sparse = round % 2;
        size_t end = length;
        code[end++] = 0x40 | reg << 3 | (has_index ? RSP : RBX);
        if (has_index)
            code[end++] = draw() % 4 << 6 | RBP << 3 | RBX;
        code[end++] = draw() % 2 ? 0 : -64;
        struct state state = draw_state(is_sparse);
        state.general[RBP] = draw() % 2 * 16;
        // The base as a second operand would make the two runs differ by right.
        unsigned base = RBX;
        if (reg % 4 == RBX)
            code[length + has_index] ^= RBX ^ (base = RSI);
        enum ending ending = compare(end, 1U << base, &state, is_sparse);
        if (ending == REFUSED && !is_refused)
            show("refused", end);
        is_refused |= ending == REFUSED;
    }
}

// Others have no such operand, or change segments or the flow of control.
static bool is_worth_trying(unsigned opcode) {
    // clang-format off
    switch (opcode) {
    case 0x00 ... 0x3f:
        return !(opcode & 4);
    case 0x63: case 0x69: case 0x6b: case 0x80 ... 0x8b: case 0xc0: case 0xc1: case 0xc6: case 0xc7:
    case 0xd0 ... 0xd3: case 0xd8 ... 0xdf: case 0xf6: case 0xf7: case 0xfe: case 0x110 ... 0x117:
    case 0x128 ... 0x12f: case 0x140 ... 0x176: case 0x17c ... 0x17f: case 0x190 ... 0x19f:
    case 0x1a3 ... 0x1a5: case 0x1ab ... 0x1ad: case 0x1af ... 0x1b1: case 0x1b3:
    case 0x1b6 ... 0x1c6: case 0x1d0 ... 0x3ff:
        return true;
    default:
        return false;
    }
    // clang-format on
}

static size_t write_legacy(unsigned prefix, unsigned rex, unsigned opcode) {
    size_t length = 0;
    if (prefix)
        code[length++] = "\x66\xf3\xf2"[prefix - 1];
    if (rex)
        code[length++] = rex;
    if (opcode >> 8)
        code[length++] = 0x0f;
    if (opcode >> 9)
        code[length++] = opcode >> 8 == 2 ? 0x38 : 0x3a;
    code[length++] = opcode;
    return length;
}

int main(void) {
    bare_start(MASK_GENERATOR_AES);
    mask_share();
    code = mmap(NULL, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    static char stack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    struct sigaction action = {.sa_sigaction = handle,
                               .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    for (const int *each = (int[]){SIGSEGV, SIGILL, SIGTRAP, SIGFPE, SIGBUS, 0}; *each; each++)
        sigaction(*each, &action, NULL);
    for (unsigned opcode = 0; opcode < 0x400; opcode++)
        for (unsigned form = 0; form < 16 && is_worth_trying(opcode); form++) {
            unsigned prefix = form % 4;
            bool has_groups = opcode < 0x100 || opcode == 0x1ba || opcode == 0x2f3;
            // With REX.R, no register of the instruction is rsp.
            if (form < 8)
                try_operands(write_legacy(prefix,
                                          form & 4     ? 0x4c
                                          : has_groups ? 0x44
                                                       : 0,
                                          opcode),
                             has_groups ? 8 : 2);
            if (form == 0 && opcode < 0x8c && opcode != 0x63 && !(opcode & 1))
                try_operands(write_legacy(0, 0, opcode), 8);
            for (unsigned other = 0; other < 2 && opcode >= 0x100; other++) {
                memcpy(code,
                       (uint8_t[]){0xc4, 0x60 | opcode >> 8,
                                   (form & 8) << 4 | (15 - other) << 3 | form % 8, opcode},
                       4);
                try_operands(4, has_groups ? 8 : 2);
            }
        }
    for (unsigned round = 0; round < 2000; round++) {
        struct state state = draw_state(round % 2);
        state.general[RCX] = draw() % 24;
        state.general[RSP] |= draw() % 4 ? 0 : DIRECTION_FLAG;
        unsigned opcode = (uint8_t) "\xa4\xa6\xaa\xac\xae"[draw() % 5] + draw() % 2;
        size_t length = write_legacy(draw() % 4, draw() % 2 * 0x48, opcode);
        REQUIRE(compare(length, 1U << RSI | 1U << RDI, &state, round % 2) == RAN);
    }
    printf("emulated %u\nstepped %u\n", emulated, stepped);
}
