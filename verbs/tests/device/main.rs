//! The behaviour of a device, through the public API.
//!
//! `conformance` runs on the simulator by default, and on real devices with `-- --ignored`.
//! `RINGSPAN_TEST_DEVICES=a,b` chooses those; by default both ends are on the first device.
//! `strictness` and `timing` test what only the simulator does.

mod addressing;
mod conformance;
mod rig;
mod strictness;
mod timing;
