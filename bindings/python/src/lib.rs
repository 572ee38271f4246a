//! The native half of the Python package `ringspan`. `python/ringspan/_native.pyi` has its types.

#![cfg(feature = "extension")]

mod argument;
mod call;
mod communicator;
mod dlpack;
mod element;
mod error;
mod guarded;
mod lightgbm;
mod lobby;
mod logging;
mod memory;
mod operator;
mod packing;
mod report;
mod signals;
mod start;
mod view;
mod window;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    logging::install();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<memory::Buffer>()?;
    module.add_class::<memory::Region>()?;
    module.add_class::<start::Listener>()?;
    module.add_class::<lobby::Lobby>()?;
    module.add_class::<window::Window>()?;
    module.add_function(wrap_pyfunction!(lightgbm::serve_lightgbm, module)?)?;
    module.add_function(wrap_pyfunction!(lightgbm::leave_lightgbm, module)?)?;
    module.add_function(wrap_pyfunction!(start::flush_for_exit, module)?)?;
    module.add_function(wrap_pyfunction!(start::timeout_from_env, module)?)
}
