//! What the targets in `fuzz/` need of this crate's private parts.

use std::ffi::OsString;

use ringspan_proto::Roster;
use ringspan_proto::control::Failure;

use crate::{Config, Result};

/// Reads these variables as if they were the environment.
pub fn read_settings(variables: Vec<(OsString, OsString)>) -> Result<Config> {
    crate::config::env::read(variables)
}

/// The message for a failure.
pub fn explain(failure: Failure, roster: Option<&Roster>) -> String {
    crate::report::explain(failure, roster).to_string()
}
