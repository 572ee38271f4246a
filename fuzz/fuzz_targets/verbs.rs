//! The verbs link against a bare queue pair on a simulated fabric, which sends it any handshakes,
//! addresses, immediates, grants and eager slots. A survey of the rails is sent any bytes too.

#![no_main]

use std::time::Duration;

use arbitrary::Arbitrary;
use ringspan_fuzz::{Length, PEER, Rank, Step, TAG, peer_table};
use ringspan_proto::control::Command;
use ringspan_proto::transport::verbs::{
    self, Handshake, Offer, Open, Options, PortInfo, Received, Survey, Verbs,
};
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
const FIRST_GRANT: u32 = u32::MAX - 99;

#[derive(Arbitrary, Debug)]
struct Input {
    two_queue_pairs: bool,
    small_pool: bool,
    /// Takes the place of the peer's first step.
    first_handshake: Option<AnyHandshake>,
    /// A byte of the peer's first address, and the bits to flip in it.
    damage: Option<(u8, u8)>,
    moves: Vec<Move>,
}

#[derive(Arbitrary, Debug)]
struct AnyHandshake {
    epoch: u8,
    step: AnyStep,
}

#[derive(Arbitrary, Debug)]
enum AnyStep {
    /// With the peer's true port, and counts that are near those of a new connection.
    Open {
        setbacks: u8,
        eager_arrived: u8,
        eager_consumed: u8,
        grants: i8,
    },
    Offer {
        queue_pairs: Vec<(Vec<u8>, u32)>,
        inbox: u64,
    },
    Ready(Vec<(i8, [u64; 6])>),
    /// The encoding of any step.
    Bytes(Vec<u8>),
}

impl AnyHandshake {
    /// `None` if the rank refuses it.
    fn deliver(self, transports: &mut Transports, port: &PortInfo) -> Option<()> {
        let grant_number = |count: i8| FIRST_GRANT.wrapping_add_signed(count.into());
        let encode = |step| Handshake { epoch: (self.epoch % 4).into(), step }.encode();
        let bytes = match self.step {
            AnyStep::Open { setbacks, eager_arrived, eager_consumed, grants } => {
                let grants_sent = grant_number(grants);
                let received = Received { eager_arrived, eager_consumed, grants_sent };
                encode(verbs::Step::Open(Open {
                    ports: vec![port.clone()],
                    setbacks,
                    is_lean: setbacks % 4 == 1,
                    received,
                }))
            }
            AnyStep::Offer { queue_pairs, inbox } => {
                encode(verbs::Step::Offer(Offer { queue_pairs, inbox }))
            }
            AnyStep::Ready(grants) => {
                let grant =
                    |(count, words)| (grant_number(count), bytemuck::cast::<[u64; 6], _>(words));
                encode(verbs::Step::Ready(grants.into_iter().map(grant).collect()))
            }
            AnyStep::Bytes(bytes) => [&[self.epoch % 4][..], &bytes].concat(),
        };
        transports.handle_setup(PEER, Lane::Collective, Setup::Handshake(bytes)).ok()
    }
}

fn next_step(transports: &mut Transports) -> Option<verbs::Step> {
    let Command::Handshake(_, _, bytes) = transports.poll_command()? else { return None };
    Some(Handshake::decode(&bytes).expect("the rank's own handshake can be read").step)
}

/// Three ranks survey their rails, and some of their messages have a byte changed.
fn survey(mut damage: Vec<Option<(u8, u8)>>) {
    let fabric = Fabric::new(FabricOptions::default());
    let mut surveys = [0, 1, 2].map(|rank| {
        let devices = [(); 2].map(|()| fabric.add_device(DeviceOptions::default()));
        let nics = Nic::adopt(&devices, &PortOptions::default()).unwrap();
        Survey::new(rank, peer_table([None; 3]), &[0, 1, 2], nics)
    });
    for (round, from) in (0..60).zip((0..3u32).cycle()) {
        surveys[from as usize].poll(Duration::from_secs(round));
        while let Some((to, mut bytes)) = surveys[from as usize].poll_message() {
            if let Some((at, bits)) = damage.pop().flatten() {
                let at = usize::from(at) % bytes.len();
                bytes[at] ^= bits;
            }
            if surveys[to as usize].handle(from, &bytes).is_err() {
                return;
            }
        }
    }
}

#[derive(Arbitrary, Debug)]
enum Move {
    Rank(Step),
    Handshake(AnyHandshake),
    /// This many tenths of a second pass, and the rank looks after its links.
    Repair(u8),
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
    let pairs_per_nic = 1 + usize::from(input.two_queue_pairs);
    let verbs = Verbs::new(nics, Options { rank: Some(0), pairs_per_nic, ..Options::default() });
    let mut transports = Transports::new(vec![Box::new(verbs.unwrap())]);
    let channel = transports.connect(PEER, Lane::Collective, true).ok()?;
    let Some(verbs::Step::Open(mut open)) = next_step(&mut transports) else {
        panic!("the rank starts no handshake");
    };
    // The paths are chosen by subnet, which the two ends have in common.
    let peers_port = open.ports.remove(0);
    let first = |step| AnyHandshake { epoch: 0, step };
    let usual = AnyStep::Open { setbacks: 0, eager_arrived: 0, eager_consumed: 0, grants: 0 };
    input.first_handshake.unwrap_or(first(usual)).deliver(&mut transports, &peers_port)?;
    let verbs::Step::Offer(offer) = next_step(&mut transports)? else { return None };

    let device = fabric.add_device(options);
    let (port, pd) = (device.port(&PortOptions::default()).unwrap(), device.alloc_pd().unwrap());
    let mut peer = Peer {
        pairs: Vec::new(),
        cq: device.create_cq(2048, None).unwrap(),
        memory: pd.alloc(PEER_BYTES, Access::LOCAL_WRITE | Access::REMOTE_WRITE).unwrap(),
        inbox: Remote { addr: offer.inbox, rkey: offer.queue_pairs[0].1 },
    };
    let mut addresses = Vec::new();
    for (address, _) in offer.queue_pairs {
        let mut options = QpOptions::new(&peer.cq);
        (options.recv_depth, options.inline_bytes) = (128, 192);
        let pair = pd.create_qp(&port, &options).unwrap();
        addresses.push((pair.address().to_bytes().to_vec(), peer.memory.rkey()));
        let mut pair =
            pair.connect(&QpAddress::from_bytes(&address[..QpAddress::BYTES]).unwrap()).unwrap();
        // SAFETY: the receives name no memory.
        unsafe { pair.post_recv(&[RecvRequest { id: 0, local: &[] }; 128]).unwrap() };
        peer.pairs.push(pair);
    }
    if let Some((at, bits)) = input.damage {
        addresses[0].0[usize::from(at) % QpAddress::BYTES] ^= bits;
    }
    first(AnyStep::Offer { queue_pairs: addresses, inbox: peer.memory.addr() })
        .deliver(&mut transports, &peers_port)?;
    first(AnyStep::Ready(Vec::new())).deliver(&mut transports, &peers_port)?;

    let mut rank = Rank::new(transports, channel);
    for action in input.moves {
        match action {
            Move::Rank(step) => rank.step(&step).then_some(())?,
            Move::Handshake(handshake) => handshake.deliver(&mut rank.transports, &peers_port)?,
            Move::Repair(tenths) => {
                fabric.advance(fabric.now() + Duration::from_millis(100) * tenths.into());
                rank.transports.inspect(fabric.now(), &[(channel, false)]).ok()?;
                rank.transports.repair(fabric.now()).ok()?;
            }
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

libfuzzer_sys::fuzz_target!(|input: Result<Input, Vec<Option<(u8, u8)>>>| {
    match input {
        Ok(connection) => run(connection).unwrap_or_default(),
        Err(damage) => survey(damage),
    }
});
