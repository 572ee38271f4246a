//! How a connection is made. Each end offers its queue pairs without waiting for the other, connects
//! them once it has the other's offer, and then says that it is ready.

use ringspan_verbs::{Access, MemoryRegion, PreparedQueuePair, QpAddress, Remote};

use super::connection::Connection;
use super::path::{Path, RequestId};
use super::wire::box_bytes;
use super::{End, Note, VerbsLink};
use crate::error::violation;
use crate::limits::MAX_PATHS;
use crate::limits::verbs::{EAGER_SLOTS, PAIR_EAGER_SLOTS};
use crate::{Lane, Result};

pub(super) enum State {
    Unopened,
    /// The peer got there first.
    Invited(Offer),
    Offered(Vec<PreparedQueuePair>, MemoryRegion),
    Connected(Box<Connection>),
}

pub(super) struct Offer {
    paths: Vec<QpAddress>,
    inbox: Remote,
}

fn eager_slots(lane: Lane) -> u8 {
    match lane {
        Lane::Collective => EAGER_SLOTS,
        Lane::Pair => PAIR_EAGER_SLOTS,
    }
}

impl VerbsLink {
    fn find(&mut self, peer: u32, lane: Lane) -> usize {
        *self.by_peer.entry((peer, lane)).or_insert_with(|| {
            self.ends.push(End { peer, lane, state: State::Unopened, fault: None });
            self.ends.len() - 1
        })
    }

    /// Makes this end's queue pairs and offers them. Called once for each peer and lane.
    pub(crate) fn open(&mut self, peer: u32, lane: Lane) -> Result<usize> {
        let index = self.find(peer, lane);
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let boxes = self.rails[0].nic.domain.pd.alloc(2 * box_bytes(eager_slots(lane)), access)?;
        let rails = self.rails.len();
        let pairs = (0..self.paths).map(|path| self.rails[path % rails].create_qp());
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        let paths = pairs.iter().map(|pair| pair.address().to_bytes().to_vec()).collect();
        let offer = Note::Offer { paths, addr: boxes.addr(), rkey: boxes.rkey() };
        self.notes.push_back((peer, lane, offer));
        match std::mem::replace(&mut self.ends[index].state, State::Unopened) {
            State::Invited(offer) => self.connect(index, pairs, boxes, &offer)?,
            _ => self.ends[index].state = State::Offered(pairs, boxes),
        }
        Ok(index)
    }

    pub(crate) fn handle_note(&mut self, peer: u32, lane: Lane, note: Note) -> Result<()> {
        let index = self.find(peer, lane);
        let state = &mut self.ends[index].state;
        match (note, &mut *state) {
            (Note::Ready, State::Connected(connection)) => connection.ready = true,
            (Note::Offer { paths, addr, rkey }, State::Unopened | State::Offered(..))
                if (1..=MAX_PATHS).contains(&paths.len()) =>
            {
                let paths = paths.iter().map(|path| QpAddress::from_bytes(path));
                let paths = paths.collect::<std::result::Result<_, _>>()?;
                let offer = Offer { paths, inbox: Remote { addr, rkey } };
                match std::mem::replace(state, State::Unopened) {
                    State::Offered(pairs, boxes) => self.connect(index, pairs, boxes, &offer)?,
                    _ => *state = State::Invited(offer),
                }
            }
            _ => return Err(violation("an unexpected step in setting up a connection")),
        }
        Ok(())
    }

    /// Connects as many queue pairs as both ends have.
    fn connect(
        &mut self,
        index: usize,
        pairs: Vec<PreparedQueuePair>,
        boxes: MemoryRegion,
        offer: &Offer,
    ) -> Result<()> {
        let mut paths = Vec::new();
        for (path, (pair, remote)) in pairs.into_iter().zip(&offer.paths).enumerate() {
            let nic = path % self.rails.len();
            let max_bytes = self.rails[nic].nic.port.max_message_bytes();
            paths.push(Path::new(
                pair.connect(remote)?,
                RequestId::new(index, path),
                nic,
                max_bytes,
            )?);
        }
        let end = &mut self.ends[index];
        end.state = State::Connected(Box::new(Connection::new(
            paths,
            boxes,
            offer.inbox,
            eager_slots(end.lane),
        )));
        self.notes.push_back((end.peer, end.lane, Note::Ready));
        Ok(())
    }
}
