//! Decides that a call has failed and whose fault that is, and puts it into words.

mod history;
pub(crate) mod report;
mod watch;

pub(crate) use history::History;
pub use history::{CallRecord, Outcome};
pub(crate) use watch::{Awaited, CurrentCall, Watch};
