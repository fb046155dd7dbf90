// Sends glibc's real WRPKRU and XRSTOR instructions through `system_gates.S`.
//
// glibc is updated apart from the program, so each instruction is recognised by what surrounds it.
// A patch replaces exactly one live instruction, so a thread may be stopped anywhere in that code.
#include "system.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <string.h>
#include <sys/single_threaded.h>

enum { CALL = 0xe8, JUMP = 0xe9, SHORT_JUMP = 0xeb, RETURN = 0xc3, BREAKPOINT = 0xcc, NOP = 0x90 };
enum { BRANCH_SIZE = 5, SHORT_JUMP_SIZE = 2, LANDING_SIZE = 7, ALIGNMENT = 16 };

static const char unknown[] = "it is not an instruction that harden knows how to replace";
static const char no_room[] = "there is no room for a jump to its replacement";
static const char refused[] = "the kernel allows no way to change code";

struct patch {
    const uint8_t *at;
    size_t size;
    uint8_t bytes[LONGEST_PATCH];
};

// A displacement or an address may happen to form a new sequence, alone or with its neighbours.
static bool is_clean(const struct code *code, const struct patch *patch) {
    enum { MARGIN = SEQUENCE_SIZE - 1 };
    uint8_t window[MARGIN + LONGEST_PATCH + MARGIN];
    if (patch->at - code->start < MARGIN || patch->at + patch->size + MARGIN > code->end)
        return false;
    size_t size = MARGIN + patch->size + MARGIN;
    memcpy(window, patch->at - MARGIN, size);
    memcpy(window + MARGIN, patch->bytes, patch->size);
    return !find_sequence(window, window + size);
}

static const char *apply(const struct patch *patch) {
    return write_code(patch->at, patch->bytes, patch->size) ? NULL : refused;
}

static bool aim(const struct code *code, struct patch *branch, const void *target) {
    intptr_t distance = (intptr_t)target - (intptr_t)(branch->at + BRANCH_SIZE);
    int32_t displacement = (int32_t)distance;
    memcpy(branch->bytes + 1, &displacement, sizeof displacement);
    return displacement == distance && is_clean(code, branch);
}

// Applies a patch that starts with a call or a jump. A runtime that is loaded late may be out of
// its reach, and then an island in the unused end of the file's last page leads on.
static const char *apply_branch(const struct code *code, struct patch branch, const void *target) {
    if (aim(code, &branch, target))
        return apply(&branch);
    static const uint8_t unused[LONGEST_PATCH];
    struct patch island = {.size = LONGEST_PATCH, .bytes = {0xff, 0x25}}; // jmp [rip]
    memcpy(island.bytes + island.size - sizeof target, &target, sizeof target);
    for (island.at = (const uint8_t *)round_up((uintptr_t)code->spare, ALIGNMENT);
         island.at < code->end; island.at += ALIGNMENT)
        if (!memcmp(island.at, unused, island.size) && is_clean(code, &island) &&
            aim(code, &branch, island.at))
            return apply(&island) ? refused : apply(&branch);
    return no_room;
}

// For whole instructions that no thread is running, and that need nothing below rsp.
const char *patch_with_call(const struct code *code, const uint8_t *at, size_t size,
                            const void *target) {
    struct patch call = {at, size, {CALL}};
    memset(call.bytes + BRANCH_SIZE, NOP, size - BRANCH_SIZE);
    return apply_branch(code, call, target);
}

// The lazy binder, and newer resolvers of TLS descriptors, end with this hand-written code. It
// follows a call, so nothing below rsp is live.
//
//     mov eax, COMPONENTS     B8 .. .. .. ..
//     xor edx, edx            31 D2
//     xrstor [rsp + 64]       0F AE 6C 24 40
const char *patch_xrstor(const struct code *code, const uint8_t *sequence) {
    enum { LEAD_SIZE = 7, XSAVE_PKRU = 1 << 9 };
    if (sequence - code->start < LEAD_SIZE || code->end - sequence < BRANCH_SIZE)
        return unknown;
    const uint8_t *lead = sequence - LEAD_SIZE;
    uint32_t components;
    memcpy(&components, lead + 1, sizeof components);
    if (lead[0] != 0xb8 || components & XSAVE_PKRU || memcmp(lead + 5, "\x31\xd2", 2) != 0 ||
        memcmp(sequence + 2, "\x6c\x24\x40", 3) != 0)
        return unknown;
    return apply_branch(code, (struct patch){sequence, BRANCH_SIZE, {CALL}}, checked_xrstor);
}

struct function {
    const char *name;
    const uint8_t *entry;
    const uint8_t *end;
};

// The exported function that holds `at`, if the gaps on both sides of it can be read.
static bool find_function(const struct code *code, const uint8_t *at, struct function *function) {
    Dl_info info;
    const Elf64_Sym *symbol = NULL;
    if (!dladdr1(at, &info, (void **)&symbol, RTLD_DL_SYMENT) || !symbol || !symbol->st_size)
        return false;
    const uint8_t *entry = info.dli_saddr;
    *function = (struct function){info.dli_sname, entry, entry + symbol->st_size};
    return entry - code->start >= ALIGNMENT && code->end - function->end >= 2 * ALIGNMENT;
}

// The size of the instruction at `at` if assemblers and linkers fill gaps with it, or else 0.
static size_t filler_size(const uint8_t *at) {
    static const struct {
        uint8_t size, bytes[8];
    } fillers[] = {{1, {NOP}},
                   {1, {BREAKPOINT}},
                   {1, {0x66}}, // Two prefixes, which lengthen the others.
                   {1, {0x2e}},
                   {3, {0x0f, 0x1f, 0x00}},
                   {4, {0x0f, 0x1f, 0x40}},
                   {5, {0x0f, 0x1f, 0x44}},
                   {7, {0x0f, 0x1f, 0x80}},
                   {8, {0x0f, 0x1f, 0x84}}};
    for (size_t i = 0; i < sizeof fillers / sizeof *fillers; i++)
        if (!memcmp(at, fillers[i].bytes, fillers[i].size))
            return fillers[i].size;
    return 0;
}

static bool is_padding(const uint8_t *start, const uint8_t *end) {
    while (start < end && filler_size(start))
        start += filler_size(start);
    return start == end;
}

// Room for a landing in the gap before a function, or NULL. Nothing says where the function before
// it ends, and a single byte that looks like filler could be that function's last.
static const uint8_t *gap_before(const uint8_t *entry) {
    for (const uint8_t *start = entry - LANDING_SIZE; start > entry - ALIGNMENT; start--)
        if (filler_size(start) >= LANDING_SIZE && is_padding(start, entry))
            return start;
    return NULL;
}

static const uint8_t *gap_after(const uint8_t *end) {
    const uint8_t *next = (const uint8_t *)round_up((uintptr_t)end, ALIGNMENT);
    return next - end >= LANDING_SIZE && is_padding(end, next) ? end : NULL;
}

// WRPKRU is too short for a call, so it becomes a short jump to one:
//
//     sequence:  jmp landing          landing:  call checked_wrpkru
//                nop                            jmp sequence + 3
static const char *call_from_gap(const struct code *code, const uint8_t *sequence,
                                 const uint8_t *gap) {
    if (!gap)
        return no_room;
    ptrdiff_t out = gap - (sequence + SHORT_JUMP_SIZE);
    ptrdiff_t back = sequence + SEQUENCE_SIZE - (gap + LANDING_SIZE);
    struct patch jump = {sequence, SEQUENCE_SIZE, {SHORT_JUMP, out, NOP}};
    struct patch landing = {gap, LANDING_SIZE, {CALL, [BRANCH_SIZE] = SHORT_JUMP, back}};
    if (out != (int8_t)out || back != (int8_t)back || !is_clean(code, &jump))
        return no_room;
    const char *problem = apply_branch(code, landing, checked_wrpkru);
    return problem ? problem : apply(&jump);
}

static const char *call_from_any_gap(const struct code *code, const uint8_t *sequence,
                                     const struct function *holder) {
    const char *problem = call_from_gap(code, sequence, gap_after(holder->end));
    if (problem == no_room)
        problem = call_from_gap(code, sequence, gap_before(holder->entry));
    for (int step = INT8_MIN; problem == no_room && step <= INT8_MAX; step += ALIGNMENT) {
        // A neighbour may be hand-written, and run on through its padding unless it returns.
        struct function neighbour;
        if (find_function(code, sequence + step, &neighbour) && neighbour.end[-1] == RETURN)
            problem = call_from_gap(code, sequence, gap_after(neighbour.end));
    }
    return problem;
}

static int checked_pkey_set(int key, unsigned rights) {
    enum { KEYS = 16, ALL_RIGHTS = 3 };
    if (key < 0 || key >= KEYS || rights > ALL_RIGHTS) {
        errno = EINVAL;
        return -1;
    }
    change_other_keys(~((uint32_t)ALL_RIGHTS << 2 * key), rights << 2 * key);
    return 0;
}

// For a build without a gap. No thread may be in the function, and a debugger would put the old
// byte back under a breakpoint.
static const char *replace_pkey_set(const struct code *code, const uint8_t *sequence,
                                    const uint8_t *entry) {
    static const uint8_t endbr64[] = {0xf3, 0x0f, 0x1e, 0xfa};
    if (!memcmp(entry, endbr64, sizeof endbr64))
        entry += sizeof endbr64;
    struct patch trap = {sequence, SEQUENCE_SIZE, {BREAKPOINT, BREAKPOINT, BREAKPOINT}};
    if (!__libc_single_threaded || memchr(entry, BREAKPOINT, BRANCH_SIZE) ||
        sequence < entry + BRANCH_SIZE)
        return no_room;
    const char *problem =
        apply_branch(code, (struct patch){entry, BRANCH_SIZE, {JUMP}}, checked_pkey_set);
    return problem ? problem : apply(&trap);
}

// `pkey_set` is compiled, so its code varies. But it must hold a WRPKRU, so a sequence that is
// alone in it is that instruction.
const char *patch_wrpkru(const struct code *code, const uint8_t *sequence) {
    struct function holder;
    if (!find_function(code, sequence, &holder) || strcmp(holder.name, "pkey_set") != 0 ||
        find_sequence(holder.entry, holder.end) != sequence ||
        find_sequence(sequence + 1, holder.end))
        return unknown;
    const char *problem = call_from_any_gap(code, sequence, &holder);
    return problem == no_room ? replace_pkey_set(code, sequence, holder.entry) : problem;
}
