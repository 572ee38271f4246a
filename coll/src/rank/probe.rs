//! The calls that only look: for a message that waits to be received, or for a failure of the group.
//!
//! A probe with a deadline of its own needs no peer, so to the others the rank is in no call, and the deadline
//! harms nothing. It becomes a call only in order to fail.

use std::time::Duration;

use ringspan_proto::control::{Cause, Command, Failure};
use ringspan_proto::transport::ChannelId;
use ringspan_proto::{Lane, Peer, Signature, Tag};

use super::Rank;
use crate::call::Purpose;
use crate::engine::{Fault, Progress};
use crate::error::Result;
use crate::failure::report;
use crate::schedule::Collective;

/// A message that waits to be received, from [`Communicator::probe`](crate::Communicator::probe).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Waiting {
    /// Its sender.
    pub rank: usize,
    /// Its length.
    pub bytes: usize,
}

/// Whose messages a probe looks for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Senders {
    Nobody,
    Anybody,
    One(u32),
}

/// How long it looks.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ProbeWait {
    Once,
    Until(Duration),
    /// As `Until`, but that is so far off that it ends with an error once all the senders have left.
    Long(Duration),
    /// As a receive from its one sender, whose first step it is.
    AsRecv,
}

#[derive(Default)]
pub(super) struct Prober {
    current: Option<(Senders, ProbeWait)>,
    found: Option<Waiting>,
    /// Why the last probe has given up, which harms nothing.
    senders_gone: Option<Cause>,
    /// The control plane has been asked to follow the members.
    is_following: bool,
    /// The sender and the number of the last message that was found. The senders take turns from there.
    last: (u32, u64),
    /// Empty, and kept only for its capacity.
    channels: Vec<ChannelId>,
}

impl Prober {
    #[inline]
    pub(super) fn is_probing(&self) -> bool {
        self.current.is_some()
    }

    /// The peer that it cannot go on without.
    pub(super) fn awaited(&self) -> Option<u32> {
        let Some((Senders::One(peer), ProbeWait::AsRecv)) = self.current else { return None };
        Some(peer)
    }
}

impl Rank {
    /// Starts a probe, which is then driven as any call is.
    pub(crate) fn start_probe(&mut self, senders: Senders, patience: ProbeWait) -> Result<()> {
        if let Some(poison) = &self.poison {
            return Err(poison.clone());
        }
        (self.prober.current, self.prober.found) = (Some((senders, patience)), None);
        match (senders, patience) {
            (Senders::One(peer), ProbeWait::AsRecv) => {
                self.enter(Purpose::Recv, self.next_recv(peer))
            }
            (Senders::One(peer), ProbeWait::Long(_)) => {
                self.watch.command(Command::Follow(Some(peer)))
            }
            _ if !std::mem::replace(&mut self.prober.is_following, true) => {
                self.watch.command(Command::Follow(None))
            }
            _ => {}
        }
        Ok(())
    }

    /// What the last probe has found.
    pub(crate) fn found(&mut self) -> Result<Option<Waiting>> {
        match self.prober.senders_gone.take() {
            Some(cause) => {
                Err(report::explain_in(report::unnumbered("probe"), cause, Some(self.peer_table())))
            }
            None => Ok(self.prober.found),
        }
    }

    fn next_recv(&self, peer: u32) -> u64 {
        self.pair_seqs.get(&peer).map_or(self.first_seq, |[_, next]| *next)
    }

    /// Makes the probe the call that errors name, and that peers are told of.
    fn enter(&mut self, purpose: Purpose, seq: u64) {
        let signature = Signature {
            collective: Collective::SendRecv as u8,
            dtype: Signature::UNTYPED,
            op: u8::MAX,
            purpose: purpose as u8,
            ..Signature::default()
        };
        self.watched.tag = Tag { seq, signature };
        (self.watched.lane, self.watched.recv_seq) = (Lane::Pair, seq);
        self.repeatable = None;
        self.history.push(self.watched.tag);
        self.watch.activity().toggle();
        self.watch.note_progress();
    }

    #[inline(never)]
    pub(super) fn advance_probe(&mut self) -> Progress {
        let Some((senders, patience)) = self.prober.current else { return Progress::Done };
        match self.look(senders) {
            Ok(found) => self.prober.found = found,
            Err(error) => {
                self.fault = Some(Fault::local(error));
                return Progress::Idle;
            }
        }
        if patience == ProbeWait::AsRecv {
            if self.prober.found.is_none() {
                return Progress::Idle;
            }
            // The receive itself follows.
            self.history.pop();
            self.watch.activity().toggle();
        } else if self.prober.found.is_none() {
            if let Some(failure) = self.group_failure() {
                self.enter_to_fail();
                self.watch.fail_at_once(Failure {
                    call: failure.call.or(Some(self.watched.tag)),
                    ..failure
                });
                return Progress::Idle;
            }
            self.prober.senders_gone = matches!(patience, ProbeWait::Long(_))
                .then(|| self.senders_gone(senders))
                .flatten();
            if patience != ProbeWait::Once && self.prober.senders_gone.is_none() {
                return Progress::Idle;
            }
        }
        self.prober.current = None;
        Progress::Done
    }

    /// The first message that waits. One that has been found before, and is still there, is found again.
    fn look(&mut self, senders: Senders) -> ringspan_proto::Result<Option<Waiting>> {
        self.transports.progress()?;
        let mut channels = std::mem::take(&mut self.prober.channels);
        match senders {
            Senders::Nobody => return Ok(None),
            Senders::One(peer) => {
                self.transports.answer_callers()?;
                channels.push(self.transports.connect(Peer::Rank(peer), Lane::Pair, false)?);
            }
            Senders::Anybody => {
                self.transports.answer_callers()?;
                channels.extend(self.transports.pair_channels());
                let (peer, seq) = self.prober.last;
                let first = Peer::Rank(peer + u32::from(self.next_recv(peer) != seq));
                let earlier = channels.partition_point(|channel| channel.peer() < first);
                channels.rotate_left(earlier);
            }
        }
        let found = channels.drain(..).find_map(|channel| {
            let peer = channel.peer().rank()?;
            let seq = self.next_recv(peer);
            let tag = self.transports.channel(&channel).waiting(seq)?;
            self.prober.last = (peer, seq);
            Some(Waiting { rank: peer as usize, bytes: usize::try_from(tag.signature.len).ok()? })
        });
        self.prober.channels = channels;
        Ok(found)
    }

    /// The group's failure, or else a loss that makes one.
    fn group_failure(&self) -> Option<Failure> {
        let loss = || Some(Failure { call: None, ..self.watched.failure(self.watch.loss()?) });
        self.watch.verdict().cloned().or_else(loss)
    }

    /// How one of the senders has left, if all have.
    fn senders_gone(&self, senders: Senders) -> Option<Cause> {
        let mut peers = (0..self.own.size).filter(|rank| *rank != self.own.rank);
        let rank = match senders {
            Senders::One(peer) => peer,
            _ => peers
                .clone()
                .next()
                .filter(|_| peers.all(|it| self.watch.departure(it).is_some()))?,
        };
        Some(Cause::Lost { rank, how: self.watch.departure(rank)?.clone() })
    }

    fn enter_to_fail(&mut self) {
        match self.prober.current.take() {
            Some((Senders::Nobody, _)) => self.enter(Purpose::Check, 0),
            _ => self.enter(Purpose::Probe, 0),
        }
    }

    /// Makes a probe with a deadline of its own a call, so that a failure is not put down to the call before.
    pub(super) fn abandon_probe(&mut self) {
        if self.prober.current.is_some_and(|(_, patience)| patience != ProbeWait::AsRecv) {
            self.enter_to_fail();
        }
    }

    /// For a probe that has a deadline of its own and has not failed, the time by which to look again.
    pub(super) fn handle_idle_probe(&mut self, now: Duration) -> Option<Duration> {
        let (_, patience) =
            self.prober.current.as_mut().filter(|(_, it)| *it != ProbeWait::AsRecv)?;
        match *patience {
            _ if self.watch.is_halted() => {
                self.enter_to_fail();
                None
            }
            ProbeWait::Until(deadline) | ProbeWait::Long(deadline) if now < deadline => {
                Some(deadline)
            }
            _ => {
                *patience = ProbeWait::Once;
                Some(now)
            }
        }
    }
}
