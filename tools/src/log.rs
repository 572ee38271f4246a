//! Shows what the library reports through `tracing`.

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Prints warnings and errors on stderr, or what `RUST_LOG` selects.
pub(crate) fn to_stderr() {
    let chosen = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty());
    // A `RUST_LOG` that is meant for other crates must not hide our warnings.
    let mut filter: Targets = chosen.and_then(|text| text.parse().ok()).unwrap_or_default();
    if filter.default_level().is_none() {
        filter = filter.with_default(LevelFilter::WARN);
    }
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .without_time()
        .log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(filter).init();
}
