//! Whole jobs on a simulated fabric.
//!
//! A [`Cluster`] runs the real engine, verbs link and control plane of every rank on one thread, in
//! virtual time, and replays exactly from a seed. Each rank is a node of its own.
//!
//! ```
//! use ringspan::Op;
//! use ringspan::sim::{Cluster, Options, Request};
//!
//! let mut cluster = Cluster::new(&Options::new(4))?;
//! let mut data = [[1u32], [2], [3], [4]];
//! let requests = data.iter_mut().map(|data| Request::all_reduce_in_place(data, Op::Sum));
//! cluster.run(requests).into_iter().collect::<Result<(), _>>()?;
//! assert_eq!(data, [[10]; 4]);
//! # Ok::<(), ringspan::Error>(())
//! ```

mod model;
mod start;
mod unbacked;

use std::collections::BTreeSet;
use std::time::Duration;

use bytemuck::Pod;
use model::Modelled;
pub use model::{Options, Rates};
use ringspan_proto::control::sim::Network;
pub use ringspan_verbs::sim::{DeviceOptions, DeviceStats, Drive, Fabric, FabricOptions, Timing};
pub use ringspan_verbs::{Device, LinkLayer};
pub use unbacked::Unbacked;

use crate::engine::Progress;
use crate::rank::Rank;
pub use crate::request::Request;
use crate::{Algorithm, Buffer, Error, Result, Stats};

/// All ranks of a simulated job.
pub struct Cluster {
    nodes: Vec<Node>,
    fabric: Fabric,
    network: Network,
    nics: usize,
    /// When each rank that is in a call next runs.
    agenda: BTreeSet<(Duration, usize)>,
    elapsed: Duration,
}

struct Node {
    rank: Rank<Modelled>,
    devices: Vec<Device>,
    in_call: bool,
    /// Its entry in the agenda.
    due: Option<Duration>,
    /// Its core is copying or reducing until then.
    busy_until: Duration,
    dies_at: Option<Duration>,
}

/// Ends the calls that are under way if a run unwinds, since their buffers are about to go.
struct Unwind<'a>(&'a mut Cluster);

impl Drop for Unwind<'_> {
    fn drop(&mut self) {
        for node in &mut self.0.nodes {
            if std::mem::take(&mut node.in_call) {
                node.rank.abandon(Error::system("the simulation panicked"));
            }
        }
    }
}

impl Cluster {
    /// Gives each rank, in order, its next call, and runs until all these have ended. A rank that is
    /// given `None`, or nothing, makes no call and has the result `Ok`.
    pub fn run<'a, R: Into<Option<Request<'a>>>>(
        &mut self,
        requests: impl IntoIterator<Item = R>,
    ) -> Vec<Result<()>> {
        let (start, mut results) = (self.now(), vec![Ok(()); self.nodes.len()]);
        let guard = Unwind(self);
        for (index, request) in requests.into_iter().take(results.len()).enumerate() {
            let Some(request) = request.into() else { continue };
            guard.0.take_events(index);
            // SAFETY: the buffers are borrowed for `'a`, and this function returns or unwinds only
            // once every call has ended or been abandoned.
            match unsafe { guard.0.nodes[index].rank.start(&request) } {
                Ok(()) => {
                    guard.0.nodes[index].in_call = true;
                    guard.0.wake(index, start);
                }
                Err(error) => results[index] = Err(error),
            }
            guard.0.send_commands(index);
        }
        while let Some(&(due, index)) = guard.0.agenda.first() {
            if guard.0.advance_towards(due) {
                guard.0.agenda.remove(&(due, index));
                guard.0.nodes[index].due = None;
                if let Some(result) = guard.0.step(index) {
                    guard.0.nodes[index].in_call = false;
                    results[index] = result;
                }
                guard.0.send_commands(index);
            }
        }
        drop(guard);
        let end = self.nodes.iter().map(|node| node.busy_until).fold(self.now(), Duration::max);
        self.elapsed = end - start;
        self.idle(end - self.now());
        results
    }

    /// Lets time pass with no call under way.
    pub fn idle(&mut self, time: Duration) {
        let until = self.now() + time;
        while !self.advance_towards(until) {}
    }

    /// Lets all that earlier calls have sent arrive, so that the next starts on a quiet fabric.
    pub fn settle(&mut self) {
        while let Some(next) = self.fabric.next_event() {
            self.advance_towards(next);
        }
    }

    /// Moves the clock to the next event, and returns `true` if there is none up to `time`.
    fn advance_towards(&mut self, time: Duration) -> bool {
        let next = self.fabric.next_event().into_iter().chain(self.network.next_event()).min();
        let next = next.filter(|next| *next <= time);
        let now = next.unwrap_or(time).max(self.now());
        self.fabric.advance(now);
        self.network.advance(now);
        let mut woken = Vec::new();
        self.fabric.take_notified(&mut woken);
        woken.iter_mut().for_each(|device| *device /= self.nics);
        self.network.take_notified(&mut woken);
        let quiet = next.is_none() && woken.is_empty();
        woken.into_iter().for_each(|index| self.wake(index, now));
        quiet
    }

    fn wake(&mut self, index: usize, at: Duration) {
        let node = &mut self.nodes[index];
        let at = at.max(node.busy_until).min(node.dies_at.unwrap_or(Duration::MAX));
        if node.in_call && node.due.is_none_or(|due| at < due) {
            if let Some(due) = node.due.replace(at) {
                self.agenda.remove(&(due, index));
            }
            self.agenda.insert((at, index));
        }
    }

    fn take_events(&mut self, index: usize) {
        while let Some(event) = self.network.poll_event(index) {
            self.nodes[index].rank.handle_event(event);
        }
    }

    fn send_commands(&mut self, index: usize) {
        while let Some(command) = self.nodes[index].rank.poll_command() {
            self.network.command(index, command);
        }
    }

    /// Runs one sweep of a rank, and gives the result of its call if that has ended.
    fn step(&mut self, index: usize) -> Option<Result<()>> {
        let now = self.now();
        self.take_events(index);
        let node = &mut self.nodes[index];
        if node.dies_at.is_some_and(|at| at <= now) {
            let error = Error::system("this rank was killed");
            node.rank.abandon(error.clone());
            node.devices.iter().for_each(|device| self.fabric.kill(device));
            self.network.kill(index);
            return Some(Err(error));
        }
        let progress = node.rank.advance();
        node.busy_until = now + node.rank.engine.executor.take_cost();
        let again = match progress {
            Progress::Done => return Some(Ok(())),
            Progress::Moved => now,
            Progress::Idle => match node.rank.handle_idle(now) {
                Ok(again) => again,
                Err(error) => return Some(Err(error)),
            },
        };
        self.wake(index, again);
        None
    }

    /// Kills a rank after this much more time, or in its next call after that.
    pub fn kill(&mut self, rank: usize, after: Duration) {
        self.nodes[rank].dies_at = Some(self.now() + after);
    }

    /// The virtual time.
    pub fn now(&self) -> Duration {
        self.fabric.now()
    }

    /// How long the slowest rank took in the last run.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// As [`crate::Communicator::alloc`], on one rank.
    ///
    /// # Errors
    ///
    /// If the host has not that much memory.
    pub fn alloc<T: Pod>(&self, rank: usize, len: usize) -> Result<Buffer<T>> {
        Buffer::new(len, false, &self.nodes[rank].rank.mesh)
    }

    /// The fabric, for its counts, its record of broken rules and its faults.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// A rank's NICs.
    pub fn devices(&self, rank: usize) -> &[Device] {
        &self.nodes[rank].devices
    }

    /// As [`crate::Communicator::stats`], on one rank.
    pub fn stats(&self, rank: usize) -> Stats {
        self.nodes[rank].rank.engine.stats
    }

    /// The algorithm of rank 0's last call.
    pub fn last_algorithm(&self) -> Option<Algorithm> {
        self.nodes[0].rank.engine.algorithm()
    }

    /// As [`crate::Communicator::algorithms`].
    pub fn algorithms(&self) -> String {
        self.nodes[0].rank.engine.table.to_string()
    }

    /// How many connections the ranks have asked for, each end counted. A call that adds to this
    /// spends most of its time on them.
    pub fn connections(&self) -> usize {
        self.nodes.iter().map(|node| node.rank.mesh.peers().count()).sum()
    }

    /// How many other ranks a rank has a queue pair or a control connection with.
    pub fn peer_count(&self, rank: usize) -> usize {
        let peers = self.nodes[rank].rank.mesh.peers().chain(self.network.control(rank).peers());
        peers.collect::<BTreeSet<_>>().len()
    }
}
