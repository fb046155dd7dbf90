// Takes libxcrypt through each of its hashing methods, at the lowest cost that it accepts.
#include "../common/common.h"

#include <stdlib.h>
#include <string.h>

enum { DATA_SIZE = 32768, SETTING_SIZE = 192, LONGEST_PHRASE = 150, USUAL_PHRASE = 20 };

// One domain is enough: there is no protocol code to keep a passphrase from.
static const char phrase_path[] = "connection/phrase";

// In turn: yescrypt with and without GOST, scrypt, bcrypt, SHA-512, SHA-256, SHA-1, MD5, NT and
// DES.
static const char *const settings[] = {
    "$y$j/.$saltsalt",
    "$gy$j/.$saltsalt",
    "$7$2/..../....saltsalt",
    "$2b$04$saltsaltsaltsaltsaltsO",
    "$6$rounds=1000$saltsalt",
    "$5$rounds=1000$saltsalt",
    "$sha1$4$saltsalt",
    "$1$saltsalt",
    "$3$",
    "_/...salt",
    "sa",
    "saltsaltsaltsaltsaltsalt",
};

static void prepare(void) {
    char phrase[LONGEST_PHRASE];
    for (size_t i = 0; i < sizeof phrase; i++)
        phrase[i] = (char)('a' + i * 7 % 26);
    write_file(phrase_path, phrase, sizeof phrase);
}

static void make_settings(void) {
    if (!find_symbol("crypt_gensalt"))
        return;
    for (size_t i = 0; i < COUNT(settings); i++) {
        char setting[SETTING_SIZE];
        CALL("crypt_gensalt", settings[i], 0, NULL, 0);
        CALL("crypt_gensalt_rn", settings[i], 0, NULL, 0, setting, sizeof setting);
        char *allocated = (char *)CALL("crypt_gensalt_ra", settings[i], 0, NULL, 0);
        look_at_text(allocated);
        free(allocated);
    }
}

// What `crypt` returns is lent, so it is not looked at. A method that this build lacks just fails.
static void hash(void) {
    static char phrase[LONGEST_PHRASE + 1];
    static char data[DATA_SIZE];
    MUST(load_library("libcrypt.so.1"));
    read_file(phrase_path, phrase, LONGEST_PHRASE);
    const char *usual = phrase + LONGEST_PHRASE - USUAL_PHRASE;
    make_settings();
    for (size_t i = 0; i < COUNT(settings); i++)
        CALL("crypt", usual, settings[i]);
    // A phrase that is longer than a block is hashed before it becomes a key.
    CALL("crypt", phrase, settings[0]);
    CALL("crypt", phrase, "$sha1$4$saltsalt");

    look_at_text((char *)CALL("crypt_r", usual, settings[0], data));
    if (find_symbol("crypt_ra")) {
        void *allocated = NULL;
        int size = 0;
        CALL("crypt_rn", usual, settings[0], data, sizeof data);
        CALL("crypt_ra", usual, settings[0], &allocated, &size);
        look(allocated, size);
        // One that is too small is reallocated.
        size = 1;
        allocated = MADE(realloc(allocated, size));
        CALL("crypt_ra", usual, settings[0], &allocated, &size);
        look(allocated, size);
        free(allocated);
    }
}

int main(int argc, char **argv) {
    static const struct step steps[] = {{"prepare", prepare}, {"hash", hash}};
    return run_step(argc, argv, steps, COUNT(steps));
}
