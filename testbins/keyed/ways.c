// Built with: cc @compile_flags.txt -fno-builtin, into bugs.c's program or as a library
// Ways to read or write `length` bytes at `at`. Those that read a string stop at its end instead.
#include "driver.h"

#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

// What _FORTIFY_SOURCE makes of memcpy and snprintf.
void *__memcpy_chk(void *to, const void *from, size_t length, size_t room);
int __snprintf_chk(char *to, size_t length, int flag, size_t room, const char *format, ...);

typedef char block __attribute__((vector_size(16), aligned(1)));
typedef uint64_t word __attribute__((aligned(1)));

static char spare[4 * LARGE];
static FILE *stream;
static volatile long result;

// Storing the result also keeps the last call from becoming a jump.
#define WAY(name, ...)                                                                             \
    void name(char *at, size_t length) {                                                           \
        (void)length;                                                                              \
        result = (long)(__VA_ARGS__);                                                              \
    }
#define LOOP(name, header, statement)                                                              \
    WAY(name, ({                                                                                   \
            long sum = 0;                                                                          \
            header statement;                                                                      \
            sum;                                                                                   \
        }))
#define UP(step) for (size_t i = 0; i < length; i += (step))
#define DOWN for (size_t i = length; i-- > 0;)
#define REPEAT(instruction, to, from)                                                              \
    char *target = (to), *source = (from);                                                         \
    __asm__ volatile("rep " instruction : "+D"(target), "+S"(source), "+c"(length) : : "memory")

// Adds up words as big-number code does, with the carry alive throughout.
static inline __attribute__((always_inline)) long add_with_carry(char *at, size_t length) {
    size_t words = (length + 7) / 8;
    long sum = 0;
    if (!__builtin_cpu_supports("bmi2"))
        return *(volatile char *)at + *(volatile char *)(at + length - 1);
    __asm__ volatile("xor %%eax, %%eax\n"
                     "1: mulx (%[at]), %%r8, %%r9\n"
                     "adc %%r8, %[sum]\n"
                     "lea 8(%[at]), %[at]\n"
                     "dec %%rcx\n"
                     "jnz 1b"
                     : [at] "+r"(at), [sum] "+r"(sum), "+c"(words)
                     : "d"(1L)
                     : "rax", "r8", "r9", "memory");
    return sum;
}

// Each word is read twice, by an inner loop that starts where the outer one does.
static inline __attribute__((always_inline)) long add_twice(char *at, size_t length) {
    long sum = 0;
    __asm__ volatile("mov $2, %%ecx\n"
                     "1: add (%[at]), %[sum]\n"
                     "dec %%ecx\n"
                     "jnz 1b\n"
                     "mov $2, %%ecx\n"
                     "add $8, %[at]\n"
                     "sub $8, %[length]\n"
                     "jg 1b"
                     : [at] "+r"(at), [sum] "+r"(sum), [length] "+r"(length)
                     :
                     : "rcx", "memory");
    return sum;
}

// A string that takes `length` bytes.
static char *text(size_t length) {
    return memset(spare, 'a', length - 1);
}

static int zeros(void) {
    return open("/dev/zero", O_RDWR);
}

// Opened first, so that it does not take the place of a freed object.
__attribute__((constructor)) static void open_stream(void) {
    static char buffer[BUFSIZ];
    stream = fdopen(zeros(), "r+");
    REQUIRE(stream && setvbuf(stream, buffer, _IOFBF, sizeof buffer) == 0);
}

// A socket with something to receive.
static int connected(void) {
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    REQUIRE(write(ends[1], spare, 2 * LARGE) > 0);
    return ends[0];
}

// NOLINTBEGIN(clang-analyzer-security.insecureAPI.strcpy): unbounded copies are the subject.
LOOP(reads_upward, UP(1), sum += at[i])
LOOP(reads_downward, DOWN, sum += at[i])
LOOP(reads_words, UP(8), sum += *(word *)(at + i))
LOOP(reads_vectors, UP(16), *(volatile block *)spare = *(volatile block *)(at + i))
LOOP(reads_until_zero, for (; *at; at++), sum += *at)
LOOP(writes_upward, UP(1), at[i] = (char)i)
LOOP(writes_downward, DOWN, at[i] = (char)i)
LOOP(writes_words, UP(8), *(word *)(at + i) = i)
LOOP(writes_vectors, UP(16), *(volatile block *)(at + i) = (block){1})
LOOP(writes_unaligned, , *(word *)at = *(word *)(at + length - 8) = 1)
LOOP(writes_atomically, UP(1), __atomic_fetch_add(at + i, 1, __ATOMIC_SEQ_CST))
LOOP(writes_with_stos, , REPEAT("stosb", at, spare))
LOOP(reads_with_movs, , REPEAT("movsb", spare, at))
WAY(reads_with_a_carry, add_with_carry(at, length))
WAY(reads_in_nested_loops, add_twice(at, length))

WAY(reads_with_memcpy, memcpy(spare, at, length))
WAY(reads_with_memmove, memmove(spare, at, length))
WAY(reads_with_memcmp, memcmp(text(length), at, length))
WAY(reads_with_memchr, memchr(at, 0, length))
WAY(writes_with_memcpy, memcpy(at, spare, length))
WAY(writes_with_memcpy_chk, __memcpy_chk(at, spare, length, (size_t)hidden(at)))
WAY(writes_with_memmove, memmove(at, spare, length))
WAY(writes_with_mempcpy, mempcpy(at, spare, length))
WAY(writes_with_memset, memset(at, 0, length))
WAY(writes_with_explicit_bzero, explicit_bzero(at, length), 0)

WAY(reads_with_strlen, strlen(at))
WAY(reads_with_strnlen, strnlen(at, length))
WAY(reads_with_strchr, strchr(at, 0))
WAY(reads_with_strcmp, strcmp(at, text(length)))
WAY(reads_with_strcpy, strcpy(spare, at))
WAY(reads_with_strdup, strdup(at))
WAY(writes_with_strcpy, strcpy(at, text(length)))
WAY(writes_with_stpcpy, stpcpy(at, text(length)))
WAY(writes_with_strncpy, strncpy(at, "a", length))
WAY(writes_with_sprintf, sprintf(at, "%s", text(length)))
WAY(writes_with_snprintf, snprintf(at, length, "%s", text(length)))
WAY(writes_with_snprintf_chk, __snprintf_chk(at, length, 1, (size_t)hidden(at), "%s", text(length)))

WAY(reads_with_write, write(zeros(), at, length))
WAY(reads_with_writev, writev(zeros(), &(struct iovec){at, length}, 1))
WAY(reads_with_send, send(connected(), at, length, 0))
WAY(reads_with_fwrite, fwrite(at, 1, length, stream))
WAY(reads_with_fputs, fputs(at, stream))
WAY(writes_with_read, read(zeros(), at, length))
WAY(writes_with_pread, pread(zeros(), at, length, 0))
WAY(writes_with_readv, readv(zeros(), &(struct iovec){at, length}, 1))
WAY(writes_with_recv, recv(connected(), at, length, 0))
WAY(writes_with_fread, fread(at, 1, length, stream))
WAY(writes_with_fgets, fgets(at, (int)length, stream))
// NOLINTEND(clang-analyzer-security.insecureAPI.strcpy)
