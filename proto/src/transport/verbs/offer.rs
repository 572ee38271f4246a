//! Makes a connection's queue pairs on the paths that its ends have chosen, and connects them to the
//! peer's.

use ringspan_verbs::{Ece, PreparedQueuePair, QpAddress, Remote};

use super::Options;
use super::adapter::{Adapters, Share};
use super::connection::Connection;
use super::handshake::Offer;
use super::pairing::Path;
use super::queue_pair::{Facts, QueuePair, RequestId};
use crate::limits::MAX_QUEUE_PAIRS;
use crate::limits::verbs::Depths;
use crate::{Error, Nic, Result};

/// Queue pairs that have been offered to the peer, each with its NIC's place in the list.
#[derive(Default)]
pub(super) struct Offered(Vec<(PreparedQueuePair, usize, Depths, Share)>);

/// Why queue pairs have not been connected.
pub(super) enum Refusal {
    /// A path that was expected to work does not, just now.
    NoPath(String),
    Fault(Error),
}

impl Offered {
    /// Makes queue pairs for chunks, which take the paths in turn, after any that is only for notices.
    /// There must be at least one path.
    pub(super) fn new(
        paths: &[Path],
        connection: &mut Connection,
        adapters: &mut Adapters,
        options: &Options,
    ) -> Result<(Offered, Offer)> {
        let count = paths.len().saturating_mul(options.pairs_per_nic).clamp(1, MAX_QUEUE_PAIRS);
        let (mut own, mut offer) = (Vec::new(), Offer { queue_pairs: Vec::new(), inbox: 0 });
        let sizes = connection.sizes();
        let for_notices = sizes.chunks.map(|_| (&paths[0], sizes.notices));
        let for_chunks = paths.iter().cycle().map(|it| (it, sizes.chunks.unwrap_or(sizes.notices)));
        for (path, depths) in for_notices.into_iter().chain(for_chunks.take(count)) {
            let inbox = connection.inbox(adapters.nics(), path.own)?;
            let (queue_pair, share) = adapters.create_qp(path.own, depths, options)?;
            offer.queue_pairs.push((encode(&queue_pair, options), inbox.rkey));
            offer.inbox = inbox.addr;
            own.push((queue_pair, path.own, depths, share));
        }
        Ok((Offered(own), offer))
    }

    /// Connects as many queue pairs as both ends have. `id` gives the id of the one at each place.
    pub(super) fn connect(
        self,
        peers: &Offer,
        id: impl Fn(usize) -> RequestId,
        nics: &[Nic],
        options: &Options,
    ) -> std::result::Result<Vec<QueuePair>, Refusal> {
        // Every queue pair must take any write, since it may have to stand in for any other.
        let max_message_bytes = nics.iter().map(|it| it.port.max_message_bytes()).min();
        let mut queue_pairs = Vec::new();
        for ((prepared, nic, depths, share), (address, rkey)) in
            self.0.into_iter().zip(&peers.queue_pairs)
        {
            let connected = connect(prepared, address, options).map_err(|error| {
                match is_unreachable(&error) || nics[nic].has_changed() {
                    true => Refusal::NoPath(error.to_string()),
                    false => Refusal::Fault(error.into()),
                }
            })?;
            let facts = Facts {
                id: id(queue_pairs.len()),
                nic,
                depths,
                max_message_bytes: max_message_bytes.unwrap_or(0),
                routes_adaptively: options.adaptive_routing.unwrap_or(nics[nic].is_infiniband()),
                peer_inbox: Remote { addr: peers.inbox, rkey: *rkey },
                _share: share,
            };
            queue_pairs.push(QueuePair::new(connected, facts).map_err(Refusal::Fault)?);
        }
        Ok(queue_pairs)
    }
}

/// A queue pair as it is offered: its address, and if it has ECE then its vendor and options, each in
/// four little-endian bytes.
fn encode(queue_pair: &PreparedQueuePair, options: &Options) -> Vec<u8> {
    let ece = options.negotiates_ece.then(|| queue_pair.ece()).flatten();
    let ece = ece.into_iter().flat_map(|ece| [ece.vendor, ece.options]);
    queue_pair.address().to_bytes().into_iter().chain(ece.flat_map(u32::to_le_bytes)).collect()
}

fn connect(
    own: PreparedQueuePair,
    peer: &[u8],
    options: &Options,
) -> ringspan_verbs::Result<ringspan_verbs::QueuePair> {
    let (address, ece) = match peer.split_at_checked(QpAddress::BYTES) {
        Some((address, &[a, b, c, d, e, f, g, h])) => {
            let [vendor, options] = [[a, b, c, d], [e, f, g, h]].map(u32::from_le_bytes);
            (address, Some(Ece { vendor, options }))
        }
        _ => (peer, None),
    };
    own.connect_with_ece(&QpAddress::from_bytes(address)?, ece.filter(|_| options.negotiates_ece))
}

/// Whether a queue pair could not be connected because the peer's address has no route just now.
fn is_unreachable(error: &ringspan_verbs::Error) -> bool {
    use libc::{EHOSTUNREACH, ENETDOWN, ENETUNREACH, ETIMEDOUT};
    matches!(error.errno(), Some(ETIMEDOUT | ENETUNREACH | EHOSTUNREACH | ENETDOWN))
}
