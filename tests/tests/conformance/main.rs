//! What every rig must do alike. Each case is a function of the rig, and becomes a test for each.

mod collectives;
mod groups;
mod memory;
mod numerics;
mod repeats;
mod reproducible;
mod vendors;

/// More than the scratch and every pool of slots hold, or just a few chunks in an emulator.
fn large_bytes() -> usize {
    if ringspan_tests::is_emulated() { 1 << 19 } else { 5 << 19 }
}
