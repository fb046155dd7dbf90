#include "files.h"

#include "../leaks/key_files.h"
#include "../store.h"
#include "../system.h"

#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

enum { LONGEST_PATH = 4096, MEMORY_DEVICES = 1, RANDOM = 8, UNBLOCKED_RANDOM = 9 };

// An inode's number is used again as soon as its file is gone, but not with the same time of birth.
struct identity {
    uint64_t numbers[3];
    unsigned type;
    bool is_random;
};

static file_t processes;
static char root[LONGEST_PATH], next_root[LONGEST_PATH];
static struct identity standard_input, program;
static bool has_globs;

static struct identity identify(int folder, const char *path) {
    struct statx status = {0};
    if (SYSTEM_CALL(statx, folder, path, AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME, &status))
        return (struct identity){0};
    uint64_t birth = status.stx_btime.tv_sec * 1000000000ULL + status.stx_btime.tv_nsec;
    return (struct identity){
        .numbers = {(uint64_t)status.stx_dev_major << 32 | status.stx_dev_minor, status.stx_ino,
                    status.stx_mask & STATX_BTIME ? birth : 0},
        .type = status.stx_mode & S_IFMT,
        .is_random =
            S_ISCHR(status.stx_mode) && status.stx_rdev_major == MEMORY_DEVICES &&
            (status.stx_rdev_minor == RANDOM || status.stx_rdev_minor == UNBLOCKED_RANDOM)};
}

static bool is_same(const struct identity *identity, const uint64_t *numbers) {
    return identity->type && !memcmp(identity->numbers, numbers, sizeof identity->numbers);
}

void files_start(void) {
    processes = dr_open_file("/proc", DR_FILE_READ);
    standard_input = identify(0, "");
    program = identify(AT_FDCWD, config.images[1].path);
    EACH_SOURCE(source)
    has_globs |= source->kind == SOURCE_GLOB;
}

// As harden would name it, from outside any changed root. Returns the length.
static size_t path_of(int file, char path[2 * LONGEST_PATH]) {
    char link[64] = "thread-self/cwd";
    if (file != AT_FDCWD)
        dr_snprintf(link, sizeof link, "thread-self/fd/%d", file);
    size_t length = strlen(root);
    memcpy(path, root, length);
    long added = SYSTEM_CALL(readlinkat, processes, link, path + length, LONGEST_PATH - 1);
    length += added > 0 ? added : 0;
    length -= length && path[length - 1] == '/';
    path[length] = 0;
    return length;
}

// Returns what follows the class at `pattern` if `letter` is in it, and otherwise NULL.
static const char *match_class(const char *pattern, char letter) {
    bool is_negated = *pattern == '!' || *pattern == '^';
    bool is_in = false;
    pattern += is_negated;
    for (const char *first = pattern; *pattern && (*pattern != ']' || pattern == first);) {
        bool is_range = pattern[1] == '-' && pattern[2] && pattern[2] != ']';
        is_in |= letter >= pattern[0] && letter <= pattern[is_range ? 2 : 0];
        pattern += is_range ? 3 : 1;
    }
    return *pattern && is_in != is_negated ? pattern + 1 : NULL;
}

// As in the shell, and `**` also matches slashes.
static bool matches(const char *pattern, const char *path) {
    for (; pattern && *pattern != '*'; path++) {
        if (!*pattern || !*path)
            return !*pattern && !*path;
        if (*pattern == '?' || *pattern == '[') {
            if (*path == '/')
                return false;
            pattern = *pattern == '?' ? pattern + 1 : match_class(pattern + 1, *path);
            continue;
        }
        pattern = *pattern == *path ? pattern + 1 : NULL;
    }
    if (!pattern)
        return false;
    bool is_deep = pattern[1] == '*';
    if (is_deep && pattern[2] == '/' && matches(pattern + 3, path))
        return true;
    while (!matches(pattern + 1 + is_deep, path))
        if (!*path || (*path++ == '/' && !is_deep))
            return false;
    return true;
}

static struct source *find_source(int file, bool note_read) {
    static char path[2 * LONGEST_PATH];
    struct identity identity = identify(file, "");
    path[0] = 0;
    if (has_globs && identity.type != S_IFSOCK)
        path_of(file, path);
    struct source *found = NULL;
    EACH_SOURCE(source) {
        if (!((source->kind == SOURCE_GLOB && matches(source->text, path)) ||
              (source->kind == SOURCE_FILE && is_same(&identity, source->numbers)) ||
              (source->kind == SOURCE_INPUT && is_same(&identity, standard_input.numbers)) ||
              (source->kind == SOURCE_KEY_FILES && identity.type == S_IFREG &&
               key_files_holds_key(file)) ||
              (source->kind == SOURCE_RANDOM && identity.is_random)))
            continue;
        if (note_read)
            source_was_read(source);
        if (!found || source->is_public)
            found = source;
    }
    return found;
}

struct source *files_source(int file) {
    return find_source(file, false);
}

void files_were_read(int file) {
    find_source(file, true);
}

struct source *files_random_source(void) {
    struct source *found = NULL;
    EACH_SOURCE(source)
    if (source->kind == SOURCE_RANDOM && (!found || source->is_public))
        found = source;
    return found;
}

enum destination files_destination(int file) {
    unsigned type = identify(file, "").type;
    if (type == S_IFSOCK) {
        int family = AF_UNIX;
        socklen_t size = sizeof family;
        SYSTEM_CALL(getsockopt, file, SOL_SOCKET, SO_DOMAIN, &family, &size);
        if (family != AF_UNIX)
            return TO_NETWORK;
    }
    if (file == 1 || file == 2)
        return file == 1 ? TO_STANDARD_OUTPUT : TO_STANDARD_ERROR;
    if (type == S_IFSOCK || type == S_IFIFO)
        return type == S_IFSOCK ? TO_LOCAL_SOCKET : TO_PIPE;
    return type == S_IFREG ? TO_FILE : TO_DEVICE;
}

static bool read_path(uintptr_t address, char path[LONGEST_PATH]) {
    size_t length = config_text_length(address);
    return length < LONGEST_PATH && dr_safe_read((void *)address, length + 1, path, NULL);
}

void files_opened(int file, int folder, uintptr_t address) {
    static char given[LONGEST_PATH], path[3 * LONGEST_PATH];
    if (!has_globs || !read_path(address, given))
        return;
    const char *rest = given;
    size_t length = strlen(root);
    memcpy(path, root, length + 1);
    if (*rest != '/') {
        length = path_of(folder, path);
        path[length++] = '/';
        rest += rest[0] == '.' && rest[1] == '/' ? 2 : 0;
    }
    memcpy(path + length, rest, strlen(rest) + 1);
    EACH_SOURCE(source) {
        if (source->kind != SOURCE_GLOB || !matches(source->text, path))
            continue;
        const struct source *known = files_source(file);
        if (known && known->number == source->number)
            continue;
        struct source *named = store_take(sizeof *named);
        *named = *source;
        named->kind = SOURCE_FILE;
        memcpy(named->numbers, identify(file, "").numbers, sizeof named->numbers);
        named->next = settings.sources;
        settings.sources = named;
    }
}

void files_prepare_root(uintptr_t address) {
    static char path[2 * LONGEST_PATH];
    long folder = SYSTEM_CALL(open, address, O_PATH);
    size_t length = path_of((int)folder, path);
    SYSTEM_CALL(close, folder);
    if (length < LONGEST_PATH)
        memcpy(next_root, path, length + 1);
}

void files_change_root(void) {
    memcpy(root, next_root, sizeof root);
}

bool files_is_program(int folder, const char *path) {
    // To the kernel, the running program is DynamoRIO.
    struct identity named = identify(folder, path);
    struct identity running = identify(processes, "self/exe");
    return is_same(&named, program.numbers) || is_same(&named, running.numbers);
}
