//! The error type, and how a refusal reaches the other ranks.

use ringspan::Communicator;

/// The result type of this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A front end has found this rank's arguments wrong. It means what
    /// [`ringspan::Error::Argument`] does.
    #[error("{call}: {reason}")]
    Argument {
        /// The call.
        call: &'static str,
        /// What is wrong, with the values.
        reason: String,
    },
    /// The host refused something that a front end needs.
    #[error("{0}")]
    System(String),
    /// The library's own error.
    #[error(transparent)]
    Library(#[from] ringspan::Error),
}

/// Stands in for a call whose arguments a front end cannot pass on, and gives its error. `call` is
/// as from [`Operation::name`](ringspan::untyped::Operation::name).
///
/// Merely to return an error would let this rank's next collective pair with the one that its peers
/// have entered.
#[cold]
pub fn refuse(comm: &mut Communicator, call: &'static str, reason: String) -> Error {
    match comm.refuse(call, reason) {
        // The library has one name for a send, a receive and both.
        ringspan::Error::Argument { reason, .. } => Error::Argument { call, reason },
        poison => poison.into(),
    }
}
