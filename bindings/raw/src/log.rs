//! Hands the library's `tracing` events, as text, to a front end's own logging.

use std::fmt::{Debug, Write};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::SetGlobalDefaultError;
use tracing::{Event, Level, Metadata, Subscriber};

/// Has `sink` called, on any thread, with each event that is at least as severe as `least`.
///
/// # Errors
///
/// If this copy of `tracing` has a subscriber already.
pub fn forward_log(
    least: Level,
    sink: impl Fn(Level, &str) + Send + Sync + 'static,
) -> Result<(), SetGlobalDefaultError> {
    tracing::subscriber::set_global_default(Forward { least, sink })
}

struct Forward<F> {
    least: Level,
    sink: F,
}

impl<F: Fn(Level, &str) + 'static> Subscriber for Forward<F> {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.least
    }

    /// Without this, the engine would read the clock for every chunk, in case it is traced.
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.least.into())
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        (self.sink)(*event.metadata().level(), &text);
    }

    // No span is enabled.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_severe_events_are_forwarded_and_tracing_stays_off() {
        let (sender, seen) = std::sync::mpsc::channel();
        let sink = move |level, text: &str| sender.send((level, text.to_owned())).unwrap();
        forward_log(Level::WARN, sink).unwrap();
        tracing::info!("unseen");
        tracing::warn!(rank = 3, "slow");
        assert_eq!(Vec::from_iter(seen.try_iter()), [(Level::WARN, "slow rank=3".to_owned())]);
        assert_eq!(LevelFilter::current(), LevelFilter::WARN);
        assert!(forward_log(Level::WARN, |_, _| {}).is_err());
    }
}
