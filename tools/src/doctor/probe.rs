//! Transfers that prove a link, and time it. Each checks its data.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use ringspan::{Communicator, Config, Health, Op, Transport};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::perf::{
    Endpoint, Length, Line, Local, Pipe, Plan, Rank, Test, Unconnected, Verb, Watch,
};

const PATIENCE: Duration = Duration::from_secs(20);
const MESSAGE_BYTES: u32 = 256 << 10;
/// Several packets, and little locked memory.
const LOOPBACK_BYTES: u32 = 12 << 10;
/// The most messages that TCP carries between two answers.
const MOST_BATCHED: u32 = 1024;

/// What the two ends of a pair have measured. The lower rank comes first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Outcome {
    /// The rate there and back in Gb/s, or why the link is broken.
    pub(super) gbps: Result<[f64; 2], String>,
    /// `None` over TCP.
    pub(super) health: Option<[PortHealth; 2]>,
}

/// What a port has counted during a test.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct PortHealth {
    pub(super) lossy: bool,
    /// The counters that its driver has.
    pub(super) counters: BTreeMap<String, u64>,
    /// The same, in words.
    pub(super) text: String,
}

impl PortHealth {
    fn new(health: Health) -> PortHealth {
        PortHealth {
            lossy: health.is_lossy(),
            counters: health.counts().map(|(name, count)| (name.to_owned(), count)).collect(),
            text: health.to_string(),
        }
    }
}

fn plan(size: u32, length: Length) -> Plan {
    let usual = Plan::new(Test { verb: Verb::Write, latency: false });
    Plan { sizes: vec![size], length, tx_depth: 16, ..usual }
}

/// Returns the rate in Gb/s.
fn write(end: &mut Endpoint, size: u32, beat: &mut dyn FnMut() -> Result<()>) -> Result<f64> {
    Ok(end.stream(size, &mut Watch::new(PATIENCE, beat))?.average * f64::from(size) * 8e-9)
}

/// Checks what the peer has finished writing.
fn check(end: &mut Endpoint, size: u32) -> Result<()> {
    end.drain(&mut Watch::new(PATIENCE, &mut || Ok(())))?;
    let wrong = end.wrong_bytes(size, 1)?;
    ensure!(wrong == 0, "{wrong} of {size} bytes arrived wrong");
    Ok(())
}

/// Writes from one queue pair of a port to another.
pub(super) fn loopback(rail: &Local) -> Result<()> {
    let plan = plan(LOOPBACK_BYTES, Length::Iterations(4));
    let (from, to) = (Unconnected::new(rail, &plan)?, Unconnected::new(rail, &plan)?);
    let offers = [from.offer(), to.offer()];
    let mut ends = [from.connect(&offers[1])?, to.connect(&offers[0])?];
    ends.iter_mut().try_for_each(|end| end.reset(LOOPBACK_BYTES))?;
    write(&mut ends[0], LOOPBACK_BYTES, &mut || Ok(()))?;
    check(&mut ends[1], LOOPBACK_BYTES)
}

/// Makes an allreduce with a known answer.
pub(super) fn all_reduce(comm: &mut Communicator) -> Result<()> {
    let (rank, size) = (comm.rank() as u64, comm.size() as u64);
    let mut data = Vec::from_iter((0..20_000).map(|index| index + rank));
    comm.all_reduce_in_place(&mut data, Op::Sum)?;
    let expected = (0..).map(|index| index * size + size * (size - 1) / 2);
    ensure!(data.iter().zip(expected).all(|(a, b)| *a == b), "an allreduce gave a wrong sum");
    Ok(())
}

/// Runs a job of two threads over one kind of link.
pub(super) fn two_threads(transport: Transport) -> Result<()> {
    let loopback: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()];
    let listener = TcpListener::bind(&loopback[..]).context("cannot listen on loopback")?;
    let mut first = Config::new(0, 2, listener.local_addr()?);
    (first.transport, first.timeout) = (transport, PATIENCE);
    first.secret = RandomState::new().hash_one(0).to_string();
    let mut second = first.clone();
    second.rank = 1;
    let run = |comm: ringspan::Result<Communicator>| all_reduce(&mut comm?);
    std::thread::scope(|scope| {
        let other = std::thread::Builder::new();
        let other = other.spawn_scoped(scope, || run(Communicator::new(second)))?;
        run(Communicator::with_listener(first, listener))?;
        other.join().map_err(|_| anyhow!("a thread has panicked"))?
    })
}

/// The two ends of a test, which leave it at the same step if either fails.
struct Pair<'a>(Line<Rank<'a>>);

enum Stop {
    /// Both ends know.
    Link(String),
    /// The two can no longer talk.
    Job(anyhow::Error),
}

impl Pair<'_> {
    fn new(comm: &mut Communicator, peer: usize) -> Pair<'_> {
        let is_client = comm.rank() < peer;
        Pair(Line { pipe: Rank(comm, peer), is_client })
    }

    /// Tells the peer how a step went. Returns what it made here, and what the peer shows of its own.
    fn step<T, U: Serialize + DeserializeOwned>(
        &mut self,
        outcome: Result<T>,
        show: impl FnOnce(&T) -> U,
    ) -> Result<(T, U), Stop> {
        let outcome = outcome.map_err(|error| format!("{error:#}"));
        let shown = outcome.as_ref().map(show).map_err(String::clone);
        let theirs = self.0.swap(&shown).map_err(Stop::Job)?;
        Ok((outcome.map_err(Stop::Link)?, theirs.map_err(Stop::Link)?))
    }

    fn rdma(&mut self, rail: &Local, time: Duration) -> Result<[f64; 2], Stop> {
        let end = Unconnected::new(rail, &plan(MESSAGE_BYTES, Length::Time(time)));
        let (end, offer) = self.step(end, Unconnected::offer)?;
        let end = end.connect(&offer).and_then(|mut end| end.reset(MESSAGE_BYTES).map(|()| end));
        let (mut end, ()) = self.step(end, |_| ())?;
        let mut rates = [0.0; 2];
        for (rate, client_writes) in rates.iter_mut().zip([true, false]) {
            let writes = client_writes == self.0.is_client;
            let ours = match writes {
                true => write(&mut end, MESSAGE_BYTES, &mut || self.0.beat()),
                false => Ok(0.0),
            };
            let (ours, theirs) = self.step(ours, |rate| *rate)?;
            *rate = ours + theirs;
        }
        self.step(check(&mut end, MESSAGE_BYTES), |_| ())?;
        Ok(rates)
    }

    fn tcp(&mut self, time: Duration) -> Result<[f64; 2], Stop> {
        let mut rates = [0.0; 2];
        for (rate, client_sends) in rates.iter_mut().zip([true, false]) {
            let sends = client_sends == self.0.is_client;
            let ours = stream(&mut self.0.pipe, sends, time).map_err(Stop::Job)?;
            let ours = ours.context("the data arrived wrong");
            let (ours, theirs) = self.step(ours, |rate| *rate)?;
            *rate = ours + theirs;
        }
        Ok(rates)
    }
}

/// Sends ever longer batches over the job's own TCP link, each of which is answered. Sending without
/// answers would overrun the time by as much as the sockets hold.
///
/// The sender returns the rate in Gb/s, and the receiver 0, or `None` if the data was wrong.
fn stream(link: &mut Rank<'_>, sends: bool, time: Duration) -> Result<Option<f64>> {
    let pattern = Vec::from_iter(1..=251u8).repeat(MESSAGE_BYTES as usize / 251);
    if !sends {
        let (mut message, mut is_right) = (vec![0; pattern.len()], true);
        while let count @ 1.. = link.recv::<u32>()? {
            for _ in 0..count {
                message.fill(0);
                link.get(&mut message)?;
                is_right &= message == pattern;
            }
            link.send(&())?;
        }
        return Ok(is_right.then_some(0.0));
    }
    let mut batch = |count: u32| {
        link.send(&count)?;
        (0..count).try_for_each(|_| link.put(&pattern))?;
        link.recv::<()>()
    };
    // The first message opens the connection, and may fit in a shaper's burst.
    batch(1)?;
    let (start, mut sent) = (Instant::now(), 0u32);
    while sent == 0 || start.elapsed() < time * 3 / 4 {
        let count = sent.clamp(2, MOST_BATCHED);
        batch(count)?;
        sent += count;
    }
    let gbps = 8e-9 * f64::from(sent) * pattern.len() as f64 / start.elapsed().as_secs_f64();
    link.send(&0).map(|()| Some(gbps))
}

/// Tests the link to `peer`, which makes the same call: on a port, or with none over TCP.
pub(super) fn pair(
    comm: &mut Communicator,
    peer: usize,
    rail: Option<&Local>,
    time: Duration,
) -> Result<Outcome> {
    let mut pair = Pair::new(comm, peer);
    let counters = rail.map(|rail| rail.pd.device().counters(&rail.port));
    let rates = match rail {
        Some(rail) => pair.rdma(rail, time),
        None => pair.tcp(time),
    };
    let gbps = match rates {
        Ok(rates) => Ok(rates),
        Err(Stop::Link(why)) => Err(why),
        Err(Stop::Job(error)) => return Err(error),
    };
    let Some(own) = counters.map(|it| PortHealth::new(it.increase())) else {
        return Ok(Outcome { gbps, health: None });
    };
    let theirs = pair.0.swap(&own)?;
    Ok(Outcome { gbps, health: Some(if pair.0.is_client { [own, theirs] } else { [theirs, own] }) })
}
