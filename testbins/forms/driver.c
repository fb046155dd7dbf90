// Built with: cc @compile_flags.txt driver.c libforms.so
// `driver THREADS TRIALS CASE...` writes each case's dumps. It is also the model's workload.
#include "forms.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int prepare(void) {
    mkdir("connection", 0700);
    FILE *file = fopen("connection/key", "w");
    for (int i = 0; file && i < WINDOW; i++)
        fputc(i * 37, file);
    return !file || fclose(file);
}

static void *idle(void *unused) {
    pause();
    return unused;
}

static unsigned number_in(const char *word) {
    return strtoul(word, NULL, 10);
}

int main(int count, char **words) {
    if (count == 2 && !strcmp(words[1], "prepare"))
        return prepare();
    forms_load("connection/key");
    if (count < 3)
        return 0;
    pthread_t thread;
    if (number_in(words[1]) > 1 && pthread_create(&thread, NULL, idle, NULL))
        return 1;
    static struct machine result;
    for (int word = 3; word < count; word++) {
        unsigned number = number_in(words[word]);
        for (unsigned run = 0; run < number_in(words[2]) * MEMORIES; run++)
            if (forms_run(number, run % MEMORIES, (uint64_t)number << 32 | run, &result))
                fwrite(&result, sizeof result, 1, stdout);
        // After a crash, the length of the output tells which case it was.
        fflush(stdout);
    }
    return 0;
}
