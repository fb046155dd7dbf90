//! A program's thread-local data grows, and what it had stays where its code expects it.

use harden_elf::Editor;

use crate::support::Scratch;

/// Prints its own variables, and the byte at each offset that it is given, in two threads.
const PROGRAM: &str = r#"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
STORAGE const char *volatile text = "text";
STORAGE volatile int number = 7, zero;
int peek(void) __attribute__((weak));
static void *print(void *arguments) {
    printf("%s %d %d %d", text, number, zero, peek ? peek() : 7);
    for (char **offset = arguments; *offset; offset++) {
        char *byte = (char *)__builtin_thread_pointer() + atol(*offset);
        printf(" %d", (*byte)++);
        if (!offset[1]) printf(" %lu\n", (unsigned long)byte % 4096);
    }
    return 0;
}
int main(int count, char **arguments) {
    pthread_t thread;
    print(arguments + 1);
    return pthread_create(&thread, 0, print, arguments + 1) || pthread_join(thread, 0);
}"#;

#[test]
fn it_grows_at_the_front_in_every_kind_of_program() {
    let scratch = Scratch::new();
    let peek = "extern __thread int number; int peek(void) { return number; }";
    let library = scratch.gcc("libpeek.so", peek, "-shared -fPIC");
    assert!(Editor::new(&library).unwrap().grow_tls(8, 8).is_err());
    for flags in [
        "-DSTORAGE=",
        "-DSTORAGE=__thread -Wl,--no-as-needed ./libpeek.so",
        "-DSTORAGE=__thread -no-pie",
        "-DSTORAGE=__thread -static",
        "-DSTORAGE=__thread -static-pie -Wl,-z,pack-relative-relocs",
    ] {
        let input = scratch.gcc("input", PROGRAM, flags);
        let mut editor = Editor::new(&input).unwrap();
        let small = editor.grow_tls(24, 8).unwrap();
        let page = editor.grow_tls(4096, 4096).unwrap();
        editor.patch_tls(small, &[5]).unwrap();
        let output = scratch.save("output", editor);
        let expected = "text 7 0 7 5 0 0\n".repeat(2);
        scratch.check(
            &input,
            &output,
            &format!("./output {small} {page}"),
            &expected,
        );
    }
}
