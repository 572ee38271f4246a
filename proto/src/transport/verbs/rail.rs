//! A NIC with the completion queues of one rank's connections.

use ringspan_verbs::{CompletionChannel, CompletionQueue, PreparedQueuePair, QpOptions};

use crate::Nic;
use crate::Result;
use crate::limits::verbs::{INLINE_BYTES, PAIRS_PER_CQ, RECV_DEPTH, SEND_DEPTH};

/// An error flushes every request, signalled or not, and an overrun would kill the queue.
pub(super) const COMPLETIONS_PER_PAIR: u32 = SEND_DEPTH + RECV_DEPTH;

pub(super) struct Rail {
    pub(super) nic: Nic,
    pub(super) channel: CompletionChannel,
    /// Added as connections are, so that a large group does not cost a large queue.
    pub(super) queues: Vec<CompletionQueue>,
    /// How many more queue pairs the last queue can serve.
    vacancies: u32,
    /// The device's latest asynchronous event, which often explains a failed completion.
    pub(super) event: Option<String>,
}

impl Rail {
    pub(super) fn new(nic: Nic) -> Result<Rail> {
        let channel = nic.domain.device.create_channel()?;
        Ok(Rail { nic, channel, queues: Vec::new(), vacancies: 0, event: None })
    }

    pub(super) fn create_qp(&mut self) -> Result<PreparedQueuePair> {
        let domain = &self.nic.domain;
        if self.vacancies == 0 {
            let pairs =
                (domain.device.limits().max_cqe / COMPLETIONS_PER_PAIR).clamp(1, PAIRS_PER_CQ);
            let depth = pairs * COMPLETIONS_PER_PAIR;
            self.queues.push(domain.device.create_cq(depth, Some(&self.channel))?);
            self.vacancies = pairs;
        }
        self.vacancies -= 1;
        let mut options = QpOptions::new(&self.queues[self.queues.len() - 1]);
        options.send_depth = SEND_DEPTH;
        options.recv_depth = RECV_DEPTH;
        options.max_sge = 1;
        options.inline_bytes = INLINE_BYTES;
        Ok(domain.pd.create_qp(&self.nic.port, &options)?)
    }

    /// Makes the next completion wake a sleeper on `channel`.
    pub(super) fn arm(&mut self) -> Result<()> {
        self.channel.drain()?;
        self.queues.iter().try_for_each(CompletionQueue::arm)?;
        self.poll_events()
    }

    pub(super) fn poll_events(&mut self) -> Result<()> {
        while let Some(event) = self.nic.domain.device.poll_event()? {
            let event = format!("{} reported: {event}", self.nic);
            tracing::debug!("{event}");
            self.event = Some(event);
        }
        Ok(())
    }
}
