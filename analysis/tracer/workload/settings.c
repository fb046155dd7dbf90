#include "settings.h"

#include "../observer.h"
#include "../store.h"
#include "facts.h"

#include <string.h>

struct settings settings;

static struct source *add_source(struct source **list) {
    struct source *source = store_take(sizeof *source);
    source->next = *list;
    return *list = source;
}

static void read_source(struct fields *fields) {
    struct source *source = add_source(&settings.sources);
    source->kind = config_number(fields);
    source->is_public = config_number(fields);
    source->number = config_number(fields);
    for (int i = 0; i < 3; i++)
        source->numbers[i] = config_number(fields);
    source->text = config_text(fields);
    settings.follows_values |= source->kind == SOURCE_VALUE || source->kind == SOURCE_ENVIRONMENT;
    settings.names_memory |= source->kind == SOURCE_VARIABLE ||
                             source->kind == SOURCE_THREAD_LOCAL ||
                             source->kind == SOURCE_ENVIRONMENT;
}

static void read_span(struct fields *fields, struct span **list) {
    struct span *span = store_take(sizeof *span);
    span->start = config_number(fields);
    span->end = config_number(fields);
    span->next = *list;
    *list = span;
}

static void read_shares(struct fields *fields) {
    struct shares *shares = store_take(sizeof *shares);
    shares->image = config_number(fields) % MOST_IMAGES;
    shares->start = config_number(fields);
    shares->end = config_number(fields);
    shares->slot = config_number(fields);
    shares->next = settings.shares;
    settings.shares = shares;
}

static struct image_settings *read_image(struct fields *fields) {
    return &settings.images[config_number(fields) % MOST_IMAGES];
}

bool observer_configure(const char *kind, struct fields *fields) {
    if (!strcmp(kind, "source")) {
        read_source(fields);
    } else if (!strcmp(kind, "stubs")) {
        read_span(fields, &read_image(fields)->stubs);
    } else if (!strcmp(kind, "picked")) {
        read_span(fields, &read_image(fields)->picked);
    } else if (!strcmp(kind, "copies")) {
        struct image_settings *image = read_image(fields);
        read_span(fields, &image->copies);
        image->origins = config_number(fields);
        image->origin_count = config_number(fields);
        settings.is_masked = true;
    } else if (!strcmp(kind, "shares")) {
        read_shares(fields);
    } else if (!strcmp(kind, "leaks")) {
        settings.checks_leaks = true;
        settings.runtime = config_number(fields);
        settings.own_call = config_number(fields);
    } else if (!strcmp(kind, "side")) {
        struct image_settings *image = read_image(fields);
        image->side = config_number(fields);
    } else if (!strcmp(kind, "static")) {
        read_image(fields)->is_static = true;
    } else if (!strcmp(kind, "thread-local")) {
        struct image_settings *image = read_image(fields);
        image->thread_local_id = config_number(fields);
        image->thread_local_size = config_number(fields);
    } else if (!strcmp(kind, "system-name")) {
        add_source(&settings.system_names)->text = config_text(fields);
    } else if (!strcmp(kind, "launcher")) {
        settings.launcher = config_text(fields);
    } else {
        return false;
    }
    return true;
}

bool spans_hold(const struct span *spans, uint64_t offset) {
    while (spans && (offset < spans->start || offset >= spans->end))
        spans = spans->next;
    return spans;
}

void source_was_read(struct source *source) {
    if (!source || source->was_read)
        return;
    source->was_read = true;
    FACT(FACT_READ, source->number);
}
