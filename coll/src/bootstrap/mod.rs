//! From the settings to a rank that can make calls: at the start, and after `split` or `shrink`.
//!
//! | Module | Job |
//! |---|---|
//! | `config`, `variables`, `launcher` | What the user and the launcher have said |
//! | `nics`, `secret`, `meeting` | What a rank brings to the rendezvous, and the way there |
//! | `wiring` | Which transports connect the group |
//! | `start`, `regroup`, `split` | Building the rank |

pub(crate) mod config;
mod launcher;
mod meeting;
mod nics;
mod regroup;
mod secret;
mod split;
mod start;
mod variables;
mod wiring;

pub use config::{Aggregation, Config, Transport};
pub(crate) use nics::Nics;
pub use regroup::Lineage;
pub(crate) use regroup::{shrink, split};
pub(crate) use secret::Secret;
pub(crate) use start::{Group, connect};
pub(crate) use wiring::open_transports;
#[cfg(feature = "sim")]
pub(crate) use {
    regroup::volunteer,
    split::{Subgroup, Wish},
    wiring::Wiring,
};
