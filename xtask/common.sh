#!/bin/bash
# What the tasks share. Each sources this first, which also answers `--help`.
# shellcheck disable=SC2034 # The variables are for the tasks.
set -euo pipefail

task=$(realpath "$0")
repository=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
rigs=$repository/xtask/rig
target=$(realpath -m "${CARGO_TARGET_DIR:-$repository/target}")
# The arguments with which `cargo package` takes the crates that are released.
released=(--workspace --exclude=ringspan-{fuzz,interop,python,tests} --exclude=xtask)

# Prints the comment at the top of the task.
print_help() { sed -n '1d; /^#/!q; s/^# \?//p' "$task"; }

usage() {
    print_help >&2
    exit 2
}

fail() {
    echo "${task#"$repository/"}: $*" >&2
    exit 1
}

# executables KIND ARGUMENTS OF CARGO: builds, and prints the path of each bin, example or test.
executables() {
    (cd "$repository" && cargo "${@:2}" --message-format json-render-diagnostics) |
        sed -n "/\"kind\":\[\"$1\"\]/s/.*\"executable\":\"\([^\"]*\)\".*/\1/p"
}

# Exports RINGSPAN, the path of the command. Unless the caller has set it, a release build is made.
need_ringspan() {
    [[ -n ${RINGSPAN:-} ]] || RINGSPAN=$(executables bin build --release --package ringspan-tools)
    [[ $RINGSPAN != */* ]] || RINGSPAN=$(realpath -m "$RINGSPAN")
    command -v "$RINGSPAN" >/dev/null || fail "RINGSPAN is $RINGSPAN, which is not a program"
    export RINGSPAN
}

# Installs those Debian packages, as root, unless they are there.
need_packages() {
    dpkg -s "$@" &>/dev/null && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# Sets `linters` to a folder with ruff, mypy and a Python that has what bench/ imports.
need_linters() {
    linters=$repository/target/lint/bin
    [[ -x $linters/pip ]] || python3 -m venv "$repository/target/lint"
    "$linters/pip" install --quiet --disable-pip-version-check \
        matplotlib==3.10.9 mypy==1.18.2 ruff==0.14.0
}

# Sets `oldest` to the oldest version of Rust that is supported, and `oldest_tools` to a folder with
# that Rust and cargo-deny. They use the system's compilers and libraries.
need_oldest_rust() {
    oldest=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$repository/Cargo.toml")
    oldest_tools=$repository/target/rust-$oldest/bin
    [[ -x $oldest_tools/rustc ]] ||
        micromamba create --yes --quiet --prefix "${oldest_tools%/bin}" --channel conda-forge --no-deps \
            {rust,rust-std-{x86_64,aarch64}-unknown-linux-gnu}="$oldest" cargo-deny=0.19
}

# Prints the README's Rust program.
readme_example() {
    # shellcheck disable=SC2016 # These are Markdown's backquotes.
    awk '/^```/ && inside { exit } inside; /^```rust/ { inside = 1 }' "$1/README.md"
}

if [[ ${1:-} == --help || ${1:-} == -h ]]; then
    print_help
    exit
fi
