//! Messages between two ranks, and what a rank that serves them needs.

use std::time::Duration;

use bytemuck::Pod;

use super::Communicator;
use crate::call::{Input, Output, Request};
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::rank::{Senders, Waiting};

impl Communicator {
    /// Sends to one rank, which must receive the same type and length. Messages between two ranks
    /// keep their order, and are independent of collectives.
    ///
    /// Up to eight messages of at most 4 KiB can be sent to a peer that has received none of them.
    /// Any other may wait until the peer receives, so ranks that exchange data should use
    /// [`Communicator::send_recv`]. Only the receiver is sure to see a disagreement.
    ///
    /// # Errors
    ///
    /// If the peer is out of range or is this rank.
    pub fn send<T: Pod>(&mut self, data: &(impl Input<T> + ?Sized), to: usize) -> Result<()> {
        self.run(&Request::send(data, to))
    }

    /// Receives the next message of one rank.
    ///
    /// # Errors
    ///
    /// If the peer is out of range or is this rank.
    pub fn recv<T: Pod>(
        &mut self,
        data: &mut (impl Output<T> + ?Sized),
        from: usize,
    ) -> Result<()> {
        self.run(&Request::recv(data, from))
    }

    /// Sends to one rank while receiving from another, or the same. Either half pairs with a plain
    /// `send` or `recv`. This rank may be both peers.
    ///
    #[doc = on_three_ranks!()]
    /// let (next, previous, mut received) = ((rank + 1) % 3, (rank + 2) % 3, [0]);
    /// comm.send_recv(&[rank], next, &mut received, previous)?;
    /// assert_eq!(received, [previous]);
    #[doc = end_of_example!()]
    ///
    /// # Errors
    ///
    /// If a peer is out of range, or only one is this rank.
    pub fn send_recv<T: Pod>(
        &mut self,
        input: &(impl Input<T> + ?Sized),
        to: usize,
        output: &mut (impl Output<T> + ?Sized),
        from: usize,
    ) -> Result<()> {
        self.run(&Request::send_recv(input, to, output, from))
    }

    /// As [`Communicator::recv`], for a message that may be shorter than `data`. Gives its length, and leaves the rest
    /// of `data` as it is.
    ///
    /// # Errors
    ///
    /// As there. [`Error::Argument`] also if the message is longer, or is no whole number of elements. It can then
    /// still be received.
    pub fn recv_up_to<T: Pod>(
        &mut self,
        data: &mut (impl Output<T> + ?Sized),
        from: usize,
    ) -> Result<usize> {
        let sender = self.sender("recv", from)?;
        let bytes = self.driver.enter()?.probe(sender, None)?.map_or(0, |waiting| waiting.bytes);
        let (room, each) = (data.array_mut().len, size_of::<T>());
        let len = bytes.checked_div(each).unwrap_or(0);
        if len > room || len * each != bytes {
            let reason = format!(
                "rank {from} has sent {bytes} bytes, which do not fit {room} elements of {each}"
            );
            return Err(self.refuse("recv", reason));
        }
        self.run(&Request::recv_start(data, len, from)).map(|()| len)
    }

    /// Waits for a message from one rank, or with `None` from any, and describes it without receiving it. Gives `None`
    /// if none has come within `wait`, which may be zero. That harms nothing.
    ///
    /// A message is found again until it has been received. Senders then take turns.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let mut ranks = ringspan::Communicator::local(3)?;
    /// ranks[2].send(b"hello", 0)?;
    ///
    /// let waiting = ranks[0].probe(None, Duration::from_secs(60))?.expect("it has been sent");
    /// let mut request = vec![0u8; waiting.bytes];
    /// ranks[0].recv(&mut request, waiting.rank)?;
    /// assert_eq!((waiting.rank, &request[..]), (2, &b"hello"[..]));
    /// assert_eq!(ranks[0].probe(None, Duration::ZERO)?, None);
    /// # Ok::<(), ringspan::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If `from` is out of range or is this rank. If no message waits, as for [`Communicator::check`]. A wait of the
    /// communicator's timeout or more ends with [`Error::Lost`] once all the ranks that it waits for have left, or
    /// with [`Error::Argument`] in a group of one. That harms nothing either.
    pub fn probe(&mut self, from: Option<usize>, wait: Duration) -> Result<Option<Waiting>> {
        let senders = from.map_or(Ok(Senders::Anybody), |from| self.sender("probe", from))?;
        self.driver.enter()?.probe(senders, Some(wait))
    }

    /// Says whether the group still works, as far as this rank has heard. It needs no other rank, and does not wait.
    ///
    /// # Errors
    ///
    /// If a call has failed on any rank, or a member has died, panicked or become unreachable. One that has dropped
    /// its communicator or exited is no error. As after any failure, [`Communicator::shrink`] goes on.
    pub fn check(&mut self) -> Result<()> {
        self.driver.enter()?.probe(Senders::Nobody, Some(Duration::ZERO)).map(drop)
    }

    fn sender(&mut self, call: &str, rank: usize) -> Result<Senders> {
        let (own, last) = (self.rank(), self.size() - 1);
        let peer = u32::try_from(rank).ok().filter(|_| rank <= last && rank != own);
        peer.map(Senders::One).ok_or_else(|| {
            let reason = format!(
                "the source is {rank}, but must be one of ranks 0 to {last} other than {own}"
            );
            self.refuse(call, reason)
        })
    }
}
