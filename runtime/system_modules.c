// Gives a program the bundled copy of a module when it asks `dlopen` for the stock one.
#include "system_entries.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static const char *name_of(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

// Replaces the last part of `path`. Gives an empty result if that would be too long.
static char *beside(char result[PATH_MAX], const char *path, const char *name) {
    if (snprintf(result, PATH_MAX, "%.*s%s", (int)(name_of(path) - path), path, name) >= PATH_MAX)
        *result = '\0';
    return result;
}

static bool is_same_file(const char *one, const char *other) {
    struct stat first;
    struct stat second;
    return stat(one, &first) == 0 && stat(other, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

// The stock file need not be installed any more.
static bool asks_for(const char *path, const char *stock) {
    bool has_its_name = !strcmp(name_of(path), name_of(stock));
    if (name_of(path) == path)
        return has_its_name;
    char folders[2][PATH_MAX];
    return !strcmp(path, stock) || is_same_file(path, stock) ||
           (has_its_name &&
            is_same_file(beside(folders[0], path, "."), beside(folders[1], stock, ".")));
}

static const char *with_origin(char result[PATH_MAX], const char *path, const void *caller) {
    bool has_origin = !strncmp(path, "$ORIGIN/", strlen("$ORIGIN/")) ||
                      !strncmp(path, "${ORIGIN}/", strlen("${ORIGIN}/"));
    Dl_info info;
    struct link_map *file;
    char program[PATH_MAX];
    if (!has_origin || !dladdr1(caller, &info, (void **)&file, RTLD_DL_LINKMAP))
        return path;
    const char *own = *file->l_name ? file->l_name : realpath("/proc/self/exe", program);
    return own ? beside(result, own, strchr(path, '/') + 1) : path;
}

static void *open_bundled(const char *name, int flags) {
    Dl_info runtime;
    dladdr(&sealed, &runtime);
    char path[PATH_MAX];
    void *module = NEXT(dlopen)(beside(path, runtime.dli_fname, name), flags);
    if (module)
        images_link_modules();
    return module;
}

// Kept apart, so that a program without such modules needs no more stack than before.
__attribute__((noinline)) static const char *bundled_name(const char *path, const void *caller) {
    char expanded[PATH_MAX];
    path = with_origin(expanded, path, caller);
    const char *stock;
    const char *name;
    for (unsigned number = 0; images_module(number, &stock, &name); number++)
        if (asks_for(path, stock))
            return name;
    return NULL;
}

struct route modules_route(const char *path, const void *caller) {
    int error = errno;
    const char *stock;
    const char *name;
    name = path && images_module(0, &stock, &name) ? bundled_name(path, caller) : NULL;
    errno = error;
    return name ? (struct route){open_bundled, name} : (struct route){NEXT(dlopen), path};
}
