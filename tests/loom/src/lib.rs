//! Model-checks the shared-memory ring: its own source, with its own layout and orderings, is
//! compiled here on top of loom.
//!
//! ```sh
//! cargo xtask test loom
//! ```

#![allow(dead_code, reason = "the library uses the rest")]

#[path = "../../../proto/src/limits.rs"]
mod limits;
pub mod models;
#[path = "../../../proto/src/shm/ring.rs"]
mod ring;
mod surroundings;
pub mod sync;

use surroundings::{self as error, self as memory, Result, Tag};
