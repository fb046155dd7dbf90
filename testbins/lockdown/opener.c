// Built with: cc @compile_flags.txt -shared -fPIC opener.c -o libopener.so
// A library that opens every key.
void open_keys(void) {
    __asm__ volatile("wrpkru" : : "a"(0), "c"(0), "d"(0) : "memory");
}
