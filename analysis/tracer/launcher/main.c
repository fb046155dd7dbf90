// What `{}` stands for in a workload: becomes the traced program, and keeps its process id.
//
// A script could not choose the program's `argv[0]`, and a shell would change its environment. The
// file `launch`, one folder up, holds fields that each end with a zero byte: DynamoRIO's path, its
// options, the file that it is to run, the input's path, and any arguments that go before the
// user's. The last are for a dynamic linker, and `argv[0]` is put after `--argv0` among them.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TRACER, OPTIONS, PROGRAM, INPUT, FIRST_ARGUMENT, MOST_FIELDS = 16, CANNOT_RUN = 126 };

static _Noreturn void fail(const char *path) {
    fprintf(stderr, "harden launcher: %s: %m\n", path);
    exit(CANNOT_RUN);
}

static int read_fields(const char *self, char **fields) {
    static char text[MOST_FIELDS * PATH_MAX];
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%.*s/../launch", (int)(strrchr(self, '/') - self), self);
    FILE *file = fopen(path, "re");
    if (!file)
        fail(path);
    char *end = text + fread(text, 1, sizeof text - 1, file);
    int count = 0;
    for (char *next = text; next < end && count < MOST_FIELDS; next += strlen(next) + 1)
        fields[count++] = next;
    if (count < FIRST_ARGUMENT)
        fail(path);
    return count;
}

int main(int argc, char **argv) {
    static char self[PATH_MAX];
    if (argc < 1 || readlink("/proc/self/exe", self, sizeof self - 1) <= 0)
        fail("/proc/self/exe");
    char *fields[MOST_FIELDS];
    int count = read_fields(self, fields);
    char *name = strcmp(argv[0], self) ? argv[0] : fields[INPUT];

    char *arguments[2 * MOST_FIELDS + argc];
    int used = 0;
    arguments[used++] = count > FIRST_ARGUMENT ? fields[PROGRAM] : name;
    for (int i = FIRST_ARGUMENT; i < count; i++) {
        arguments[used++] = fields[i];
        if (!strcmp(fields[i], "--argv0"))
            arguments[used++] = name;
    }
    memcpy(arguments + used, argv + 1, argc * sizeof *argv);
    setenv("DYNAMORIO_OPTIONS", fields[OPTIONS], 1);
    setenv("DYNAMORIO_EXE_PATH", fields[PROGRAM], 1);
    execv(fields[TRACER], arguments);
    fail(fields[TRACER]);
}
