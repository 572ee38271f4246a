//! The verbs link against a bare queue pair on a simulated fabric, which sends it any handshakes,
//! addresses, immediates, grants and eager slots.

#![no_main]

use std::time::Duration;

use arbitrary::Arbitrary;
use ringspan_fuzz::{Length, PEER, Rank, Step, TAG};
use ringspan_proto::control::Command;
use ringspan_proto::transport::verbs::{Handshake, Verbs};
use ringspan_proto::transport::{Setup, Transports};
use ringspan_proto::{Lane, Nic};
use ringspan_verbs::sim::{DeviceOptions, Drive, Fabric, FabricOptions};
use ringspan_verbs::{
    Access, Completion, CompletionQueue, MemoryRegion, Opcode, PortOptions, QpAddress, QpOptions,
    QueuePair, RecvRequest, Remote, SendFlags, SendRequest, Sge,
};

/// Room for the longest message, and so for an inbox.
const PEER_BYTES: usize = 1 << 20;
const GRANT_BYTES: u64 = 48;
const GRANTS: u64 = 32;

#[derive(Arbitrary, Debug)]
struct Input {
    two_queue_pairs: bool,
    small_pool: bool,
    /// Comes before the rank opens its end.
    early_handshake: Option<AnyHandshake>,
    /// A byte of the peer's first address, and the bits to flip in it.
    damage: Option<(u8, u8)>,
    moves: Vec<Move>,
}

#[derive(Arbitrary, Debug)]
enum AnyHandshake {
    Offer { queue_pairs: Vec<Vec<u8>>, addr: u64, rkey: u32 },
    Ready,
    Bytes(Vec<u8>),
}

impl AnyHandshake {
    /// `None` if the rank refuses it.
    fn deliver(self, transports: &mut Transports) -> Option<()> {
        let bytes = match self {
            AnyHandshake::Offer { queue_pairs, addr, rkey } => {
                Handshake::Offer { queue_pairs, addr, rkey }.encode()
            }
            AnyHandshake::Ready => Handshake::Ready.encode(),
            AnyHandshake::Bytes(bytes) => bytes,
        };
        transports.handle_setup(PEER, Lane::Collective, Setup::Handshake(bytes)).ok()
    }
}

#[derive(Arbitrary, Debug)]
enum Move {
    Rank(Step),
    Handshake(AnyHandshake),
    /// Any bytes, anywhere in the rank's inbox.
    Write(u16, Vec<u8>),
    /// The same grant in every place of the inbox, to be announced later.
    Grants {
        bytes: Length,
        queue_pair: u8,
        place: Option<(u64, u32)>,
    },
    /// An immediate, by its fields.
    Announce {
        is_second_pair: bool,
        kind: u8,
        consumed: u8,
        value: Length,
    },
    Immediate(u32),
    /// Takes a receive without an immediate.
    Send,
}

struct Peer {
    pairs: Vec<QueuePair>,
    cq: CompletionQueue,
    memory: MemoryRegion,
    inbox: Remote,
}

impl Peer {
    /// A queue pair that has failed or is full takes nothing, which is no fault of the rank's.
    fn post(&mut self, queue_pair: usize, opcode: Opcode, bytes: &[u8]) {
        let local = [Sge { addr: bytes.as_ptr() as u64, bytes: bytes.len() as u32, lkey: 0 }];
        let local = &local[..usize::from(!bytes.is_empty())];
        let request =
            SendRequest { id: 0, opcode, local, flags: SendFlags::INLINE | SendFlags::SIGNALED };
        let queue_pair = queue_pair % self.pairs.len();
        // SAFETY: inline data is copied before the post returns.
        let _ = unsafe { self.pairs[queue_pair].post_send(&[request]) };
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) {
        let remote = Remote { addr: self.inbox.addr + offset, ..self.inbox };
        self.post(0, Opcode::Write(remote), &bytes[..bytes.len().min(192)]);
    }

    fn announce(&mut self, queue_pair: usize, imm: u32) {
        self.post(queue_pair, Opcode::WriteWithImm(self.inbox, imm), &[]);
    }

    fn grant(&mut self, bytes: u32, queue_pair: u8, place: Option<(u64, u32)>) {
        let (addr, rkey) = place.unwrap_or((self.memory.addr(), self.memory.rkey()));
        let words = [rkey, bytes, queue_pair.into(), 0];
        let grant =
            [bytemuck::bytes_of(&TAG), &addr.to_le_bytes(), bytemuck::bytes_of(&words)].concat();
        (0..GRANTS).step_by(4).for_each(|at| self.write(at * GRANT_BYTES, &grant.repeat(4)));
    }
}

/// `None` once the rank has refused something.
fn run(input: Input) -> Option<()> {
    let fabric = Fabric::new(FabricOptions { drive: Drive::Stepped, ..Default::default() });
    let pin_limit_bytes = input.small_pool.then_some(1 << 20);
    let options = DeviceOptions { max_message_bytes: 48 << 10, ..Default::default() };
    let own = fabric.add_device(DeviceOptions { pin_limit_bytes, ..options.clone() });
    let nics = Nic::adopt(&[own], &PortOptions::default()).unwrap();
    let verbs = Verbs::new(nics, 1 + usize::from(input.two_queue_pairs)).unwrap();
    let mut transports = Transports::new(vec![Box::new(verbs)]);
    if let Some(handshake) = input.early_handshake {
        handshake.deliver(&mut transports)?;
    }
    let channel = transports.connect(PEER, Lane::Collective, true).ok()?;
    let Some(Command::Handshake(_, _, offer)) = transports.poll_command() else {
        panic!("the rank starts no handshake");
    };
    let Some(Handshake::Offer { queue_pairs, addr, rkey }) = Handshake::decode(&offer) else {
        panic!("the rank makes no offer");
    };

    let device = fabric.add_device(options);
    let (port, pd) = (device.port(&PortOptions::default()).unwrap(), device.alloc_pd().unwrap());
    let mut peer = Peer {
        pairs: Vec::new(),
        cq: device.create_cq(2048, None).unwrap(),
        memory: pd.alloc(PEER_BYTES, Access::LOCAL_WRITE | Access::REMOTE_WRITE).unwrap(),
        inbox: Remote { addr, rkey },
    };
    let mut addresses = Vec::new();
    for address in queue_pairs {
        let mut options = QpOptions::new(&peer.cq);
        (options.recv_depth, options.inline_bytes) = (128, 192);
        let pair = pd.create_qp(&port, &options).unwrap();
        addresses.push(pair.address().to_bytes().to_vec());
        let mut pair = pair.connect(&QpAddress::from_bytes(&address).unwrap()).unwrap();
        // SAFETY: the receives name no memory.
        unsafe { pair.post_recv(&[RecvRequest { id: 0, local: &[] }; 128]).unwrap() };
        peer.pairs.push(pair);
    }
    if let Some((at, bits)) = input.damage {
        addresses[0][usize::from(at) % QpAddress::BYTES] ^= bits;
    }
    let (addr, rkey) = (peer.memory.addr(), peer.memory.rkey());
    AnyHandshake::Offer { queue_pairs: addresses, addr, rkey }.deliver(&mut transports)?;

    let mut rank = Rank::new(transports, channel);
    for action in input.moves {
        match action {
            Move::Rank(step) => rank.step(&step).then_some(())?,
            Move::Handshake(handshake) => handshake.deliver(&mut rank.transports)?,
            Move::Write(offset, bytes) => peer.write(offset.into(), &bytes),
            Move::Grants { bytes, queue_pair, place } => {
                peer.grant(bytes.bytes(), queue_pair, place)
            }
            Move::Announce { is_second_pair, kind, consumed, value } => {
                let imm = u32::from(kind) << 30 | u32::from(consumed) << 22 | value.bytes();
                peer.announce(is_second_pair.into(), imm);
            }
            Move::Immediate(imm) => peer.announce(0, imm),
            Move::Send => peer.post(0, Opcode::Send, &[]),
        }
        fabric.advance(fabric.now() + Duration::from_millis(1));
        let _ = peer.cq.poll(&mut [Completion::default(); 64]);
    }
    Some(())
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    run(input);
});
