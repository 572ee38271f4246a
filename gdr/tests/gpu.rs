//! The shared cases on a real GPU. They fail if there is none.

mod common;

use std::sync::{Mutex, MutexGuard, PoisonError};

use common::shared_cases;

/// One case at a time, since some look at addresses that they have freed.
fn set_up() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

shared_cases!(#[ignore = "needs a GPU"]);
shared_cases!([#[ignore = "needs a GPU with 5 GiB free"]] kernels::indices_go_past_32_bits,);
