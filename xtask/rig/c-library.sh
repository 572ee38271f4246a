#!/bin/bash
# Sourced by the tasks that try an installed copy of the C library. `scratch` is removed when they end.
# shellcheck disable=SC2154 # common.sh sets `repository` and `target`.

built=$target/debug
scratch=$(mktemp -d)
prefix=$scratch/prefix
trap 'rm -rf "$scratch"' EXIT
export RINGSPAN_IFNAME='=lo' RINGSPAN_TIMEOUT=30

# With the examples, every crate has the features that `cargo test` gives it, and is not built twice.
install_library() {
    cargo build --manifest-path "$repository/Cargo.toml" --workspace --lib --bins --examples
    "$repository/bindings/c/install" "$prefix" "$built"
}
