// Built with: cc @compile_flags.txt -O0 -shared -fPIC -Wl,-z,lazy flows.c moves.S
// Each `case_*` function allocates an object and fills it in its own way. The profile must give
// that function's allocation the tags that `tests/test_tracer.py` lists.
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

// NOLINTBEGIN(clang-analyzer-unix.Malloc): an object only has to be traced.

enum { SIZE = 32, HUGE = 1 << 20 };

static char *key;
static char secret_global[SIZE];
static char *frame_copy;

static void require(int condition) {
    if (!condition)
        abort();
}

#define MOVE(name)                                                                                 \
    void name(void *out, const void *in);                                                          \
    void case_##name(void) {                                                                       \
        name(malloc(SIZE), key);                                                                   \
    }

// clang-format off
MOVE(keep_arithmetic) MOVE(keep_high_product) MOVE(keep_stack) MOVE(keep_conditional)
MOVE(keep_exchange) MOVE(keep_mmx) MOVE(keep_adx) MOVE(keep_adox) MOVE(keep_mulx) MOVE(keep_table)
MOVE(keep_sse) MOVE(keep_sse_halves) MOVE(keep_shuffle_index) MOVE(keep_aes) MOVE(keep_aes_schedule)
MOVE(keep_carryless) MOVE(keep_sha) MOVE(keep_sha_implicit) MOVE(keep_avx2) MOVE(keep_broadcast)
MOVE(keep_lanes) MOVE(keep_upper_lane) MOVE(keep_upper_after_sse) MOVE(keep_vaes) MOVE(keep_gather)
MOVE(keep_gather_index) MOVE(keep_masked_store) MOVE(keep_avx512) MOVE(keep_avx512_masked)
MOVE(keep_string) MOVE(keep_fill) MOVE(keep_x87) MOVE(keep_lazy_binder) MOVE(keep_across_signal)
MOVE(half_vex_move) MOVE(half_vzeroupper)
MOVE(drop_constant) MOVE(drop_xor) MOVE(drop_subtraction) MOVE(drop_pxor) MOVE(drop_vpxor)
MOVE(drop_vpsub) MOVE(drop_vzeroall) MOVE(drop_flags) MOVE(drop_after_branch)
MOVE(chosen_setcc) MOVE(chosen_cmov) MOVE(chosen_borrow) MOVE(chosen_rotation)
MOVE(chosen_stack_entry) MOVE(chosen_branch)

void load_key(void) {
    // clang-format on
    key = malloc(SIZE);
    require(read(open("secret/key", O_RDONLY), key, SIZE) == SIZE);
}

void case_other_file(void) {
    require(read(open("driver", O_RDONLY), malloc(SIZE), SIZE) == SIZE);
}

void case_vectored_read(void) {
    struct iovec part = {malloc(SIZE), SIZE};
    require(readv(open("secret/key", O_RDONLY), &part, 1) == SIZE);
}

void case_mapped_file(void) {
    memcpy(malloc(SIZE), mmap(NULL, SIZE, PROT_READ, MAP_PRIVATE, open("secret/key", O_RDONLY), 0),
           SIZE);
}

void case_random(void) {
    require(getrandom(malloc(SIZE), SIZE, 0) == SIZE);
}

void case_urandom(void) {
    require(read(open("/dev/urandom", O_RDONLY), malloc(SIZE), SIZE) == SIZE);
}

void case_mixed(void) {
    char random[SIZE];
    char *out = malloc(SIZE);
    require(getrandom(random, SIZE, 0) == SIZE);
    for (int i = 0; i < SIZE; i++)
        out[i] = (char)(key[i] ^ random[i]);
}

void case_remapped(void) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    char *old = memcpy(mmap(NULL, HUGE, PROT_READ | PROT_WRITE, flags, -1, 0), key, SIZE);
    char *place = mmap(NULL, HUGE, PROT_NONE, flags, -1, 0);
    memcpy(malloc(SIZE), mremap(old, HUGE, HUGE, MREMAP_MAYMOVE | MREMAP_FIXED, place), SIZE);
}

static void *copy_key(void *out) {
    return memcpy(out, key, SIZE);
}

void case_thread(void) {
    pthread_t thread;
    require(!pthread_create(&thread, NULL, copy_key, malloc(SIZE)) && !pthread_join(thread, NULL));
}

void case_fork(void) {
    if (fork() == 0) {
        copy_key(malloc(SIZE));
        _exit(0);
    }
    wait(NULL);
}

// The tracer writes its results before an exec, and must be able to carry on if that fails.
void case_after_failed_exec(void) {
    char *out = malloc(SIZE);
    execl("missing", "missing", NULL);
    copy_key(out);
}

static void copy_frame(int number, siginfo_t *info, void *argument) {
    (void)number, (void)info;
    const mcontext_t *machine = &((ucontext_t *)argument)->uc_mcontext;
    if (frame_copy) {
        memcpy(frame_copy, &machine->fpregs->_xmm[1], 16);
        memcpy(frame_copy + 16, &machine->gregs[REG_R8], 8);
    }
}

__attribute__((constructor)) static void install_handler(void) {
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = copy_frame, .sa_flags = SA_SIGINFO}, 0);
}

void case_signal_frame(void) {
    char unused[SIZE];
    frame_copy = malloc(SIZE);
    keep_across_signal(unused, key);
    frame_copy = NULL;
}

void case_reused_memory(void) {
    char *out = malloc(SIZE);
    memcpy(out, malloc(SIZE), SIZE);
}

void free_secret(void) {
    free(copy_key(malloc(SIZE)));
}

// The model declares the output of `seal` public if `mode` is 1, and the result of `measure`.
void seal(char *out, size_t *length, int mode) {
    (void)mode;
    copy_key(out);
    *length = SIZE;
}

long measure(void) {
    return key[0];
}

void case_public_bytes(void) {
    size_t length;
    char *out = malloc(SIZE);
    seal(out, &length, 1);
    require(write(STDOUT_FILENO, out, SIZE) == SIZE);
}

void case_unmet_condition(void) {
    size_t length;
    seal(malloc(SIZE), &length, 2);
}

void case_public_result(void) {
    memset(malloc(SIZE), (int)measure(), SIZE);
}

void leak(void) {
    require(write(STDOUT_FILENO, key, 5) == 5);
}

char *hand_out(void) {
    return calloc(1, SIZE);
}

void receive(void) {
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && write(ends[0], "x", 1) == 1);
    require(read(ends[1], malloc(SIZE), SIZE) == 1);
}

void fill_global(void) {
    copy_key(secret_global);
}

void fill_frame(void) {
    char local[SIZE];
    copy_key(local);
}

void clear_frame(void) {
    char local[SIZE];
    memset(local, 0, SIZE);
}

// Touches a public byte of an object that holds a secret elsewhere.
void count_use(char *object) {
    object[SIZE]++;
}

void make_counted(void) {
    count_use(copy_key(calloc(1, SIZE + 1)));
}

// NOLINTEND(clang-analyzer-unix.Malloc)
