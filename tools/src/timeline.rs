//! `--trace`: all ranks' chunks on one timeline, in the JSON format that Perfetto opens.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use tracing::field::{Field, Visit};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::sweep::{Case, Named};

const WORK: [&str; 4] = ["send", "receive", "reduce", "local"];
/// The most chunks that are kept of one rank's call.
pub(crate) const MOST_CHUNKS: usize = 20_000;
const NO_PEER: u64 = u64::MAX;

/// Times are nanoseconds from the start of the call.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Chunk {
    pub(crate) end: u64,
    pub(crate) nanos: u64,
    /// An index of [`WORK`], or its length for the whole call.
    work: u64,
    peer: u64,
    bytes: u64,
}

pub(crate) fn nanos(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)
}

impl Visit for Chunk {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "nanos" => self.nanos = value,
            "peer" => self.peer = value,
            "bytes" => self.bytes = value,
            _ => {}
        }
    }

    fn record_str(&mut self, _: &Field, value: &str) {
        self.work = WORK.iter().position(|work| *work == value).unwrap_or(0) as u64;
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

struct Recorder<F>(F);

impl<S: tracing::Subscriber, F: Fn(Chunk) + 'static> Layer<S> for Recorder<F> {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        if event.metadata().target() == "ringspan::chunk" {
            let mut chunk = Chunk { peer: NO_PEER, ..Chunk::default() };
            event.record(&mut chunk);
            self.0(chunk);
        }
    }
}

/// Runs `calls`, and gives `note` each chunk of this thread as it ends. Its `end` has yet to be set.
pub(crate) fn record<T>(
    note: impl Fn(Chunk) + Send + Sync + 'static,
    calls: impl FnOnce() -> T,
) -> T {
    let subscriber = tracing_subscriber::registry().with(Recorder(note));
    let outcome = tracing::subscriber::with_default(subscriber, calls);
    // The timed calls must find tracing off again.
    tracing::callsite::rebuild_interest_cache();
    outcome
}

/// The calls traced so far, one after another.
#[derive(Default)]
pub(crate) struct Timeline {
    events: Vec<Value>,
    nanos: u64,
}

impl Timeline {
    /// Adds a call, given the chunks of each rank.
    pub(crate) fn add(&mut self, case: &Case, ranks: &[Vec<Chunk>]) {
        let name = format!("{} of {} bytes", case.collective.spelling(), case.bytes());
        let start = self.nanos;
        for (rank, chunks) in ranks.iter().enumerate() {
            let label = json!({"name": format!("rank {rank}")});
            self.events
                .push(json!({"ph": "M", "name": "process_name", "pid": rank + 1, "args": label}));
            for chunk in chunks {
                self.events.push(chunk.to_json(&name, rank, start));
                self.nanos = self.nanos.max(start + chunk.end + chunk.end / 8);
            }
        }
    }

    pub(crate) fn write(&self, file: File) -> Result<()> {
        let mut file = BufWriter::new(file);
        serde_json::to_writer(
            &mut file,
            &json!({"displayTimeUnit": "ns", "traceEvents": self.events}),
        )?;
        Ok(file.flush()?)
    }
}

impl Chunk {
    /// The span of a whole call.
    pub(crate) fn call(time: Duration) -> Chunk {
        let end = nanos(time);
        Chunk { end, nanos: end, work: WORK.len() as u64, peer: NO_PEER, bytes: 0 }
    }

    fn to_json(self, call: &str, rank: usize, start: u64) -> Value {
        let work = usize::try_from(self.work).ok().and_then(|work| WORK.get(work));
        let args = match (work, self.peer) {
            (None, _) => json!({}),
            (_, NO_PEER) => json!({"bytes": self.bytes}),
            (_, peer) => json!({"bytes": self.bytes, "peer": peer}),
        };
        let micros = |nanos: u64| nanos as f64 / 1e3;
        json!({
            "ph": "X", "name": work.unwrap_or(&call), "pid": rank + 1, "tid": rank + 1, "args": args,
            "ts": micros(start + self.end.saturating_sub(self.nanos)), "dur": micros(self.nanos),
        })
    }
}
