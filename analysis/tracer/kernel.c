#include "kernel.h"

#include "objects.h"
#include "special.h"
#include "system.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

uint64_t kernel_tagged_output;

// Stands for the instruction behind a system call's accesses, which the C library makes.
static struct instruction system_call = {.role = ROLE_SYSTEM};

struct transfer {
    bool reads;
    bool is_socket;
    uint8_t tags;
};

static struct transfer input_from(int file) {
    char link[64];
    char path[MAXIMUM_PATH] = {0};
    dr_snprintf(link, sizeof link, "/proc/thread-self/fd/%d", file);
    SYSTEM_CALL(readlink, link, path, sizeof path - 1);
    bool is_random = !strcmp(path, "/dev/urandom") || !strcmp(path, "/dev/random");
    return (struct transfer){.reads = true,
                             .is_socket = !strncmp(path, "socket:", strlen("socket:")),
                             .tags = is_random ? TAG_CONNECTION : config_file_tags(path)};
}

static void move_bytes(struct thread *thread, struct transfer how, uintptr_t address, size_t size) {
    if (!size)
        return;
    objects_accessed(thread, &system_call, address, size);
    if (!how.reads) {
        for (size_t i = 0; i < size; i++)
            kernel_tagged_output += (*shadow_tags(address + i) & DIRECT_TAGS) != 0;
        return;
    }
    shadow_fill(address, size, how.tags);
    if (how.tags)
        objects_note_secret(thread, &system_call, address, size, how.tags);
    struct object *object = object_at(address);
    if (object && how.is_socket)
        object->received = true;
}

static void move_vector(struct thread *thread, struct transfer how, const struct iovec *parts,
                        size_t size) {
    struct iovec part;
    for (; size && dr_safe_read(parts, sizeof part, &part, NULL); parts++) {
        size_t length = part.iov_len < size ? part.iov_len : size;
        move_bytes(thread, how, (uintptr_t)part.iov_base, length);
        size -= length;
    }
}

static void move_message(struct thread *thread, struct transfer how, uintptr_t address,
                         size_t size) {
    struct msghdr message;
    if (dr_safe_read((void *)address, sizeof message, &message, NULL))
        move_vector(thread, how, message.msg_iov, size);
}

// This is how `realloc` moves a large object.
static void move_mapping(uintptr_t old, size_t old_size, uintptr_t start, size_t size) {
    size_t kept = old_size < size ? old_size : size;
    if (start != old)
        shadow_copy(start, old, kept);
    shadow_fill(start + kept, size - kept, 0);
}

void kernel_before_call(struct thread *thread, void *context) {
    for (int i = 0; i < 6; i++)
        thread->system_call[i] = dr_syscall_get_param(context, i);
}

void kernel_after_call(struct thread *thread, void *context, int number) {
    static const unsigned clobbered[] = {GPR(RAX), GPR(RCX), GPR(R11)};
    for (size_t i = 0; i < sizeof clobbered / sizeof *clobbered; i++)
        memset(&thread->registers[clobbered[i]], 0, 8);
    const uint64_t *argument = thread->system_call;
    const struct transfer output = {0};
    int64_t result = (int64_t)dr_syscall_get_result(context);
    // This is how a driver names the public fields of an object that also holds secrets.
    if (number == SYS_write && (int)argument[0] == -1)
        objects_note_field(argument[1], argument[2]);
    if (result < 0)
        return;
    switch (number) {
    case SYS_read:
    case SYS_pread64:
    case SYS_recvfrom:
        move_bytes(thread, input_from((int)argument[0]), argument[1], result);
        break;
    case SYS_readv:
    case SYS_preadv:
        move_vector(thread, input_from((int)argument[0]), (void *)argument[1], result);
        break;
    case SYS_recvmsg:
        move_message(thread, input_from((int)argument[0]), argument[1], result);
        break;
    case SYS_getrandom:
        move_bytes(thread, (struct transfer){.reads = true, .tags = TAG_CONNECTION}, argument[0],
                   result);
        break;
    case SYS_write:
    case SYS_pwrite64:
    case SYS_sendto:
        move_bytes(thread, output, argument[1], result);
        break;
    case SYS_writev:
    case SYS_pwritev:
        move_vector(thread, output, (void *)argument[1], result);
        break;
    case SYS_sendmsg:
        move_message(thread, output, argument[1], result);
        break;
    case SYS_stat:
    case SYS_lstat:
    case SYS_fstat:
        shadow_fill(argument[1], sizeof(struct stat), 0);
        break;
    case SYS_newfstatat:
        shadow_fill(argument[2], sizeof(struct stat), 0);
        break;
    case SYS_mmap:
        // Large reservations are mostly never touched, and clearing them would take long.
        if (argument[2] && argument[1] < REGION_SIZE)
            shadow_fill(result, argument[1],
                        argument[3] & MAP_ANONYMOUS ? 0 : input_from((int)argument[4]).tags);
        break;
    case SYS_mremap:
        move_mapping(argument[0], argument[1], result, argument[2]);
        break;
    default:
        break;
    }
}

void kernel_transfer(struct thread *thread, const dr_kernel_xfer_info_t *transfer) {
    if (transfer->type == DR_XFER_SIGNAL_DELIVERY) {
        special_signal_frame(thread, transfer->target_xsp + 8, true);
        memset(thread->registers, 0, sizeof thread->registers);
        thread_call(thread, NULL, transfer->target_xsp);
    } else if (transfer->type == DR_XFER_SIGNAL_RETURN) {
        special_signal_frame(thread, transfer->source_mcontext->xsp, false);
    }
}
