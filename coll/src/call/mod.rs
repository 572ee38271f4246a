//! One rank's call, from its typed arguments to the description that schedules and the engine use.
//!
//! Every method of a communicator, and every front end, makes an untyped [`Request`]. Checking that
//! gives a [`Call`].

pub(crate) mod array;
mod checked;
mod element;
mod request;
mod stats;

pub use array::{Array, Input, Output, Place};
pub(crate) use checked::{Call, RankInfo, Span};
pub use element::{Element, Number};
pub use request::{Arguments, Operation, Request};
pub(crate) use request::{Purpose, RepeatKey};
pub use stats::Stats;
