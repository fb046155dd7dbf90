// Built with: c++ @compile_flags.txt frames.cc
// Throws through each kind of frame that has unwind rules of its own, all of which use the key.
// Takes the key's file. Stock and hardened must print the same, but for the last line, which counts
// the frames that were masked.
#include "cipher.h"

#include <alloca.h>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <stdexcept>
#include <unistd.h>

#define SEPARATE __attribute__((noinline))

using Callee = uint32_t (*)(const cipher *, int);

// Keeps the caller's rsp in its frame, as hand-written ciphers do.
extern "C" uint32_t realigned_by_hand(const cipher *key, int how, Callee next);
asm(R"(
    .text
realigned_by_hand:
    .cfi_startproc
    mov %rsp, %rax
    .cfi_def_cfa_register %rax
    push %rbx
    .cfi_offset %rbx, -16
    push %r12
    .cfi_offset %r12, -24
    sub $64, %rsp
    and $-64, %rsp
    mov %rax, 8(%rsp)
    .cfi_escape 0x0f, 5, 0x77, 8, 0x06, 0x23, 8
    movzbl (%rdi), %ebx
    mov %rbx, %r12
    call *%rdx
    add %r12d, %eax
    mov 8(%rsp), %rsi
    .cfi_def_cfa %rsi, 8
    mov -8(%rsi), %rbx
    mov -16(%rsi), %r12
    mov %rsi, %rsp
    .cfi_def_cfa_register %rsp
    ret
    .cfi_endproc
)");

namespace {

int masked_frames;

struct Noisy {
    const cipher *key;
    const char *name;
    SEPARATE ~Noisy() {
        masked_frames += reinterpret_cast<intptr_t>(this) < 0;
        printf("left %s with %08x\n", name, mac(key, name));
    }
};

struct Own {
    uint32_t sum;
};

SEPARATE uint32_t thrower(const cipher *key, int how) {
    Noisy noisy{key, "thrower"};
    uint32_t sum = mac(key, "thrower");
    if (how == 1)
        throw Own{sum};
    if (how == 2)
        throw std::runtime_error("standard");
    if (how == 3)
        throw 3.5;
    return sum;
}

SEPARATE uint32_t by_hand(const cipher *key, int how) {
    Noisy noisy{key, "by hand"};
    return realigned_by_hand(key, how, thrower);
}

SEPARATE uint32_t realigned(const cipher *key, int how) {
    Noisy noisy{key, "realigned"};
    alignas(64) cipher copy = *key;
    auto *text = static_cast<char *>(alloca(16 + how));
    snprintf(text, 16, "%d", how);
    return by_hand(&copy, how) + mac(&copy, text);
}

SEPARATE uint32_t variable_size(const cipher *key, int how) {
    auto *text = static_cast<char *>(alloca(16 + how));
    snprintf(text, 16, "%d", how);
    try {
        return realigned(key, how) + mac(key, text);
    } catch (const std::runtime_error &) {
        printf("passing on %08x\n", mac(key, text));
        throw;
    }
}

// Its values stay in the registers that the others save.
SEPARATE uint32_t catcher(const cipher *key, int how) {
    uint32_t a = mac(key, "a"), b = mac(key, "b"), c = mac(key, "c"), d = mac(key, "d");
    try {
        return variable_size(key, how) + a;
    } catch (const Own &own) {
        return own.sum + a * b + c * d + mac(key, "own");
    } catch (const std::exception &error) {
        return mac(key, error.what()) + a * c + b * d;
    }
}

[[noreturn]] SEPARATE void give_up(uint32_t sum) {
    throw Own{sum};
}

// Its only call never returns, and the unwinder still needs the registers that it saved.
SEPARATE uint32_t all_but_a_leaf(const cipher *key, int how) {
    asm volatile("xor %%ebx, %%ebx; xor %%r12d, %%r12d; xor %%r13d, %%r13d; xor %%r14d, %%r14d"
                 :
                 :
                 : "rbx", "r12", "r13", "r14", "cc");
    if (how)
        give_up(key->key[0]);
    return key->key[1];
}

SEPARATE uint32_t near_catcher(const cipher *key, int how) {
    uint32_t a = mac(key, "a"), b = mac(key, "b"), c = mac(key, "c");
    try {
        return all_but_a_leaf(key, how) + a;
    } catch (const Own &own) {
        return own.sum + a * b + c + mac(key, "near");
    }
}

} // namespace

int main(int count,
         char **arguments) { // NOLINT(bugprone-exception-escape): `catcher` has the rest.
    cipher key;
    if (count < 2 || read(open(arguments[1], O_RDONLY), key.key, KEY_SIZE) != KEY_SIZE)
        return 2;
    expand(&key);
    for (int how = 0; how < 4; how++) {
        printf("%08x\n", near_catcher(&key, how));
        try {
            printf("%08x\n", catcher(&key, how));
        } catch (double value) {
            printf("%g %08x\n", value, mac(&key, "outermost"));
        }
    }
    printf("%d\n", masked_frames);
    return 0;
}
