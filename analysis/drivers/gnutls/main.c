#include "driver.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct datum out[8];
uint8_t secret_bytes[128];

void look_at_results(void) {
    for (size_t i = 0; i < COUNT(out); i++)
        look(out[i].data, out[i].size);
    memset(out, 0, sizeof out);
}

bool start(void) {
    read_file("connection/bytes", secret_bytes, sizeof secret_bytes);
    return find_symbol("gnutls_init");
}

void *new_object(const char *function) {
    void *object;
    MUST((int)CALL(function, &object) >= 0);
    return object;
}

const char *path_of(const char *name, const char *form) {
    // Some calls take two.
    static char paths[2][64];
    bool is_public = !strncmp(form, "crt", strlen("crt"));
    snprintf(paths[is_public], sizeof *paths, "%s/%s.%s", is_public ? "public" : "connection", name,
             form);
    return paths[is_public];
}

bool is_prepared(const char *name, const char *form) {
    return access(path_of(name, form), F_OK) == 0;
}

struct datum read_datum(const char *path) {
    uint8_t *bytes = new_state();
    return (struct datum){bytes, read_file(path, bytes, LARGEST_FILE - 1)};
}

int main(int argc, char **argv) {
    static const struct step steps[] = {{"prepare", prepare},
                                        {"tls", run_tls},
                                        {"keys", run_keys},
                                        {"symmetric", run_symmetric},
                                        {"nettle", run_nettle}};
    MUST(load_library("libnettle.so.8"));
    load_library("libhogweed.so.6");
    load_library("libgnutls.so.30");
    return run_step(argc, argv, steps, COUNT(steps));
}
