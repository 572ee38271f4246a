//! `--trace`: all ranks' chunks on one timeline, in the JSON format that Perfetto opens.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::Result;
use ringspan::Communicator;
use serde_json::{Value, json};
use tracing::field::{Field, Visit};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const WORK: [&str; 4] = ["send", "receive", "reduce", "local"];
/// The most chunks that are kept of one rank's call.
const MOST_CHUNKS: usize = 20_000;
const NO_PEER: u64 = u64::MAX;

/// Times are nanoseconds from the end of a barrier, since the clocks of hosts differ by more.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Chunk {
    end: u64,
    nanos: u64,
    /// An index of [`WORK`], or its length for the whole call.
    work: u64,
    peer: u64,
    bytes: u64,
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

#[derive(Clone)]
struct Recorder(Arc<Mutex<(Instant, Vec<Chunk>)>>);

impl Recorder {
    fn with<T>(&self, action: impl FnOnce(&mut Instant, &mut Vec<Chunk>) -> T) -> T {
        let (origin, chunks) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        action(origin, chunks)
    }
}

fn nanos_since(origin: &Instant) -> u64 {
    u64::try_from(origin.elapsed().as_nanos()).unwrap_or(u64::MAX)
}

impl<S: tracing::Subscriber> Layer<S> for Recorder {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        self.with(|origin, chunks| {
            if event.metadata().target() == "ringspan::chunk" && chunks.len() < MOST_CHUNKS {
                let mut chunk =
                    Chunk { end: nanos_since(origin), peer: NO_PEER, ..Chunk::default() };
                event.record(&mut chunk);
                chunks.push(chunk);
            }
        });
    }
}

/// The calls traced so far, one after another. Only rank 0 keeps their events.
#[derive(Default)]
pub(super) struct Trace {
    events: Vec<Value>,
    nanos: u64,
}

impl Trace {
    /// Makes one call on every rank, and adds it under this name.
    pub(super) fn record(
        &mut self,
        comm: &mut Communicator,
        name: &str,
        call: impl FnOnce(&mut Communicator) -> ringspan::Result<()>,
    ) -> Result<()> {
        let recorder =
            Recorder(Arc::new(Mutex::new((Instant::now(), Vec::with_capacity(MOST_CHUNKS)))));
        let subscriber = tracing_subscriber::registry().with(recorder.clone());
        let mut chunks = tracing::subscriber::with_default(subscriber, || {
            comm.barrier()?;
            recorder.with(|origin, chunks| (*origin, _) = (Instant::now(), chunks.clear()));
            call(comm)?;
            anyhow::Ok(recorder.with(|origin, chunks| {
                let end = nanos_since(origin);
                chunks.push(Chunk {
                    end,
                    nanos: end,
                    work: WORK.len() as u64,
                    peer: NO_PEER,
                    bytes: 0,
                });
                std::mem::take(chunks)
            }))
        })?;
        // The timed calls must find tracing off again.
        tracing::callsite::rebuild_interest_cache();

        let mut counts = vec![0; comm.size()];
        comm.all_gather(&[chunks.len()], &mut counts)?;
        if comm.rank() > 0 {
            return Ok(comm.send(&chunks, 0)?);
        }
        let start = self.nanos;
        for (rank, count) in counts.into_iter().enumerate() {
            if rank > 0 {
                chunks.resize(count, Chunk::default());
                comm.recv(&mut chunks, rank)?;
            }
            let label = format!("rank {rank}");
            self.events.push(json!({"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": label}}));
            for chunk in &chunks {
                self.events.push(chunk.to_json(name, rank, start));
                self.nanos = self.nanos.max(start + chunk.end + chunk.end / 8);
            }
        }
        Ok(())
    }

    pub(super) fn write(&self, file: File) -> Result<()> {
        let mut file = BufWriter::new(file);
        serde_json::to_writer(
            &mut file,
            &json!({"displayTimeUnit": "ns", "traceEvents": self.events}),
        )?;
        Ok(file.flush()?)
    }
}

impl Chunk {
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
