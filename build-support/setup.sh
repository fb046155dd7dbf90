#!/usr/bin/env bash
# Installs what the named groups need and this machine lacks, as root or through sudo.
#
#     setup.sh [build] [demo] [bench] [test] [fuzz] [lint] [python]
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/sbin:/sbin

POLICY=/usr/sbin/policy-rc.d
RUST_VERSION=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)

fail() {
    echo "setup: $*" >&2
    exit 2
}

has() {
    command -v "$1" >/dev/null
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

is_installed() {
    [[ $(dpkg-query --show --showformat '${db:Status-Status}\n' "$1" 2>/dev/null) =~ ^installed ]]
}

# The body is a subshell, so that the trap runs as soon as apt has finished.
apt_install() (
    # Debian starts a server as it installs it, unless this file forbids that.
    if [[ ! -e $POLICY ]]; then
        trap 'as_root rm -f "$POLICY"' EXIT
        printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$POLICY"
    fi
    as_root apt-get update -qq || echo "setup: some package lists could not be updated" >&2
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --yes --no-install-recommends --no-remove "$@"
)

packages() {
    if ! has dpkg-query; then
        echo "setup: this is not Debian; assuming that it has the like of: $*" >&2
        return
    fi
    local name missing=()
    for name; do
        is_installed "$name" || missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || has sudo || fail "as root, run: apt-get install ${missing[*]}"
    echo "setup: installing ${missing[*]}" >&2
    apt_install "${missing[@]}"
}

has_rust() {
    local version
    has cargo && version=$(rustc --version 2>/dev/null | cut -d ' ' -f 2) &&
        printf '%s\n' "$RUST_VERSION" "$version" | sort --version-sort --check=quiet
}

# Debian's installer adds this source and debootstrap does not. It stays, because the packages that
# are installed later must match those that came from it.
install_from_security_updates() {
    local sources mirror release list=/etc/apt/sources.list.d/security.list
    has apt-get || return
    sources=$(apt-get indextargets --format '$(REPO_URI) $(RELEASE)' 'Origin: Debian')
    [[ $sources && $sources != *-security* && ! -e $list ]] || return
    read -r mirror release <<<"$sources"
    echo "setup: adding Debian's security updates, which have a newer Rust, as $list" >&2
    echo "deb ${mirror%/}-security ${release%%-*}-security main" |
        as_root install -m 644 /dev/stdin "$list"
    apt_install "$@" || as_root rm "$list"
}

rust() {
    has_rust && return
    if has rustup; then
        # An override leaves the default toolchain of other projects alone.
        rustup toolchain install "$RUST_VERSION" --profile minimal &&
            rustup override set "$RUST_VERSION" || true
    else
        # Debian 12's plain rustc is 1.63; these follow upstream.
        (packages rustc-web cargo-web) || true
        has_rust || install_from_security_updates rustc-web cargo-web || true
    fi
    hash -r
    has_rust || fail "Rust $RUST_VERSION or later is missing; install it with rustup" \
        "(https://rustup.rs), or replace Debian's rustc and cargo with rustc-web and cargo-web"
}

rust_linters() {
    cargo clippy --version &>/dev/null && cargo fmt --version &>/dev/null && return
    if has rustup; then
        rustup component add clippy rustfmt
    else
        packages rust-web-clippy rustfmt-web
    fi
}

nginx() {
    has dpkg-query && ! is_installed nginx-common && local is_new=yes
    packages nginx libnginx-mod-stream
    # The tests start their own; the packaged service would take port 80 at the next boot.
    if [[ -v is_new && -d /run/systemd/system ]]; then
        as_root systemctl disable --quiet nginx
    fi
}

# Servers that the tests start themselves, so that the packaged services need not run.
services() {
    for name; do
        has dpkg-query && ! is_installed "$name" || continue
        packages "$name"
        [[ ! -d /run/systemd/system ]] || as_root systemctl disable --now --quiet "$name"
    done
}

python_tools() {
    packages python3 python3-venv
    local wanted stamp=.venv/installed.txt
    wanted=$(python3 -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]["dev"], sep="\n")') ||
        fail "python3 must be 3.11 or later"
    [[ -x .venv/bin/python && -f $stamp && $(<"$stamp") == "$wanted" ]] && return
    [[ -x .venv/bin/pip ]] || python3 -m venv .venv
    xargs .venv/bin/python -m pip install --quiet --disable-pip-version-check <<<"$wanted"
    echo "$wanted" >"$stamp"
}

for group; do
    case $group in
    build)
        packages ca-certificates gcc g++ libc6-dev binutils make cmake perl zlib1g-dev libssl-dev
        # XED's build generates its tables.
        has python3 || packages python3
        rust
        ;;
    demo)
        packages python3 openssl
        nginx
        ;;
    bench)
        packages apache2-bin ccrypt libmbedtls-dev libsodium-dev libwolfssl-dev minizip pkgconf time wrk
        packages jq re2c sqlite3 xz-utils zstd
        services memcached
        ;;
    test)
        packages clang-14 curl elfutils gdb git qemu-user
        packages gpg gpg-agent libcrypt-dev libgcrypt20-dev libsodium-dev minisign perl
        packages chromium lzip rpm time xz-utils zstd
        packages gnutls-bin libgnutls28-dev libmbedtls-dev libwolfssl-dev
        packages e2fsprogs groff-base libcap2-bin strace
        has go || packages golang-go
        # Large programs and libraries to remove sequences from.
        packages libllvm14 libnettle8
        packages apache2-bin ccrypt libmemcached-tools minizip
        services memcached vsftpd opensmtpd
        has node || packages nodejs
        ;;
    fuzz) packages python3 lzip rpm util-linux xz-utils zstd ;;
    lint)
        packages clang-format clang-tidy git
        rust_linters
        ;;
    python) python_tools ;;
    *) fail "$group: no such group; see the top of $0" ;;
    esac
done
