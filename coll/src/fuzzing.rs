//! What the targets in `fuzz/` need of this crate's private parts.

use std::ffi::OsString;

use ringspan_proto::PeerTable;
use ringspan_proto::control::Failure;

use crate::{Config, Result};

/// Reads these variables as if they were the environment.
pub fn read_settings(variables: Vec<(OsString, OsString)>) -> Result<Config> {
    crate::bootstrap::config::env::read(variables)
}

/// The message for a failure.
pub fn explain(failure: Failure, peer_table: Option<&PeerTable>) -> String {
    crate::failure::report::explain(failure, peer_table).to_string()
}
