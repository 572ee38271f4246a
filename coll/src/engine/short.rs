//! The sweep of a call whose tasks all fit the window, and whose messages are all eager.
//!
//! Such a message is copied as it is sent, and arrives whole. So a task is either finished or not
//! begun, and needs none of the general sweep's counts of bytes. That halves the instructions of a
//! call whose time is mostly instructions.

use ringspan_proto::limits::EAGER_BYTES;
use ringspan_proto::{Error, Result};

use super::fault::Fault;
use super::sweep::{Sweep, count_arrival, count_sent};
use super::task::{Kind, Task};
use super::trace::Began;
use super::window::WINDOW_TASKS;

pub(super) fn is_short(task: &Task) -> bool {
    let bytes = task.bytes();
    task.kind.channel().map_or(bytes <= EAGER_BYTES, |channel| channel.delivers_whole(bytes))
}

/// Says whether anything moved. The tasks' ids must be in the order of their steps.
#[inline(always)]
pub(super) fn run(sweep: &mut Sweep<'_>) -> std::result::Result<bool, Box<Fault>> {
    let before = sweep.window.live;
    // Whether the transports have had completions, once they have been asked.
    let mut progress = None;
    let mut rest = before;
    while rest != 0 && !sweep.backend.is_busy() {
        let id = rest.trailing_zeros() as usize % WINDOW_TASKS;
        rest &= rest - 1;
        let task = &sweep.window.tasks[id];
        if (task.after | task.behind) & sweep.window.live != 0 {
            continue;
        }
        let outcome = match task.kind {
            Kind::Send(_) => send(sweep, id),
            Kind::Recv(_) => {
                // This comes as late as it can, so that the sends before it are not held up.
                if progress.is_none() {
                    progress = Some(sweep.transports.progress().map_err(Fault::local)?);
                }
                recv(sweep, id)
            }
            Kind::Local => sweep.local(id, task.bytes()).map(|()| true),
        };
        let is_done = outcome.map_err(|error| sweep.blame(id, error))?;
        sweep.window.live &= !(u32::from(is_done) << id);
    }
    // A send that is held up needs a credit, or room in its queue.
    if progress.is_none() && sweep.window.live != 0 {
        progress = Some(sweep.transports.progress().map_err(Fault::local)?);
    }
    sweep.transports.flush();
    Ok(progress == Some(true) || sweep.window.live != before)
}

#[inline(always)]
fn send(sweep: &mut Sweep<'_>, id: usize) -> Result<bool> {
    let task = &sweep.window.tasks[id];
    let Kind::Send(channel) = &task.kind else { return Ok(false) };
    let transfer = task.transfer(sweep.memories);
    let began = Began::now(sweep.is_traced);
    // SAFETY: the source lies in its buffer, earlier steps have finished writing it, and an eager
    // message has been copied once it is taken.
    let sent = unsafe {
        sweep.transports.channel(channel).send(&transfer, 0, transfer.bytes, sweep.backend)?
    };
    let Some(sent) = sent else { return Ok(false) };
    count_sent(sweep.stats, sent);
    began.end("send", Some(channel.peer()), sent.bytes);
    Ok(true)
}

#[inline(always)]
fn recv(sweep: &mut Sweep<'_>, id: usize) -> Result<bool> {
    let task = &sweep.window.tasks[id];
    let Kind::Recv(channel) = &task.kind else { return Ok(false) };
    let transfer = task.transfer(sweep.memories);
    let bytes = transfer.bytes;
    let began = Began::now(sweep.is_traced);
    // SAFETY: the destination lies in its buffer, and earlier steps have finished with it.
    let arrival = unsafe { sweep.transports.channel(channel).recv(&transfer, 0, bytes)? };
    let Some(arrival) = arrival else { return Ok(false) };
    if arrival.bytes != bytes {
        return Err(Error::Link(
            "the peer broke the protocol: a short message is not whole".into(),
        ));
    }
    let name = count_arrival(sweep.stats, task, arrival);
    if let Some(work) = arrival.data.and_then(|data| task.work(id, sweep.reduction, data, 0, bytes))
    {
        // SAFETY: as above, and the channel holds the message until the release below.
        unsafe { sweep.backend.run(&work)? };
    }
    sweep.transports.channel(channel).release(&transfer)?;
    began.end(name, Some(channel.peer()), bytes);
    Ok(true)
}
