#include "config.h"

#include "observer.h"
#include "store.h"

#include <string.h>

struct config config = {.image_count = 1};

static struct map functions;

const char *config_text(struct fields *fields) {
    const char *field = fields->next;
    if (field >= fields->end)
        fail("the configuration is cut short");
    fields->next += strlen(field) + 1;
    return field;
}

uint64_t config_number(struct fields *fields) {
    uint64_t result = 0;
    for (const char *digit = config_text(fields); *digit; digit++)
        result = result * 10 + (uint64_t)(*digit - '0');
    return result;
}

static void copy_path(char to[MAXIMUM_PATH], const char *from) {
    size_t size = strlen(from) + 1;
    if (size > MAXIMUM_PATH)
        fail("a path is too long; use shorter folder names");
    memcpy(to, from, size);
}

static unsigned claim(unsigned *count, unsigned most) {
    if (*count == most)
        fail("too many images, hooks or secret files");
    return (*count)++;
}

static void read_value(struct fields *fields, struct value *value) {
    value->source = config_number(fields);
    value->form = config_number(fields);
    value->number = config_number(fields);
    value->plus = (int32_t)config_number(fields);
}

static void read_hook(struct fields *fields, struct hook *hook) {
    hook->image = config_number(fields);
    hook->offset = config_number(fields);
    hook->action = config_number(fields);
    read_value(fields, &hook->pointer);
    read_value(fields, &hook->length);
    read_value(fields, &hook->extra);
    hook->expected = config_number(fields);
    hook->except_from = config_number(fields);
}

static void read_entry(struct fields *fields) {
    const char *kind = config_text(fields);
    if (!strcmp(kind, "output")) {
        copy_path(config.output, config_text(fields));
    } else if (!strcmp(kind, "secret-files")) {
        unsigned index = claim(&config.secret_file_count, MOST_SECRET_FILES);
        config.secret_files[index].tags = config_number(fields);
        copy_path(config.secret_files[index].prefix, config_text(fields));
    } else if (!strcmp(kind, "shortest-secret")) {
        config.shortest_secret = config_number(fields);
    } else if (!strcmp(kind, "function")) {
        uint64_t image = config_number(fields);
        *map_at(&functions, image << 48 | config_number(fields)) = 1;
    } else if (!strcmp(kind, "image")) {
        struct image *image = &config.images[claim(&config.image_count, MOST_IMAGES)];
        image->role = config_number(fields);
        copy_path(image->path, config_text(fields));
    } else if (!strcmp(kind, "hook")) {
        read_hook(fields, &config.hooks[claim(&config.hook_count, MOST_HOOKS)]);
    } else if (!strcmp(kind, "wrapper")) {
        struct range *range = &config.wrappers[claim(&config.wrapper_count, MOST_RANGES)];
        range->image = config_number(fields);
        range->start = config_number(fields);
        range->end = config_number(fields);
    } else if (!observer_configure(kind, fields)) {
        fail("the configuration has an unknown entry");
    }
}

void config_parse(const char *bytes, size_t size) {
    for (struct fields fields = {bytes, bytes + size}; fields.next < fields.end;)
        read_entry(&fields);
}

void config_read(const char *path) {
    file_t file = dr_open_file(path, DR_FILE_READ);
    uint64 size;
    if (file == INVALID_FILE || !dr_file_size(file, &size))
        fail("cannot open the configuration");
    char *bytes = store_take(size + 1);
    if (dr_read_file(file, bytes, size) != (ssize_t)size)
        fail("cannot read the configuration");
    dr_close_file(file);
    config_parse(bytes, size);
}

static struct image *image_of(const module_data_t *module) {
    const char *path = module->full_path ? module->full_path : "";
    for (unsigned i = 1; i < config.image_count; i++)
        if (!strcmp(config.images[i].path, path))
            return &config.images[i];
    struct image *image = &config.images[claim(&config.image_count, MOST_IMAGES)];
    copy_path(image->path, path);
    // Only the vDSO has no file, and it serves the C library.
    image->role = path[0] == '/' ? ROLE_PROGRAM : ROLE_SYSTEM;
    return image;
}

void config_image_loaded(const module_data_t *module) {
    struct image *image = image_of(module);
    image->start = (uintptr_t)module->start;
    image->end = (uintptr_t)module->end;
    image->bias = (uintptr_t)(module->start - module->preferred_base);
}

void config_image_unloaded(const module_data_t *module) {
    struct image *image = image_of(module);
    image->start = image->end = 0;
}

unsigned config_image_at(uintptr_t address) {
    for (unsigned i = 1; i < config.image_count; i++)
        if (address >= config.images[i].start && address < config.images[i].end)
            return i;
    return 0;
}

bool config_is_wrapper(unsigned image, uint64_t offset) {
    for (unsigned i = 0; i < config.wrapper_count; i++) {
        const struct range *range = &config.wrappers[i];
        if (range->image == image && offset >= range->start && offset < range->end)
            return true;
    }
    return false;
}

bool config_is_function(unsigned image, uint64_t offset) {
    return map_has(&functions, (uint64_t)image << 48 | offset);
}

uint8_t config_file_tags(const char *path) {
    for (unsigned i = 0; i < config.secret_file_count; i++) {
        const struct secret_files *files = &config.secret_files[i];
        if (!strncmp(path, files->prefix, strlen(files->prefix)))
            return files->tags;
    }
    return 0;
}

bool config_has_hook(unsigned image, uint64_t offset) {
    for (unsigned i = 0; i < config.hook_count; i++)
        if (config_hook_is_at(&config.hooks[i], image, offset))
            return true;
    return false;
}

bool config_load(uintptr_t address, size_t size, uint64_t *value) {
    uintptr_t real = config_real(address);
    uint64_t mask = *value = 0;
    bool is_read =
        dr_safe_read((void *)real, size, value, NULL) &&
        (real == address || dr_safe_read((void *)(real + MASK_DISTANCE), size, &mask, NULL));
    *value ^= mask;
    return is_read;
}

size_t config_text_length(uintptr_t address) {
    size_t length = 0;
    uint64_t byte;
    while (length < LARGEST_OUTPUT && config_load(address + length, 1, &byte) && byte)
        length++;
    return length;
}

static uint64_t evaluate_term(const struct value *value, const uint64_t *arguments,
                              uint64_t result) {
    uint64_t number = value->source == FROM_ARGUMENT ? arguments[value->number % ARGUMENTS]
                      : value->source == FROM_RESULT ? result
                                                     : value->number;
    if (value->form == AS_IS)
        return number;
    if (value->form == AS_INT)
        return (uint32_t)number;
    if (value->form == TEXT_LENGTH)
        return config_text_length(number);
    uint64_t loaded;
    config_load(number, value->form == LOAD_32 ? 4 : 8, &loaded);
    return loaded;
}

uint64_t config_evaluate(const struct value *value, const uint64_t *arguments, uint64_t result) {
    return evaluate_term(value, arguments, result) + value->plus;
}
