//! Raises the exceptions of `python/ringspan/_errors.py`.

use std::fmt::Display;

use pyo3::prelude::*;
use ringspan::Error;

/// An exception of the class with this name, which blames no rank.
pub(crate) fn raise(class: &str, message: impl Display) -> PyErr {
    blame(class, message, Vec::new())
}

fn blame(class: &str, message: impl Display, ranks: Vec<usize>) -> PyErr {
    Python::attach(|py| {
        let class = py.import("ringspan._errors")?.getattr(class)?;
        class.call1((message.to_string(), ranks)).map(PyErr::from_value)
    })
    .unwrap_or_else(|error| error)
}

#[cold]
pub(crate) fn convert(error: impl Into<ringspan_raw::Error>) -> PyErr {
    let error = match error.into() {
        ringspan_raw::Error::Library(error) => error,
        error @ ringspan_raw::Error::Argument { .. } => return raise("ArgumentError", error),
        error => return raise("Error", error),
    };
    let (class, ranks) = match &error {
        Error::Setting { .. } => ("SettingError", vec![]),
        Error::Argument { .. } => ("ArgumentError", vec![]),
        Error::Rejected { rank, .. } => ("RejectedError", vec![rank.rank]),
        Error::Missing { ranks, .. } => ("StartupError", ranks.clone()),
        Error::Startup { .. } | Error::Excluded { .. } | Error::NoMajority { .. } => {
            ("StartupError", vec![])
        }
        Error::Disagreement { sides, .. } => {
            ("DisagreementError", sides.iter().map(|(member, _)| member.rank).collect())
        }
        Error::Lost { rank, .. } => ("LostError", vec![rank.rank]),
        Error::Timeout { rank, .. } => ("DeadlineError", vec![rank.rank]),
        Error::Link { rank, peer, .. } => {
            ("LinkError", std::iter::once(rank.rank).chain(*peer).collect())
        }
        Error::Gpu { rank, .. } => ("GpuError", vec![rank.rank]),
        Error::Aggregation { .. } => ("LinkError", vec![]),
        Error::Aborted { rank, .. } => ("AbortedError", vec![rank.rank]),
        _ => ("Error", vec![]),
    };
    blame(class, error, ranks)
}
