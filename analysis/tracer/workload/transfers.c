#include "transfers.h"

#include "../leaks/judge.h"
#include "../leaks/key_files.h"
#include "../shadow.h"
#include "buffers.h"
#include "files.h"
#include "marks.h"
#include "memory.h"
#include "values.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "../system.h"

enum { PAGE = 4096, MOST_PARTS = 1024 };

enum step { TOUCH_TO_READ, TOUCH_TO_FILL, RECEIVE, SEND };

static void take_in(struct task *task, struct source *source, uintptr_t start, size_t size) {
    memory_fill(task, start, size, source && !source->is_public ? COPY_TAGS : 0);
    if (source)
        return;
    values_note_input(start, size);
    values_search(task, start, start + size);
}

static void move_bytes(struct task *task, enum step step, uintptr_t start, size_t size) {
    int file = (int)task->thread.system_call[0];
    if (!size)
        return;
    if (step == SEND) {
        memory_send(task, stack_touch(task, task_last_instruction(task)), start, size, file);
    } else if (step == RECEIVE) {
        struct source *source = files_source(file);
        if (source)
            files_were_read(file);
        take_in(task, source, start, size);
        if (settings.checks_leaks)
            judge_range(task, NULL, start, start + size);
        if (settings.checks_leaks && source)
            key_files_clear_armour(file, start, size);
    } else if (start + size > start) {
        memory_touch(task, task_last_instruction(task), start, size, step == TOUCH_TO_FILL);
    }
}

static void move_vector(struct task *task, enum step step, uintptr_t parts, size_t count,
                        size_t size) {
    struct iovec part;
    count = count < MOST_PARTS ? count : MOST_PARTS;
    if (step < RECEIVE)
        move_bytes(task, TOUCH_TO_READ, parts, count * sizeof part);
    for (; count && dr_safe_read((void *)parts, sizeof part, &part, NULL); count--) {
        size_t length = part.iov_len < size ? part.iov_len : size;
        move_bytes(task, step, (uintptr_t)part.iov_base, length);
        size -= length;
        parts += sizeof part;
    }
}

static void move_message(struct task *task, enum step step, uintptr_t address, size_t size) {
    struct msghdr message;
    if (!dr_safe_read((void *)address, sizeof message, &message, NULL))
        return;
    if (step < RECEIVE) {
        move_bytes(task, TOUCH_TO_READ, address, sizeof message);
        move_bytes(task, step, (uintptr_t)message.msg_name, message.msg_namelen);
        move_bytes(task, step, (uintptr_t)message.msg_control, message.msg_controllen);
    }
    move_vector(task, step, (uintptr_t)message.msg_iov, message.msg_iovlen, size);
}

static void move_messages(struct task *task, enum step step, uintptr_t address, size_t count) {
    struct mmsghdr message;
    count = count < MOST_PARTS ? count : MOST_PARTS;
    for (; count && dr_safe_read((void *)address, sizeof message, &message, NULL); count--) {
        move_message(task, step, address, step < RECEIVE ? SIZE_MAX : message.msg_len);
        address += sizeof message;
    }
}

// Before the call all of a buffer is touched, since a call that fails now may succeed another time.
// After it, `done` bytes or messages have moved.
static void move_data(struct task *task, int number, bool is_done, size_t done) {
    const uint64_t *argument = task->thread.system_call;
    bool fills = number == SYS_read || number == SYS_pread64 || number == SYS_recvfrom ||
                 number == SYS_readv || number == SYS_preadv || number == SYS_preadv2 ||
                 number == SYS_recvmsg || number == SYS_recvmmsg;
    enum step step = is_done ? (fills ? RECEIVE : SEND) : (fills ? TOUCH_TO_FILL : TOUCH_TO_READ);
    size_t asked = done < argument[2] ? done : argument[2];
    switch (number) {
    case SYS_read:
    case SYS_pread64:
    case SYS_recvfrom:
    case SYS_write:
    case SYS_pwrite64:
    case SYS_sendto:
        move_bytes(task, step, argument[1], asked);
        break;
    case SYS_readv:
    case SYS_preadv:
    case SYS_preadv2:
    case SYS_writev:
    case SYS_pwritev:
    case SYS_pwritev2:
        move_vector(task, step, argument[1], argument[2], done);
        break;
    case SYS_recvmsg:
    case SYS_sendmsg:
        move_message(task, step, argument[1], done);
        break;
    case SYS_recvmmsg:
    case SYS_sendmmsg:
        move_messages(task, step, argument[1], asked);
        break;
    default:
        break;
    }
}

void transfers_before(struct task *task, int number) {
    move_data(task, number, false, SIZE_MAX);
    buffers_touch(task, number);
    if (number == SYS_chroot)
        files_prepare_root(task->thread.system_call[0]);
}

static uintptr_t page_end(uintptr_t start, size_t size) {
    return (start + size + PAGE - 1) & ~(uintptr_t)(PAGE - 1);
}

static void unmap(uintptr_t start, uintptr_t end) {
    layout_remove(LEVEL_MAPPING, start, end);
    tags_fill(start, end, 0);
}

static void add_mapping(uintptr_t start, uintptr_t end, struct holder *holder, bool is_shared) {
    struct object mapping = {.start = start, .end = end, .holder = holder, .is_shared = is_shared};
    if (start < end)
        layout_add(LEVEL_MAPPING, mapping);
}

static void map(struct task *task, uintptr_t start) {
    const uint64_t *argument = task->thread.system_call;
    uintptr_t end = page_end(start, argument[1]);
    unmap(start, end);
    if (task->in_allocator)
        return;
    if (!stack_called_by_system(task)) {
        add_mapping(start, end, holder_of_chain(task, HOLDER_MAPPING, NULL, 0),
                    argument[3] & MAP_SHARED);
        layout_object(LEVEL_MAPPING, start)->made_in_sandbox = task->top->in_sandbox;
    }
    int file = (int)argument[4];
    const struct source *source = argument[3] & MAP_ANONYMOUS ? NULL : files_source(file);
    if (source && !source->is_public) {
        files_were_read(file);
        memory_fill(task, start, argument[1], COPY_TAGS);
    }
}

// This is also how `realloc` moves a large block.
static void remap(struct task *task, uintptr_t start) {
    const uint64_t *argument = task->thread.system_call;
    uintptr_t old = argument[0], old_end = page_end(old, argument[1]);
    uintptr_t end = page_end(start, argument[2]);
    size_t kept = old_end - old < end - start ? old_end - old : end - start;
    struct object *before = layout_object(LEVEL_MAPPING, old);
    struct holder *holder = before && !before->image ? before->holder : NULL;
    if (holder && before->start == old && before->end == old_end)
        layout_move_away(before);
    if (start != old) {
        unmap(start, end);
        if (tags_union(old, old + kept))
            shadow_copy(start, old, kept);
    }
    struct object *after = NULL;
    if (holder && !layout_object(LEVEL_MAPPING, start))
        after = layout_add(LEVEL_MAPPING,
                           (struct object){.start = start, .end = end, .holder = holder});
    if (after && tags_union(start, start + kept)) {
        after->lowest_secret = start;
        after->highest_secret = start + kept;
    }
    unmap(start == old ? old + kept : old, old_end);
}

static void move_break(const struct task *task, uintptr_t end) {
    static uintptr_t last;
    if (last && end < last)
        unmap(end, last);
    else if (last && !task->in_allocator)
        add_mapping(last, end, HOLDER(HOLDER_OTHER, OTHER_BREAK), false);
    last = end;
}

static void attach_shared(int id, uintptr_t start) {
    struct shmid_ds status = {0};
    SYSTEM_CALL(shmctl, id, IPC_STAT, &status);
    unmap(start, page_end(start, status.shm_segsz));
    add_mapping(start, page_end(start, status.shm_segsz), HOLDER(HOLDER_OTHER, OTHER_SHARED), true);
}

// Tags cannot tell that a mask cancels out, so those of masks would spread to all that is masked.
static bool seeds_masks(const struct instruction *call) {
    return settings.is_masked && call->image == settings.runtime &&
           (!settings.own_call || call->offset + call->length == settings.own_call);
}

static void take_random(struct task *task, size_t size) {
    const uint64_t *argument = task->thread.system_call;
    // So the C library seeds `malloc` and names temporary files.
    bool is_seed = size == sizeof(uint64_t) && argument[2] == GRND_NONBLOCK;
    is_seed |= seeds_masks(task_last_instruction(task));
    struct source *source = is_seed || task->in_allocator ? NULL : files_random_source();
    source_was_read(source);
    memory_fill(task, argument[0], size, source && !source->is_public ? COPY_TAGS : 0);
    if (settings.checks_leaks)
        judge_range(task, NULL, argument[0], argument[0] + size);
}

void transfers_after(struct task *task, int number, int64_t result) {
    const uint64_t *argument = task->thread.system_call;
    if (result < 0)
        return;
    values_mappings_changed();
    move_data(task, number, true, result);
    buffers_clear(task, number, result);
    if (number == SYS_mmap)
        map(task, result);
    else if (number == SYS_munmap)
        unmap(argument[0], page_end(argument[0], argument[1]));
    else if (number == SYS_mremap)
        remap(task, result);
    else if (number == SYS_brk)
        move_break(task, result);
    else if (number == SYS_shmat)
        attach_shared((int)argument[0], result);
    else if (number == SYS_getrandom)
        take_random(task, result);
    else if (number == SYS_open)
        files_opened((int)result, AT_FDCWD, argument[0]);
    else if (number == SYS_openat || number == SYS_openat2)
        files_opened((int)result, (int)argument[0], argument[1]);
    else if (number == SYS_chroot)
        files_change_root();
}
