//! Traces one call of every rank, and brings the chunks to rank 0.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use parking_lot::Mutex;
use ringspan::Communicator;

use crate::timeline::{self, Chunk, MOST_CHUNKS, nanos};

/// Gives rank 0 the chunks of each rank, and the others none. Times count from the end of a barrier,
/// since the clocks of hosts differ by more.
pub(super) fn record(
    comm: &mut Communicator,
    call: impl FnOnce(&mut Communicator) -> ringspan::Result<()>,
) -> Result<Vec<Vec<Chunk>>> {
    let recorded = Arc::new(Mutex::new((Instant::now(), Vec::with_capacity(MOST_CHUNKS))));
    let shared = Arc::clone(&recorded);
    let note = move |mut chunk: Chunk| {
        let (origin, chunks) = &mut *shared.lock();
        chunk.end = nanos(origin.elapsed());
        chunks.extend((chunks.len() < MOST_CHUNKS).then_some(chunk));
    };
    let own = timeline::record(note, || {
        comm.barrier()?;
        recorded.lock().1.clear();
        recorded.lock().0 = Instant::now();
        call(comm)?;
        let (origin, chunks) = &mut *recorded.lock();
        chunks.push(Chunk::call(origin.elapsed()));
        anyhow::Ok(std::mem::take(chunks))
    })?;

    let mut counts = vec![0; comm.size()];
    comm.all_gather(&[own.len()], &mut counts)?;
    if comm.rank() > 0 {
        comm.send(&own, 0)?;
        return Ok(Vec::new());
    }
    let mut all = vec![own];
    for (rank, count) in counts.into_iter().enumerate().skip(1) {
        all.push(vec![Chunk::default(); count]);
        comm.recv(&mut all[rank], rank)?;
    }
    Ok(all)
}
