//! The shared cases on the stand-in driver of xtask/rig/cuda, and those that need its hooks.

#[path = "../common/mod.rs"]
mod common;
mod driver;
mod export;
mod failures;
mod peers;
mod queue;

use common::shared_cases;
use driver::set_up;

shared_cases!();
shared_cases!([#[ignore = "takes a minute and 4 GiB of memory"]] kernels::indices_go_past_32_bits,);
