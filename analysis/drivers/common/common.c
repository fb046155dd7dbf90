#include "common.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LONGEST_PATH = 128 };

__attribute__((weak)) void explain_failure(void) {
}

void failed(const char *call, const char *file, int line) {
    fprintf(stderr, "%s:%d: %s failed\n", file, line, call);
    explain_failure();
    exit(1);
}

void *made(const void *object, const char *call, const char *file, int line) {
    if (!object)
        failed(call, file, line);
    return (void *)object;
}

void look(const void *bytes, size_t size) {
    if (bytes && size)
        (void)*(const volatile char *)bytes;
}

void look_at_text(const char *text) {
    look(text, 1);
}

void write_file(const char *path, const void *bytes, size_t size) {
    char folder[LONGEST_PATH];
    snprintf(folder, sizeof folder, "%.*s", (int)strcspn(path, "/"), path);
    MUST(!strchr(path, '/') || mkdir(folder, S_IRWXU) == 0 || errno == EEXIST);
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, S_IRUSR | S_IWUSR);
    MUST(file >= 0 && write(file, bytes, size) == (ssize_t)size);
    close(file);
}

void write_random_file(const char *path, size_t size) {
    void *bytes = MADE(malloc(size));
    MUST(getrandom(bytes, size, 0) == (ssize_t)size);
    write_file(path, bytes, size);
    free(bytes);
}

size_t read_file(const char *path, void *bytes, size_t size) {
    int file = open(path, O_RDONLY);
    ssize_t count = file < 0 ? -1 : read(file, bytes, size);
    if (count < 0)
        failed(path, __FILE__, __LINE__);
    close(file);
    return count;
}

int run_step(int argc, char **argv, const struct step *steps, size_t count) {
    for (size_t i = 0; argc == 2 && i < count; i++) {
        if (!strcmp(argv[1], steps[i].name)) {
            steps[i].run();
            return 0;
        }
    }
    fputs("usage: driver prepare|WORKLOAD\n", stderr);
    return 2;
}

bool load_library(const char *soname) {
    // By path, since a search would also find the system's copy of another version.
    char path[LONGEST_PATH];
    snprintf(path, sizeof path, "lib/%s", soname);
    struct stat status;
    if (lstat(path, &status) || !S_ISREG(status.st_mode))
        return false;
    if (!dlopen(path, RTLD_LAZY | RTLD_GLOBAL))
        failed(dlerror(), __FILE__, __LINE__);
    return true;
}

void *find_symbol(const char *name) {
    return dlsym(RTLD_DEFAULT, name);
}

void *need_symbol(const char *name) {
    return made(find_symbol(name), name, __FILE__, __LINE__);
}
