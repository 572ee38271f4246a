//! Collectives through aggregation nodes and through the stand-in for SHARP.
//! `cargo xtask test trees` runs the whole conformance suite through them, and
//! `tools/tests/aggregator.rs` tests the service.

mod calls;
mod sharp;
