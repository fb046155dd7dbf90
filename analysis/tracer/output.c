// A line per fact: a word, then decimal numbers. It holds places and tags, never data.
#include "output.h"

#include "instrument.h"
#include "kernel.h"
#include "objects.h"

#include <stdarg.h>

enum { LONGEST_LINE = 256 };

static file_t file;
static char buffer[1 << 16];
static size_t buffered;

static void flush(void) {
    if (dr_write_file(file, buffer, buffered) != (ssize_t)buffered)
        fail("cannot write the trace; free some disk space");
    buffered = 0;
}

static void line(const char *format, ...) {
    if (sizeof buffer - buffered < LONGEST_LINE)
        flush();
    va_list arguments;
    va_start(arguments, format);
    buffered += dr_vsnprintf(buffer + buffered, LONGEST_LINE, format, arguments);
    va_end(arguments);
}

static void write_instructions(void) {
    for (struct block *block = instrument_blocks; block; block = block->next) {
        for (unsigned i = 0; i < block->instruction_count; i++)
            block->instructions[i]->runs += block->runs;
        block->runs = 0;
    }
    for (uint32_t id = 1; id < instrument_instruction_count; id++) {
        const struct instruction *at = &instrument_instructions[id];
        line("instruction %u %llu %u %llu %u %u %u %u\n", at->image, at->offset, at->length,
             at->runs, at->starts_block, at->loaded, at->stored, at->frame);
    }
}

static void write_allocations(void) {
    for (uint32_t id = 1; id < objects.chain_count; id++)
        line("chain %u %u\n", objects.chains[id].call->id, objects.chains[id].parent);
    for (uint32_t id = 1; id < objects.context_count; id++) {
        const struct context *context = &objects.contexts[id];
        line("context %u %u %u %llu %u %u %u %u %u %u %u %u\n", context->chain, context->site,
             context->node, context->count, context->tags, context->longest_run,
             context->owner_depth, context->in_system, context->handed_out, context->received,
             context->wiped, context->long_term);
    }
}

static void write_calls(void) {
    for (uint32_t id = 1; id < calls.count; id++) {
        const struct node *node = &calls.nodes[id];
        line("node %u %u %u %llu %llu %llu %u %u %u\n", node->parent, node->branch, node->function,
             node->calls, node->accesses, node->secret_accesses, node->holds_long_term,
             node->reaches_up, node->calls_program);
    }
    // Most touches are of objects whose site never made a secret one, and are of no interest.
    struct map secret_sites = {0};
    for (uint32_t id = 1; id < objects.context_count; id++)
        if (objects.contexts[id].tags & DIRECT_TAGS)
            map_at(&secret_sites, objects.contexts[id].site);
    for (size_t i = 0; i < calls.touches.capacity; i++) {
        uint64_t key = calls.touches.entries[i].key;
        if (key && map_has(&secret_sites, objects.contexts[(uint32_t)key].site))
            line("touch %u %u\n", (uint32_t)(key >> 32), (uint32_t)key);
    }
}

// Each key is two numbers, split at `bit`.
static void write_map(const char *word, const struct map *map, unsigned bit) {
    for (size_t i = 0; i < map->capacity; i++) {
        const struct map_entry *entry = &map->entries[i];
        if (entry->key)
            line("%s %llu %llu %llu\n", word, entry->key >> bit, entry->key & ((1ULL << bit) - 1),
                 entry->value);
    }
}

void output_write(void) {
    char path[MAXIMUM_PATH + 64];
    // A process that calls exec keeps its id, so the time tells its traces apart.
    dr_snprintf(path, sizeof path, "%s/%d-%llu", config.output, dr_get_process_id(),
                dr_get_microseconds());
    file = dr_open_file(path, DR_FILE_WRITE_REQUIRE_NEW);
    if (file == INVALID_FILE)
        fail("cannot create the trace file");
    objects_finish();
    write_instructions();
    write_allocations();
    write_calls();
    write_map("access", &objects.accesses, 32);
    write_map("field", &objects.fields, 32);
    write_map("secret-global", &objects.secret_globals, 48);
    write_map("touched-global", &objects.touched_globals, 48);
    line("end %llu\n", kernel_tagged_output);
    flush();
    dr_close_file(file);
}
