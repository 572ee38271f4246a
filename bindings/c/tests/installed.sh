#!/bin/bash
# For scripts that try an installed copy of the C library. `scratch` is removed when they end.

repository=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../../..")
target=$(realpath -m "${CARGO_TARGET_DIR:-$repository/target}")
built=$target/debug
scratch=$(mktemp -d)
prefix=$scratch/prefix
trap 'rm -rf "$scratch"' EXIT
export RINGSPAN_IFNAME='=lo' RINGSPAN_TIMEOUT=30

need_packages() {
    dpkg -s "$@" &>/dev/null && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# With the examples, every crate has the features that `cargo test` gives it, and is not built twice.
install_library() {
    cargo build --manifest-path "$repository/Cargo.toml" --workspace --lib --bins --examples
    "$repository/bindings/c/install" "$prefix" "$built"
}
