// Built with: cc @compile_flags.txt login.c -lcrypt
// `login USERS` reads lines of NAME:PASSWORD, and checks each against the file of NAME:HASH lines.
// With `-r` first it uses crypt_r. Stock, it leaves the password and the hash's state readable.
#include <crypt.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum { LONGEST_LINE = 512 };

static bool find_hash(const char *path, const char *name, char hash[LONGEST_LINE]) {
    FILE *users = fopen(path, "r");
    char line[LONGEST_LINE];
    bool found = false;
    while (users && !found && fgets(line, sizeof line, users)) {
        char *rest = line;
        found = !strcmp(strsep(&rest, ":"), name) && rest;
        if (found)
            snprintf(hash, LONGEST_LINE, "%s", strsep(&rest, "\n"));
    }
    if (users)
        fclose(users);
    return found;
}

static __attribute__((noinline)) bool matches_reentrant(const char *password, const char *hash) {
    struct crypt_data data = {0};
    const char *result = crypt_r(password, hash, &data);
    return result && !strcmp(result, hash);
}

static bool matches(const char *password, const char *hash) {
    const char *result = crypt(password, hash);
    return result && !strcmp(result, hash);
}

int main(int count, char **words) {
    bool reentrant = count == 3 && !strcmp(words[1], "-r");
    if (count != 2 + reentrant) {
        fputs("usage: login [-r] USERS\n", stderr);
        return 2;
    }
    char line[LONGEST_LINE];
    while (fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = 0;
        char *password = strchr(line, ':');
        char hash[LONGEST_LINE];
        if (password)
            *password++ = 0;
        bool granted = password && find_hash(words[count - 1], line, hash) &&
                       (reentrant ? matches_reentrant : matches)(password, hash);
        puts(granted ? "granted" : "denied");
        fflush(stdout);
    }
    return 0;
}
