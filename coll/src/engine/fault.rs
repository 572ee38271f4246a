//! The error with which a call stops.

use ringspan_proto::{Error, Peer, Tag};

/// The error of a channel or a backend, with the peer and the message that it concerns.
pub(crate) struct Fault {
    pub(crate) peer: Option<Peer>,
    pub(crate) tag: Option<Tag>,
    pub(crate) error: Error,
}

impl Fault {
    /// It is boxed so that results stay small on the path of a chunk.
    #[cold]
    pub(crate) fn new(peer: Option<Peer>, tag: Option<Tag>, error: Error) -> Box<Fault> {
        Box::new(Fault { peer, tag, error })
    }

    /// One that concerns no peer.
    #[cold]
    pub(crate) fn local(error: Error) -> Box<Fault> {
        Fault::new(None, None, error)
    }
}
