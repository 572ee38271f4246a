//! Traces one call of a simulated cluster, in virtual time.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use ringspan::sim::{Case, Cluster};

use crate::timeline::{self, Chunk, MOST_CHUNKS, nanos};

/// The chunks of each rank. One lasts from the end of the last, if the rank has not waited since.
pub(super) fn record(cluster: &mut Cluster, case: &Case) -> Result<Vec<Vec<Chunk>>> {
    cluster.settle();
    let recorded = Arc::new(Mutex::new(vec![Vec::new(); cluster.size()]));
    let (shared, meter, origin) = (Arc::clone(&recorded), cluster.meter().clone(), cluster.now());
    let note = move |mut chunk: Chunk| {
        let Some((rank, lap)) = meter.lap() else { return };
        chunk.end = nanos(lap.end - origin);
        chunk.nanos = nanos(lap.end - lap.start);
        let chunks = &mut shared.lock()[rank];
        chunks.extend((chunks.len() < MOST_CHUNKS).then_some(chunk));
    };
    timeline::record(note, || cluster.call(case))?;
    let mut ranks = std::mem::take(&mut *recorded.lock());
    for (rank, chunks) in ranks.iter_mut().enumerate() {
        chunks.push(Chunk::call(cluster.returned_at(rank) - origin));
    }
    Ok(ranks)
}
