//! Arguments whose types are checked in the method, and not before it.
//!
//! PyO3 raises for a wrong type before a method runs. The rank would then skip a call that its peers
//! are in, and its next call would pair with that one. So a method that involves peers takes a
//! [`Deferred`], and refuses the call itself.

use std::convert::Infallible;

use pyo3::prelude::*;

use crate::view::{reason, unusable};

/// An argument's value, or the error from converting it.
pub(crate) struct Deferred<T>(PyResult<T>);

impl<T> Deferred<T> {
    /// For an argument's default.
    pub(crate) fn of(value: T) -> Self {
        Deferred(Ok(value))
    }

    /// The value, or an error that names the argument.
    pub(crate) fn get(self, py: Python<'_>, name: &str) -> PyResult<T> {
        self.0.map_err(|error| match reason(py, &error) {
            Some(reason) => unusable(format!("the {name} cannot be used: {reason}")),
            None => error,
        })
    }
}

impl<'a, 'py, T: FromPyObject<'a, 'py>> FromPyObject<'a, 'py> for Deferred<T> {
    type Error = Infallible;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> Result<Self, Infallible> {
        Ok(Deferred(T::extract(object).map_err(Into::into)))
    }
}
