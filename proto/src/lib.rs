//! How Ringspan's ranks find each other and move bytes.
//!
//! This crate is the layer between `ringspan`, which is what programs should use, and
//! `ringspan-verbs`. It knows nothing of algorithms. Its items are public so that `ringspan` can use
//! them, and any release may change them.
//!
//! - [`control`] is the rendezvous and the control plane, over TCP.
//! - A [`Mesh`] holds a rank's links (verbs, shared memory and TCP) and presents each peer as an
//!   ordered stream of tagged messages.
//! - [`tree`] links ranks and aggregation nodes into trees.
//! - [`memory`] is the process-wide table of memory that links may use in place.
//!
//! Nothing here blocks, apart from the thread that [`control::Service`] runs and the `sleep` methods.
//!
//! ```
//! use ringspan_proto::memory::Region;
//!
//! let region = Region::alloc(1 << 20, true)?;
//! let inside = region.start().wrapping_add(4096);
//! assert!(Region::containing(inside, 8192).is_some());
//! # Ok::<(), ringspan_proto::Error>(())
//! ```

pub mod control;
mod error;
mod filter;
mod fork;
pub mod limits;
mod link;
pub mod memory;
mod mesh;
mod relay;
mod roster;
mod shm;
mod tag;
mod tcp;
pub mod tree;
mod verbs;

pub use error::{Error, Result};
pub use filter::NameFilter;
pub use fork::{Generation, Stream};
pub use link::{Arrival, Mover, Sent, Switch, Transfer};
pub use mesh::{Channel, Held, Links, Mesh, Route};
pub use relay::Relay;
pub use roster::{Card, JobId, Roster, host_cpus};
pub use shm::Mailbox;
#[cfg(fuzzing)]
pub use shm::fuzzing;
pub use tag::{Digest, Lane, Tag, precedes};
pub use verbs::{Nic, Note};
