//! A rank's NICs, with the state of their ports and the completion queues of its connections.

use std::sync::Arc;

use ringspan_verbs::{CompletionChannel, CompletionQueue, PreparedQueuePair, QpOptions};

use super::Options;
use super::pairing::PortInfo;
use crate::limits::verbs::{INLINE_BYTES, PAIRS_PER_CQ, RECV_DEPTH, SEND_DEPTH};
use crate::{Nic, Result};

/// An error flushes every request, signalled or not, and an overrun would kill the queue.
pub(super) const COMPLETIONS_PER_PAIR: u32 = SEND_DEPTH + RECV_DEPTH;

/// A queue pair's share of a completion queue, which is free again when this is dropped.
pub(super) type Share = Arc<()>;

/// Each method names a NIC by its place in the list.
pub(super) struct Adapters {
    nics: Vec<Nic>,
    /// Why a port is down, if it was when it was last looked at.
    outages: Vec<Option<String>>,
    /// Made when a NIC gets its first queue pair, so that a spare costs nothing until it is used.
    channels: Vec<Option<CompletionChannel>>,
    /// Added as connections are, so that a large group does not cost a large queue.
    queues: Vec<Queue>,
}

pub(super) struct Queue {
    pub(super) completions: CompletionQueue,
    pub(super) nic: usize,
    most_pairs: usize,
    shares: Share,
}

impl Adapters {
    pub(super) fn new(nics: Vec<Nic>) -> Adapters {
        let channels = nics.iter().map(|_| None).collect();
        Adapters { outages: vec![None; nics.len()], channels, queues: Vec::new(), nics }
    }

    #[inline]
    pub(super) fn nics(&self) -> &[Nic] {
        &self.nics
    }

    #[inline]
    pub(super) fn queues(&self) -> &[Queue] {
        &self.queues
    }

    pub(super) fn channels(&self) -> impl Iterator<Item = &CompletionChannel> {
        self.channels.iter().flatten()
    }

    pub(super) fn outage(&self, nic: usize) -> Option<&str> {
        self.outages[nic].as_deref()
    }

    pub(super) fn ports(&self) -> Vec<PortInfo> {
        let info = |(nic, outage): (&Nic, &Option<_>)| PortInfo::of(nic, outage.is_none());
        self.nics.iter().zip(&self.outages).map(info).collect()
    }

    /// Asks the devices whether their ports are up, which takes system calls. A port that has been
    /// down may have another address now, so that is read again. With `reread`, all addresses are, and
    /// only then are the NICs that have never had a queue pair looked at.
    pub(super) fn check_ports(&mut self, reread: bool) {
        let all = self.nics.iter_mut().zip(&mut self.outages).zip(&self.channels);
        for ((nic, outage), channel) in all {
            if !reread && outage.is_none() && channel.is_none() {
                continue;
            }
            let checked = if reread || outage.is_some() { nic.refresh() } else { nic.check() };
            let now = checked.err().map(|error| error.to_string());
            match (&*outage, &now) {
                (None, Some(why)) => tracing::warn!("{why}"),
                (Some(_), None) => tracing::info!("port {nic} is up again"),
                _ => {}
            }
            *outage = now;
        }
    }

    pub(super) fn create_qp(
        &mut self,
        nic: usize,
        options: &Options,
    ) -> Result<(PreparedQueuePair, Share)> {
        let has_room = |it: &Queue| it.nic == nic && Arc::strong_count(&it.shares) <= it.most_pairs;
        let queue = match self.queues.iter().rposition(has_room) {
            Some(index) => index,
            None => self.add_queue(nic)?,
        };
        let Queue { completions, shares, .. } = &self.queues[queue];
        let options = QpOptions {
            send_depth: SEND_DEPTH,
            recv_depth: RECV_DEPTH,
            inline_bytes: INLINE_BYTES,
            ack_timeout: options.ack_timeout,
            retries: options.retries,
            // A peer's address that does not resolve is a failed link, which a probe then looks into.
            resolve_tries: 1,
            ..QpOptions::new(completions)
        };
        let Nic { domain, port, .. } = &self.nics[nic];
        Ok((domain.pd.create_qp(port, &options)?, Arc::clone(shares)))
    }

    fn add_queue(&mut self, nic: usize) -> Result<usize> {
        let device = &self.nics[nic].domain.device;
        let channel = match &mut self.channels[nic] {
            Some(channel) => channel,
            vacant => vacant.insert(device.create_channel()?),
        };
        let pairs = (device.limits().max_cqe / COMPLETIONS_PER_PAIR).clamp(1, PAIRS_PER_CQ);
        let completions = device.create_cq(pairs * COMPLETIONS_PER_PAIR, Some(channel))?;
        let most_pairs = pairs as usize;
        self.queues.push(Queue { completions, nic, most_pairs, shares: Share::default() });
        Ok(self.queues.len() - 1)
    }

    /// Makes the next completion wake a sleeper on one of the channels.
    pub(super) fn arm(&self) -> Result<()> {
        self.channels().try_for_each(|channel| channel.drain().map(drop))?;
        Ok(self.queues.iter().try_for_each(|queue| queue.completions.arm())?)
    }
}
