//! Reads and edits x86-64 ELF files, and finds libraries as ld.so does.
