//! Whole jobs on the simulated fabric: one thread, virtual time, and a seed for every choice.
//!
//! A failing test prints the options of its last job, with the seed. The tests with `large` in
//! their names take gigabytes or tens of seconds, and run with `--ignored`.

mod call;
mod chaos;
mod collectives;
mod failover;
mod faults;
mod job;
mod limits;
mod model;
mod rails;
mod shrink;
mod startup;
