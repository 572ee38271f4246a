//! What every rig must do alike. Each case is a function of the rig, and becomes a test for each.

mod collectives;
mod groups;
mod memory;
mod numerics;
mod reproducible;

/// Bytes that outlast every ring of slots and the scratch, or just the rings in an emulator.
fn large_bytes() -> usize {
    if ringspan_tests::is_emulated() { 1 << 20 } else { 5 << 19 }
}
