#include "process.h"

#include "../leaks/judge.h"
#include "facts.h"
#include "marks.h"
#include "survive.h"
#include "values.h"

#include <elf.h>
#include <string.h>

enum { LONGEST_NAME = 128, VECTOR_ENTRY = 16 };

static uint64_t load(uintptr_t address) {
    uint64_t value = 0;
    dr_safe_read((void *)address, sizeof value, &value, NULL);
    return value;
}

static void add_secret(struct object *object) {
    if (!object->source || object->source->is_public)
        return;
    tags_fill(object->start, object->end, COPY_TAGS);
    holder_mark(object->holder, MARK_COPY, object->start - object->base,
                object->end - object->base);
    holder_mark(object->holder, MARK_DEPENDENT, object->start - object->base,
                object->end - object->base);
    object->lowest_secret = object->start;
    object->highest_secret = object->end;
}

// Those of an image's variables whose offsets lie from `low` up to `high`.
static void add_named_variables(enum source_kind kind, struct object whole, uint64_t low,
                                uint64_t high) {
    EACH_SOURCE(source) {
        if (source->kind != kind || source->numbers[0] != whole.image || source->numbers[1] < low ||
            source->numbers[1] >= high)
            continue;
        whole.start = whole.base + source->numbers[1];
        whole.end = whole.start + source->numbers[2];
        whole.source = source;
        add_secret(layout_add(LEVEL_VARIABLE, whole));
    }
}

static bool read_segment(const struct image *image, int index, Elf64_Phdr *segment) {
    Elf64_Ehdr header = {0};
    dr_safe_read((void *)image->start, sizeof header, &header, NULL);
    const Elf64_Phdr *segments = (const Elf64_Phdr *)(image->start + header.e_phoff);
    return index < header.e_phnum && dr_safe_read(segments + index, sizeof *segment, segment, NULL);
}

// A variable's initial value is one that it has held.
static void note_initial_values(struct task *task, const struct image *image) {
    Elf64_Phdr segment;
    for (int i = 0; read_segment(image, i, &segment); i++) {
        uintptr_t start = image->bias + segment.p_vaddr;
        if (segment.p_type == PT_LOAD && segment.p_flags & PF_W)
            judge_range(task, NULL, start, start + segment.p_filesz);
    }
}

// Where the part of an image starts that stays writable.
static uintptr_t writable_start(const struct image *image) {
    Elf64_Phdr segment, relocated = {0};
    uintptr_t start = image->end - image->bias;
    for (int i = 0; read_segment(image, i, &segment); i++) {
        if (segment.p_type == PT_LOAD && segment.p_flags & PF_W && segment.p_vaddr < start)
            start = segment.p_vaddr;
        if (segment.p_type == PT_GNU_RELRO)
            relocated = segment;
    }
    start += image->bias + (relocated.p_vaddr == start ? relocated.p_memsz : 0);
    return start < image->start ? image->start : start < image->end ? start : image->end;
}

static bool has_system_name(const char *path) {
    const char *name = path;
    for (; *path; path++)
        name = *path == '/' ? path + 1 : name;
    for (const struct source *known = settings.system_names; known; known = known->next)
        if (!strncmp(name, known->text, strlen(known->text)))
            return true;
    return false;
}

void process_image_loaded(struct task *task, const module_data_t *module) {
    static unsigned configured;
    configured = configured ? configured : config.image_count;
    config_image_loaded(module);
    unsigned index = config_image_at((uintptr_t)module->start);
    struct image *image = &config.images[index];
    if (index >= configured && has_system_name(image->path))
        image->role = ROLE_SYSTEM;
    facts_name_image(index, index < configured);
    if (task)
        task->knows_thread_locals = false;

    struct object part = {.start = image->start,
                          .end = writable_start(image),
                          .holder = HOLDER(HOLDER_GLOBAL, fact_place(index, 0)),
                          .base = image->bias,
                          .image = index,
                          .is_read_only = true};
    if (part.start < part.end)
        layout_add(LEVEL_MAPPING, part);
    part.start = part.end;
    part.end = image->end;
    part.is_read_only = false;
    if (part.start < part.end)
        layout_add(LEVEL_MAPPING, part);
    add_named_variables(SOURCE_VARIABLE, part, 0, UINT64_MAX);
    if (settings.checks_leaks && image->role != ROLE_SYSTEM)
        note_initial_values(task, image);
}

void process_image_unloaded(const module_data_t *module) {
    layout_remove(LEVEL_MAPPING, (uintptr_t)module->start, (uintptr_t)module->end);
    config_image_unloaded(module);
}

void process_find_masked_variables(void) {
    for (struct shares **link = &settings.shares; *link;) {
        const struct shares *shares = *link;
        const struct image *image = &config.images[shares->image];
        uintptr_t alias = image->start ? load(image->bias + shares->slot) : 0;
        if (config_real(alias) == alias) {
            link = &(*link)->next;
            continue;
        }
        *link = shares->next;
        struct object pages = {.start = config_real(alias),
                               .end = config_real(alias) + shares->end - shares->start,
                               .holder = HOLDER(HOLDER_GLOBAL, fact_place(shares->image, 0)),
                               .base = config_real(alias) - shares->start,
                               .image = shares->image};
        layout_add(LEVEL_MAPPING, pages);
        add_named_variables(SOURCE_VARIABLE, pages, shares->start, shares->end);
    }
}

static struct source *source_of_variable(const char *text, size_t length) {
    struct source *found = NULL;
    EACH_SOURCE(source)
    if (source->kind == SOURCE_ENVIRONMENT && strlen(source->text) == length &&
        !strncmp(source->text, text, length) && (!found || source->is_public))
        found = source;
    return found;
}

static void add_variable(const char *text) {
    uint64_t name[LONGEST_NAME];
    size_t length = 0;
    for (; length < LONGEST_NAME && text[length] && text[length] != '='; length++)
        name[length] = (uint8_t)text[length];
    if (text[length] != '=' || !text[length + 1])
        return;
    const char *value = text + length + 1;
    struct object *object = layout_add(
        LEVEL_BLOCK, (struct object){.start = (uintptr_t)value,
                                     .end = (uintptr_t)value + strlen(value),
                                     .holder = holder_find(HOLDER_ENVIRONMENT, name, length),
                                     .source = source_of_variable(text, length)});
    add_secret(object);
    if (object->source && !object->source->is_public)
        values_add((const uint8_t *)value, strlen(value), object->source);
}

// The kernel puts the count of the arguments at the stack pointer, and two lists after it.
static void add_start_data(struct task *task, const uint64_t *stack) {
    const char *const *arguments = (const char *const *)stack + 1;
    const char *const *environment = arguments + stack[0] + 1;
    survive_keep_environment(environment);
    for (const char *const *variable = environment; *variable; variable++)
        add_variable(*variable);
    for (const char *const *argument = arguments; *argument; argument++)
        layout_add(LEVEL_BLOCK, (struct object){.start = (uintptr_t)*argument,
                                                .end = (uintptr_t)*argument + strlen(*argument) + 1,
                                                .holder = HOLDER(HOLDER_OTHER, OTHER_ARGUMENTS)});
    for (const char *const *text = arguments; *text || text < environment; text++)
        if (*text)
            values_search(task, (uintptr_t)*text, (uintptr_t)*text + strlen(*text));
}

void process_start_thread(struct task *task, uintptr_t stack_pointer) {
    static bool has_started;
    stack_start(task, stack_pointer);
    if (!has_started)
        add_start_data(task, (const uint64_t *)stack_pointer);
    has_started = true;
}

// The word after the thread pointer leads to a vector with each file's block.
void process_find_thread_locals(struct task *task) {
    dr_mcontext_t state = {.size = sizeof state, .flags = DR_MC_INTEGER | DR_MC_CONTROL};
    opnd_t segment = opnd_create_far_base_disp(DR_SEG_FS, DR_REG_NULL, DR_REG_NULL, 0, 0, OPSZ_8);
    uintptr_t pointer = (uintptr_t)opnd_compute_address(segment, &state);
    uintptr_t vector = pointer ? load(pointer + 8) : 0;
    if (!vector)
        return;
    task->knows_thread_locals = true;
    for (unsigned image = 1; image < config.image_count; image++) {
        const struct image_settings *known = &settings.images[image];
        if (!known->thread_local_size || task->thread_locals[image] || !config.images[image].start)
            continue;
        uintptr_t start = load(vector + VECTOR_ENTRY * known->thread_local_id);
        if (!start || start >= pointer) {
            task->knows_thread_locals = false;
            continue;
        }
        // The child of a `vfork` borrows its parent's.
        const struct object *present = layout_object(LEVEL_BLOCK, start);
        if (present && present->image == image)
            continue;
        struct object block = {.start = start,
                               .end = start + known->thread_local_size,
                               .holder = HOLDER(HOLDER_THREAD_LOCAL, fact_place(image, 0)),
                               .base = start,
                               .image = image};
        task->thread_locals[image] = start;
        layout_add(LEVEL_BLOCK, block);
        add_named_variables(SOURCE_THREAD_LOCAL, block, 0, UINT64_MAX);
    }
}

void process_forget_thread_locals(struct task *task) {
    for (unsigned image = 1; image < config.image_count; image++)
        task->thread_locals[image] = 0;
    task->knows_thread_locals = false;
}

void process_end_thread(struct task *task) {
    if (!task->code)
        return;
    while (task->top > task->stack)
        stack_pop(task);
    marks_release_frame(task->top);
    for (unsigned image = 1; image < config.image_count; image++) {
        uintptr_t start = task->thread_locals[image];
        if (start)
            layout_remove(LEVEL_BLOCK, start, start + 1);
    }
    process_forget_thread_locals(task);
    task->code = NULL;
}
