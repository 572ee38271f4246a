//! What can go wrong on this rank. Failures of the job are [`crate::control::Failure`]s.

use crate::Tag;

/// The result type of this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// A local failure.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A system call failed.
    #[error("cannot {action}: {source}{}", hint(source))]
    System {
        /// What was being done.
        action: String,
        /// What the system said.
        source: std::sync::Arc<std::io::Error>,
    },
    /// The RDMA device failed.
    #[error(transparent)]
    Verbs(#[from] ringspan_verbs::Error),
    /// The peer's message belongs to another call, and carries this tag.
    #[error("the peer is in another call")]
    Mismatch(Tag),
    /// The peer broke the protocol, or the connection to it failed.
    #[error("{0}")]
    Link(String),
    /// This rank's GPU failed.
    #[error("{0}")]
    Gpu(String),
    /// The host or the job lacks something that was asked for.
    #[error("{0}")]
    Unavailable(String),
    /// A list of devices names none of those that the host has.
    #[error("it matches no port of {0}")]
    Unmatched(String),
}

impl Error {
    pub(crate) fn system(action: impl std::fmt::Display, source: std::io::Error) -> Error {
        Error::System { action: action.to_string(), source: source.into() }
    }
}

fn hint(error: &std::io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE) => "; raise the open-file limit (ulimit -n)",
        Some(libc::ENOMEM) => "; free some memory, or raise the limit on it (ulimit -v)",
        Some(libc::EADDRINUSE) => "; another program listens there, so choose another port",
        Some(libc::EADDRNOTAVAIL) => "; this host has no such address",
        _ => "",
    }
}

/// Says what a failed system call was for.
pub(crate) trait During<T> {
    fn during(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> During<T> for std::result::Result<T, E> {
    fn during(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| Error::system(action, error.into()))
    }
}

#[cold]
pub(crate) fn violation(what: &str) -> Error {
    Error::Link(format!("the peer broke the protocol: {what}"))
}
