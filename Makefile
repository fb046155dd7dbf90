# Each target first installs what it lacks; see build-support/setup.sh.

SETUP := bash build-support/setup.sh
PYTHON := .venv/bin/python
export PATH := $(PATH):$(or $(CARGO_HOME),$(HOME)/.cargo)/bin:/usr/sbin:/sbin

SOURCES = git ls-files --cached --others --exclude-standard
DYNAMORIO = $(or $(HARDEN_DYNAMORIO),target/release/dynamorio)

.PHONY: build test lint demo bench sweep soak-nginx soak-apache fuzz wheel notices
# Two targets would compete for apt's lock.
.NOTPARALLEL:

build:
	@$(SETUP) build
	cargo build --release --locked -p harden

# A file's tests share their fixtures, so each file stays with one worker. Sorting the files by
# their number of tests would leave the slowest for last.
test: build
	@$(SETUP) demo bench test python
	cargo test --release --locked --workspace
	$(PYTHON) -m pytest --numprocesses="$$(nproc)" --maxprocesses=8 \
		--dist=loadfile --no-loadscope-reorder

# The build comes first because it generates DynamoRIO's headers.
lint: build
	@$(SETUP) lint python
	cargo fmt --all --check
	cargo clippy --release --locked --workspace --all-targets --features=harden-fuzz/targets \
		-- -D warnings
	$(SOURCES) '*.c' '*.h' '*.cc' | xargs clang-format --dry-run --Werror
	$(SOURCES) '*.c' '*.cc' | xargs -n 1 -P "$$(nproc)" \
		clang-tidy --quiet --extra-arg=-Wno-unknown-attributes \
		--extra-arg=-isystem$(abspath $(DYNAMORIO))/include
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

demo: build
	@$(SETUP) demo
	python3 -m bench.demo

bench: build
	@$(SETUP) demo bench test python
	$(PYTHON) -m bench

# SOAK holds options, for harden too: make soak-nginx SOAK='--lockdown --handshakes 10000'
soak-nginx soak-apache: soak-%: build
	@$(SETUP) demo bench
	python3 -m bench.soak $* $(SOAK)

sweep: build
	@$(SETUP) demo bench test lint python
	$(PYTHON) -m bench.sweep

# FUZZ_TARGETS names some of elf, archive, profile, model and baseline. The default is all.
FUZZ_SECONDS ?= 600
fuzz: build
	@$(SETUP) fuzz
	python3 -m fuzz --seconds=$(FUZZ_SECONDS) $(addprefix --target=,$(FUZZ_TARGETS))

wheel:
	@$(SETUP) build python
	.venv/bin/maturin build --release --out dist

notices:
	@$(SETUP) build
	python3 build-support/notices.py THIRD-PARTY-NOTICES.txt
