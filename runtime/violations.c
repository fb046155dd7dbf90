// Reports a forbidden access: in one line before the process ends, or as a record in the log.
#include "faults.h"
#include "heap.h"
#include "own.h"
#include "places.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <unwind.h>

enum { MOST_RECORDS = 4096, LONGEST_NAME = 48, RECORD_SIZE = 3200, LOWEST_DESCRIPTOR = 100 };

static const char *const domain_names[DOMAINS] = {"connection", "long-term"};

static struct {
    char path[PATH_MAX];
    int file;
    struct stat identity;
    uint64_t recorded[MOST_RECORDS]; // Hashes of the call chains; 0 where free.
} log_file;

// A server may write its title over the original.
static char program_name[LONGEST_NAME + 1];

struct location {
    const char *file;
    uintptr_t offset;
    bool is_input;
};

static struct location locate(uintptr_t address) {
    address = origin_of(address);
    unsigned library = library_at(address);
    if (library)
        return (struct location){.file = sealed.images[library].soname,
                                 .offset = address - sealed.biases[library]};
    unsigned input = sealed.tables->image_count;
    Dl_info info;
    struct link_map *image = NULL;
    if (!dladdr1((void *)address, &info, (void **)&image, RTLD_DL_LINKMAP))
        return (struct location){.file = "unknown code", .offset = address};
    const char *slash = strrchr(info.dli_fname, '/');
    const char *name = slash ? slash + 1 : info.dli_fname;
    return (struct location){.file = image->l_name && *image->l_name ? name : program_name,
                             .offset = address - image->l_addr,
                             .is_input =
                                 address - sealed.biases[input] < sealed.images[input].size};
}

static struct location locate_site(uint32_t site) {
    unsigned own = sealed.tables->image_count + sealed.own->file_count;
    while (own-- > sealed.tables->image_count)
        if (site >= own_file(own)->first_place)
            return (struct location){.file = sealed.own_names + own_file(own)->name,
                                     .offset = site - own_file(own)->first_place};
    unsigned image = 1;
    while (image + 1 < sealed.tables->image_count && site >= sealed.images[image + 1].first_place)
        image++;
    return (struct location){.file = sealed.images[image].soname,
                             .offset = site - sealed.images[image].first_place};
}

static const char *memory_of(const struct fault *fault) {
    return is_on_protected_stack(fault->address) ? "stack"
           : heap_holds((void *)fault->address)  ? "heap"
                                                 : "globals";
}

// The log's `memory` counts these as globals.
static bool is_in_mapping(const struct fault *fault) {
    return !heap_holds((void *)fault->address) &&
           (page_kind_at(fault->address) != PAGE_OTHER || !is_protected(fault->address));
}

void name_code(uintptr_t address, char name[CODE_NAME_SIZE]) {
    struct location at = locate(address);
    snprintf(name, CODE_NAME_SIZE, "%s+%#lx", at.file, at.offset);
}

static void describe(const struct fault *fault, char *text, size_t size) {
    char at[CODE_NAME_SIZE];
    name_code(fault->calls[0], at);
    snprintf(text, size, "the instruction at %s %s %#lx in the %s of domain '%s' (%s secrets)", at,
             fault->wrote ? "wrote to" : "read", fault->address,
             is_in_mapping(fault) ? "mappings" : memory_of(fault), sealed.tables->domain,
             domain_names[fault->domain]);
}

// A helper or a stand-in works for an instruction of masked code, so that one is named instead.
static const struct fault *blame_masked_code(const struct fault *fault, struct fault *blamed) {
    if (!IS_MASKED || !is_within(sealed.own_code.start, sealed.own_code.size, fault->calls[0]))
        return fault;
    *blamed = *fault;
    if (!sealed.log_name)
        violation_find_calls(blamed);
    if (blamed->call_count < 2 || origin_of(blamed->calls[1]) == blamed->calls[1])
        return fault;
    memmove(blamed->calls, blamed->calls + 1, --blamed->call_count * sizeof *blamed->calls);
    blamed->calls[0]--;
    return blamed;
}

void violation_stop(const struct fault *fault) {
    struct fault blamed;
    fault = blame_masked_code(fault, &blamed);
    char text[512];
    describe(fault, text, sizeof text);
    stop_running("violation: %s", text);
}

#ifdef MASKED
void violation_stop_masked(uintptr_t instruction, const char *obstacle) {
    char at[CODE_NAME_SIZE];
    name_code(instruction, at);
    stop_running("the instruction at %s has no masked copy and touched masked memory, but %s; "
                 "harden the program without --mask",
                 at, obstacle);
}
#endif

struct search {
    struct fault *fault;
    bool reached_fault;
};

static _Unwind_Reason_Code add_call(struct _Unwind_Context *context, void *argument) {
    struct search *search = argument;
    struct fault *fault = search->fault;
    int interrupted;
    uintptr_t address = _Unwind_GetIPInfo(context, &interrupted);
    if (address == (uintptr_t)admitted_return)
        address = thread.diverted_return;
    if (search->reached_fault && address &&
        !is_within(sealed.own_code.start, sealed.own_code.size, address))
        fault->calls[fault->call_count++] = address;
    search->reached_fault |= interrupted && address == fault->calls[0];
    return fault->call_count == MOST_CALLS ? _URC_END_OF_STACK : _URC_NO_REASON;
}

void violation_find_calls(struct fault *fault) {
    _Unwind_Backtrace(add_call, &(struct search){.fault = fault});
}

// Once the table is full, nothing is new.
static bool is_new(const struct fault *fault) {
    uint64_t hash = fault->domain + 1;
    for (unsigned i = 0; i < fault->call_count; i++)
        hash = (hash ^ fault->calls[i]) * 0x9e3779b97f4a7c15 | 1;
    for (unsigned i = 0; i < MOST_RECORDS; i++) {
        uint64_t found = 0;
        if (__atomic_compare_exchange_n(&log_file.recorded[((hash >> 32) + i) % MOST_RECORDS],
                                        &found, hash, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            return true;
        if (found == hash)
            return false;
    }
    static bool said;
    if (!__atomic_test_and_set(&said, __ATOMIC_RELAXED))
        say("%d violations are logged, and further ones will not be", MOST_RECORDS);
    return false;
}

struct record {
    char text[RECORD_SIZE];
    size_t length;
};

static __attribute__((format(printf, 2, 3))) void append(struct record *record, const char *format,
                                                         ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(record->text + record->length, RECORD_SIZE - record->length, format, arguments);
    va_end(arguments);
    record->length += strlen(record->text + record->length);
}

// The input has no name, since it may have been renamed.
static void append_location(struct record *record, struct location at) {
    char name[LONGEST_NAME + 1] = {0};
    for (size_t i = 0; i < LONGEST_NAME && at.file[i] && !at.is_input; i++)
        name[i] =
            at.file[i] < ' ' || at.file[i] > '~' || strchr("\"\\", at.file[i]) ? '?' : at.file[i];
    append(record, "[\"%s\",%lu]", name, at.offset);
}

static void append_calls(struct record *record, const struct fault *fault) {
    append(record, "\"calls\":[");
    for (unsigned i = 0; i < fault->call_count; i++) {
        append_location(record, locate(fault->calls[i]));
        append(record, i + 1 < fault->call_count ? "," : "]}\n");
    }
}

static void compose(struct record *record, const struct fault *fault, bool admitted) {
    append(record,
           "{\"kind\":\"harden-violation\",\"schema\":1,\"sources\":\"%s\",\"domain\":\"%s\","
           "\"wrote\":%s,\"admitted\":%s,\"memory\":\"%s\",\"mapping\":%s,\"object\":",
           sealed.tables->sources, domain_names[fault->domain], fault->wrote ? "true" : "false",
           admitted ? "true" : "false", memory_of(fault), is_in_mapping(fault) ? "true" : "false");
    if (fault->site) {
        append(record, "{\"size\":%zu,\"offset\":%zu,\"site\":", fault->object_size, fault->offset);
        append_location(record, locate_site(fault->site));
    }
    append(record, fault->site ? "}," : "null,");
    append_calls(record, fault);
}

static int open_log(void) {
    return open(log_file.path, O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
}

// The program may have closed the descriptor, and used its number for something else.
static bool is_still_open(void) {
    struct stat now;
    return KERNEL(fstat, log_file.file, &now) == 0 && now.st_dev == log_file.identity.st_dev &&
           now.st_ino == log_file.identity.st_ino;
}

// One write to a file opened for appending does not mix with those of other threads or processes.
static bool write_record(const struct record *record) {
    bool kept_open = is_still_open();
    int file = kept_open ? log_file.file : open_log();
    bool written = KERNEL(write, file, record->text, record->length) == (ssize_t)record->length;
    if (!kept_open && file >= 0)
        close(file);
    return written || KERNEL(write, STDERR_FILENO, record->text, record->length) >= 0;
}

void violation_log(const struct fault *fault, bool admitted) {
    struct fault blamed;
    fault = blame_masked_code(fault, &blamed);
    if (!is_new(fault))
        return;
    struct record record = {0};
    compose(&record, fault, admitted);
    if (write_record(&record) && !admitted) {
        describe(fault, record.text, sizeof record.text);
        say("allowed and logged: %s", record.text);
    }
}

static void log_other(const struct fault *fault, const char *kind, const char *field,
                      const char *value, const char *description) {
    if (!is_new(fault))
        return;
    struct record record = {0};
    append(&record,
           "{\"kind\":\"harden-violation-of-%s\",\"schema\":1,\"sources\":\"%s\",\"wrote\":%s,"
           "\"%s\":\"%s\",",
           kind, sealed.tables->sources, fault->wrote ? "true" : "false", field, value);
    append_calls(&record, fault);
    if (write_record(&record))
        say("allowed and logged: %s", description);
}

void violation_log_loan(const struct fault *fault, const char *memory, const char *description) {
    log_other(fault, "sandbox", "memory", memory, description);
}

void violation_log_heap(const struct fault *fault, const char *kind, const char *description) {
    log_other(fault, "heap", "error", kind, description);
}

// A server may lose the right to open the file, or change its root, before the first violation.
void log_start(void) {
    snprintf(program_name, sizeof program_name, "%s", program_invocation_short_name);
    if (!sealed.log_name)
        return;
    Dl_info own;
    char folder[PATH_MAX] = "";
    if (sealed.log_name[0] != '/' && dladdr(&log_file, &own) && realpath(own.dli_fname, folder))
        strrchr(folder, '/')[1] = '\0';
    snprintf(log_file.path, sizeof log_file.path, "%s%s", folder, sealed.log_name);
    int file = open_log();
    if (file < 0) {
        say("%s: cannot open the log of violations (%s); they will go to standard error",
            log_file.path, strerror(errno));
        log_file.file = -1;
        return;
    }
    // Programs count on which low numbers are free.
    log_file.file = fcntl(file, F_DUPFD_CLOEXEC, LOWEST_DESCRIPTOR);
    fstat(file, &log_file.identity);
    // With this, a clean run leaves a log too.
    if (!log_file.identity.st_size)
        dprintf(file, "{\"kind\":\"harden-violations\",\"schema\":1}\n");
    close(file);
}
