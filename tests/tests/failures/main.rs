//! Every way for a call or the start-up to fail must end it, with the cause and the rank.

mod arguments;
mod departures;
mod disagreements;
mod forks;
mod links;
mod meeting;
mod messages;
mod ports;
mod recovery;
mod rivals;
mod sends;
mod splits;
mod startup;

use ringspan::{Communicator, Error};

/// Another communicator of the same ranks, for a test to poison.
fn duplicate(comm: &mut Communicator) -> Communicator {
    comm.split(Some(0), 0).unwrap().unwrap()
}

#[track_caller]
fn assert_mentions(error: &Error, parts: &[&str]) {
    let message = error.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
}
