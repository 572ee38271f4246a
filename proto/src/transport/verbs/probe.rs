//! Finds out by a real transfer which paths between two ranks work.
//!
//! Each end makes a small queue pair for every path in question, and the two swap addresses. When
//! both have connected, each writes a page over every path. A path works if both writes are
//! acknowledged in time. A whole page is written so that a path that drops full-sized packets does
//! not count.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use ringspan_verbs::{
    Access, Completion, CompletionQueue, MemoryRegion, Opcode, PreparedQueuePair, QpAddress,
    QpOptions, QueuePair, Remote, SendFlags, SendRequest, Sge,
};
use serde::{Deserialize, Serialize};

use super::pairing::{Path, PathSet};
use crate::error::violation;
use crate::{Nic, Result};

const PAYLOAD_BYTES: u32 = 4096;
/// A probe waits for this many of its queue pairs' timeouts, so a few lost packets do not fail it.
const TRIES: u32 = 5;
/// The soonest that it looks for its completions again.
const FIRST_POLL: Duration = Duration::from_micros(200);

/// What the two ends of a probe say, in this order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ProbeStep {
    /// For each path, the sender's end, if it could make one.
    Targets(Vec<Option<Target>>),
    /// The paths on which the sender can receive.
    Connected(PathSet),
    /// The paths on which the sender's write was acknowledged, and the first error that it met.
    Reached(PathSet, Option<String>),
}

/// A queue pair, and the page to write to behind it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    queue_pair: Vec<u8>,
    addr: u64,
    rkey: u32,
}

/// How long a probe waits for an answer. Each value is the queue pairs' `ack_timeout`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    /// 0.3 s.
    Short = 14,
    /// 0.7 s.
    Medium = 15,
    /// 2.7 s.
    Long = 17,
}

impl Patience {
    fn time(self) -> Duration {
        Duration::from_nanos(4096 << self as u8) * TRIES
    }
}

/// What a probe has found.
pub(super) struct Outcome {
    /// In the order in which they were given.
    pub(super) working: Vec<Path>,
    /// The first error at either end, other than a lack of an answer.
    pub(super) error: Option<String>,
}

pub(super) struct Probe {
    /// Declared first, so that the queue pairs are gone before their pages are freed.
    stage: Stage,
    paths: Vec<Path>,
    patience: Patience,
    /// For each of this end's ports that is tried.
    stations: BTreeMap<usize, Station>,
    unanswered: usize,
    reached: PathSet,
    error: Option<String>,
    peers_result: Option<(PathSet, Option<String>)>,
}

struct Station {
    completions: CompletionQueue,
    page: MemoryRegion,
}

/// A connected queue pair, with its path's place in the list and the peer's page.
struct Trial {
    index: usize,
    queue_pair: QueuePair,
    page: Remote,
}

enum Stage {
    Offered(Vec<Option<PreparedQueuePair>>),
    Connected(Vec<Trial>),
    /// The queue pairs stay until the end, to acknowledge the peer's writes.
    Writing {
        _trials: Vec<Trial>,
        since: Option<Duration>,
        is_reported: bool,
    },
}

impl Probe {
    /// Both ends must pass the same paths, in the same order. This also gives the first step.
    pub(super) fn start(nics: &[Nic], paths: Vec<Path>, patience: Patience) -> (Probe, ProbeStep) {
        let mut probe = Probe {
            stage: Stage::Offered(Vec::new()),
            paths,
            patience,
            stations: BTreeMap::new(),
            unanswered: 0,
            reached: PathSet::default(),
            error: None,
            peers_result: None,
        };
        let (mut queue_pairs, mut targets) = (Vec::new(), Vec::new());
        for path in probe.paths.clone() {
            let made = probe.prepare(path.own, &nics[path.own]);
            let (queue_pair, target) = probe.note(made).unzip();
            queue_pairs.push(queue_pair);
            targets.push(target);
        }
        probe.stage = Stage::Offered(queue_pairs);
        (probe, ProbeStep::Targets(targets))
    }

    fn prepare(&mut self, port: usize, nic: &Nic) -> Result<(PreparedQueuePair, Target)> {
        let station = match self.stations.entry(port) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Station {
                completions: nic.domain.device.create_cq(32, None)?,
                page: (nic.domain.pd)
                    .alloc(PAYLOAD_BYTES as usize, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?,
            }),
        };
        let options = QpOptions {
            send_depth: 2,
            recv_depth: 2,
            inline_bytes: 0,
            ack_timeout: self.patience as u8,
            resolve_tries: 1,
            ..QpOptions::new(&station.completions)
        };
        let queue_pair = nic.domain.pd.create_qp(&nic.port, &options)?;
        let target = Target {
            queue_pair: queue_pair.address().to_bytes().to_vec(),
            addr: station.page.addr(),
            rkey: station.page.rkey(),
        };
        Ok((queue_pair, target))
    }

    /// A path on which something fails merely does not work, but the first error is kept.
    fn note<T>(&mut self, result: std::result::Result<T, impl ToString>) -> Option<T> {
        if let (Err(error), None) = (&result, &self.error) {
            self.error = Some(error.to_string().chars().take(300).collect());
        }
        result.ok()
    }

    /// Takes the peer's next step, and gives the answer if there is one.
    pub(super) fn handle(&mut self, step: ProbeStep) -> Result<Option<ProbeStep>> {
        match (step, &mut self.stage) {
            (ProbeStep::Targets(targets), Stage::Offered(own)) if targets.len() == own.len() => {
                let own = std::mem::take(own);
                return self.connect(own, targets).map(Some);
            }
            (ProbeStep::Connected(paths), Stage::Connected(trials)) => {
                let mut trials = std::mem::take(trials);
                trials.retain(|trial| paths.contains_reverse(self.paths[trial.index]));
                trials.iter_mut().for_each(|trial| self.write(trial));
                self.stage = Stage::Writing { _trials: trials, since: None, is_reported: false };
            }
            (ProbeStep::Reached(paths, error), Stage::Writing { .. }) => {
                self.peers_result = Some((paths, error));
            }
            _ => return Err(violation("an unexpected step in a probe")),
        }
        Ok(None)
    }

    fn connect(
        &mut self,
        own: Vec<Option<PreparedQueuePair>>,
        targets: Vec<Option<Target>>,
    ) -> Result<ProbeStep> {
        let (mut ends, mut pages) = (Vec::new(), Vec::new());
        for (index, both) in own.into_iter().zip(targets).enumerate() {
            if let (Some(queue_pair), Some(Target { queue_pair: address, addr, rkey })) = both {
                ends.push((queue_pair, QpAddress::from_bytes(&address)?));
                pages.push((index, Remote { addr, rkey }));
            }
        }
        let (mut trials, mut connected) = (Vec::new(), PathSet::default());
        for (outcome, (index, page)) in connect_all(ends).into_iter().zip(pages) {
            if let Some(queue_pair) = self.note(outcome) {
                connected.insert(self.paths[index]);
                trials.push(Trial { index, queue_pair, page });
            }
        }
        self.stage = Stage::Connected(trials);
        Ok(ProbeStep::Connected(connected))
    }

    fn write(&mut self, trial: &mut Trial) {
        let page = &self.stations[&self.paths[trial.index].own].page;
        let request = SendRequest {
            id: trial.index as u64,
            opcode: Opcode::Write(trial.page),
            local: &[Sge { addr: page.addr(), bytes: PAYLOAD_BYTES, lkey: page.lkey() }],
            flags: SendFlags::SIGNALED,
        };
        // SAFETY: the page outlives the queue pair, and nothing but NICs touches its bytes.
        let posted = unsafe { trial.queue_pair.post_send(&[request]) };
        self.unanswered += usize::from(self.note(posted).is_some());
    }

    /// Looks for acknowledgements. Gives this end's last step once, when all writes have ended or the
    /// time is up.
    pub(super) fn poll(&mut self, now: Duration) -> Option<ProbeStep> {
        let Stage::Writing { since, is_reported: is_reported @ false, .. } = &mut self.stage else {
            return None;
        };
        let is_late = now.saturating_sub(*since.get_or_insert(now)) >= self.patience.time();
        let mut completions = [Completion::default(); 16];
        for station in self.stations.values() {
            for completion in station.completions.poll(&mut completions).unwrap_or_default() {
                self.unanswered = self.unanswered.saturating_sub(1);
                let path = usize::try_from(completion.id()).ok().and_then(|it| self.paths.get(it));
                if let Some(path) = path.filter(|_| completion.is_ok()) {
                    self.reached.insert(*path);
                }
            }
        }
        *is_reported = is_late || self.unanswered == 0;
        is_reported.then(|| ProbeStep::Reached(self.reached, self.error.clone()))
    }

    /// When to poll next. It is `None` while only the peer can move the probe on.
    pub(super) fn next_poll(&self, now: Duration) -> Option<Duration> {
        let Stage::Writing { since, is_reported: false, .. } = self.stage else { return None };
        let since = since.unwrap_or(now);
        Some((now + FIRST_POLL + now.saturating_sub(since) / 2).min(since + self.patience.time()))
    }

    /// `None` until both ends have reported.
    pub(super) fn outcome(&self) -> Option<Outcome> {
        let (peers_paths, peers_error) = self.peers_result.as_ref()?;
        let works = |it: &&Path| self.reached.contains(**it) && peers_paths.contains_reverse(**it);
        matches!(self.stage, Stage::Writing { is_reported: true, .. }).then(|| Outcome {
            working: self.paths.iter().filter(works).copied().collect(),
            error: self.error.clone().or_else(|| peers_error.clone()),
        })
    }
}

/// On RoCE, connecting to an address that does not answer blocks for a second while the kernel tries
/// to resolve it. So several such queue pairs are connected side by side.
fn connect_all(
    ends: Vec<(PreparedQueuePair, QpAddress)>,
) -> Vec<std::result::Result<QueuePair, String>> {
    let connect = |(queue_pair, address): (PreparedQueuePair, QpAddress)| {
        queue_pair.connect(&address).map_err(|error| error.to_string())
    };
    let is_roce =
        |(_, address): &(_, QpAddress)| address.link_layer == ringspan_verbs::LinkLayer::Ethernet;
    if ends.iter().filter(|end| is_roce(end)).count() < 2 {
        return ends.into_iter().map(connect).collect();
    }
    let spawn = |end| {
        let builder = std::thread::Builder::new().name("ringspan-probe".into());
        builder.stack_size(256 << 10).spawn(move || connect(end))
    };
    let join = |thread: std::io::Result<std::thread::JoinHandle<_>>| {
        let thread = thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    };
    Vec::from_iter(ends.into_iter().map(spawn)).into_iter().map(join).collect()
}
