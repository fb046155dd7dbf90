#!/bin/sh
# Stands in for rustc on this workspace's crates, and adds libFuzzer's counters. Other crates, XED
# and DynamoRIO are shared with the release build; their generic code is compiled here, and counted.
case $CARGO_CRATE_NAME in
"" | build_script_build | harden_build | harden_fuzz) exec "$@" ;;
fuzz_*) set -- "$@" -Clink-arg="$LIBFUZZER" -Clink-arg=-lstdc++ -Clink-arg=-lm -Clink-arg=-lc ;;
esac
exec "$@" -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares
