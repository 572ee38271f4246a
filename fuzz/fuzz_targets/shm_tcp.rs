//! The shared-memory link against a neighbour that posts any descriptors and writes anything into both
//! rings, and the TCP link against any stream of bytes.

#![no_main]

use std::io::{Read, Write};

use arbitrary::Arbitrary;
use ringspan_fuzz::{Length, PEER, PEER_RANK, Rank, Step, TAG, peer_table};
use ringspan_proto::Lane;
use ringspan_proto::transport::shm::fuzzing::{Enclosure, Neighbour, stream_pair};
use ringspan_proto::transport::shm::{Mailbox, Shm};
use ringspan_proto::transport::tcp::Tcp;
use ringspan_proto::transport::{Setup, Transport, Transports};

#[derive(Arbitrary, Debug)]
enum Input {
    Shm(Vec<ShmMove>),
    Tcp(Vec<TcpMove>),
}

#[derive(Arbitrary, Debug)]
enum ShmMove {
    Rank(Step),
    /// The descriptor message that opens a connection.
    Open,
    /// A descriptor message that shares the neighbour's region under this id.
    Share(u8),
    DescriptorMessage {
        from: u32,
        lane: u16,
        kind: u16,
        arguments: [u64; 2],
        enclosure: u8,
    },
    /// The next cell, with a body that is plausible or else anything.
    Cell {
        kind: u8,
        bytes: Length,
        region: u8,
        offset: Length,
        body: Option<[u64; 2]>,
    },
    /// A word at the start of the neighbour's ring: its counter, flags and first cells.
    Scribble(u16, u32),
    /// The same in the rank's own ring.
    ScribbleBack(u8, u32),
    /// Says that this many more cells of the rank's ring are consumed.
    Consume(u8),
}

#[derive(Arbitrary, Debug)]
enum TcpMove {
    Rank(Step),
    Header(Length),
    Bytes(Vec<u8>),
    Zeros(Length),
    Read(Length),
    Close,
}

fn new_rank(transport: impl Transport + 'static) -> Rank {
    let mut transports = Transports::new(vec![Box::new(transport)]);
    let channel = transports.connect(PEER, Lane::Collective, true).unwrap();
    Rank::new(transports, channel)
}

fn shm(moves: Vec<ShmMove>) {
    let [own, theirs] = [(); 2].map(|()| Mailbox::open().unwrap());
    let nodes = [Some(own.identity()), Some(theirs.identity()), None];
    let mut peer = Neighbour::new(theirs, own.identity().1, peer_table(nodes).job);
    let mut rank = new_rank(Shm::new(own, peer_table(nodes), 0, 0));
    for action in moves {
        match action {
            ShmMove::Rank(step) if !rank.step(&step) => return,
            ShmMove::Rank(_) => {}
            ShmMove::Open => {
                peer.post((PEER_RANK, 0, 1), [peer.ring_address(), 0], Enclosure::Ring)
            }
            ShmMove::Share(id) => peer.post((PEER_RANK, 0, 2), [id.into(), 0], Enclosure::Region),
            ShmMove::DescriptorMessage { from, lane, kind, arguments, enclosure } => {
                let all = [Enclosure::Ring, Enclosure::Region, Enclosure::Socket];
                peer.post((from, lane, kind), arguments, all[usize::from(enclosure) % all.len()]);
            }
            ShmMove::Cell { kind, bytes, region, offset, body } => {
                let (kind, offset) = (u32::from(kind) % 4, u64::from(offset.bytes()));
                let plausible = match kind {
                    2 => [peer.ring_address() + offset, 0],
                    _ => [region.into(), offset],
                };
                peer.publish(kind << 30 | bytes.bytes(), &TAG, body.unwrap_or(plausible));
            }
            ShmMove::Scribble(word, value) => peer.scribble(word, value),
            ShmMove::ScribbleBack(word, value) => peer.scribble_back(word, |_| value),
            ShmMove::Consume(cells) => peer.scribble_back(0, |old| old.wrapping_add(cells.into())),
        }
    }
}

/// A socket that is full or empty takes or gives nothing, which is no fault of the rank's.
fn tcp(moves: Vec<TcpMove>) {
    let mut rank = new_rank(Tcp::on_several_interfaces(0));
    let (stream, mut peer) = stream_pair();
    rank.transports.handle_setup(PEER, Lane::Collective, Setup::Stream(0, stream)).unwrap();
    for action in moves {
        let _ = match action {
            TcpMove::Rank(step) if !rank.step(&step) => return,
            TcpMove::Rank(_) => continue,
            TcpMove::Header(length) => {
                let length = u64::from(length.bytes()).to_le_bytes();
                peer.write(&[bytemuck::bytes_of(&TAG), &length].concat())
            }
            TcpMove::Bytes(bytes) => peer.write(&bytes),
            TcpMove::Zeros(length) => peer.write(&vec![0; length.bytes() as usize]),
            TcpMove::Read(length) => peer.read(&mut vec![0; length.bytes() as usize]),
            TcpMove::Close => peer.shutdown(std::net::Shutdown::Both).map(|()| 0),
        };
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Shm(moves) => shm(moves),
    Input::Tcp(moves) => tcp(moves),
});
