"""The parts of `cargo xtask bench compare`."""
