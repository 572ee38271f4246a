//! Collectives that run inside the network.

#[allow(unsafe_code, dead_code, unused_imports)]
mod sharp;
