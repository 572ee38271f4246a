//! Where a rank listens, and what else may come there.

use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use ringspan_tests::{Rig, is_emulated, on_processes};
use socket2::SockRef;

use crate::process::{Limit, listeners};
use crate::{duplicate, exercise};

on_processes!(
    a_rank_listens_at_one_address,
    a_flood_neither_stalls_nor_starves_a_rank,
    half_finished_handshakes_leave_a_rank_its_descriptors,
);

/// Far fewer than a flood holds.
const OPEN_FILES: usize = 128;

/// What a stranger says before it falls silent: nothing, the start of a greeting, HTTP and TLS.
const PROBES: [&[u8]; 4] =
    [b"", b"RING", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n", b"\x16\x03\x01\x02\x00\x01"];

fn a_rank_listens_at_one_address(rig: Rig) {
    rig.job(3).run(|mut comm| {
        exercise(&mut comm);
        let found = listeners();
        assert!(matches!(found[..], [addr] if addr.ip() == Ipv4Addr::LOCALHOST), "{found:?}");
    });
}

/// Makes hundreds of connections. Some are reset at once, as by a port scanner.
fn flood(target: SocketAddr) -> Vec<TcpStream> {
    let connect = |index: usize| {
        let mut stream = TcpStream::connect(target).unwrap();
        // The rank may have hung up already.
        let _ = stream.write_all(PROBES[index % PROBES.len()]);
        SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
        (!index.is_multiple_of(7)).then_some(stream)
    };
    (0..6 * OPEN_FILES).filter_map(connect).collect()
}

/// Rank 2 plays the strangers. It floods rank 0 at the rendezvous, and then ranks 0 and 1 at the
/// ports for their peers: while they make their connections, and while they use them.
fn a_flood_neither_stalls_nor_starves_a_rank(rig: Rig) {
    rig.job(3).launch(|mut start| {
        let floods = start.config.rank == 2;
        Limit::OpenFiles.set(if floods { 4096 } else { OPEN_FILES });
        if !is_emulated() {
            // It is no good to wait until the strangers are dropped for their silence, after 10 s.
            start.config.timeout = Duration::from_secs(9);
        }
        let _at_rendezvous = floods.then(|| flood(start.config.addr.parse().unwrap()));
        let mut parent = start.connect().unwrap();

        let mut comm = duplicate(&mut parent);
        let own = listeners()[0];
        let mut ports = [0; 3];
        parent.all_gather(&[own.port()], &mut ports).unwrap();
        let flood_both =
            || floods.then(|| [0, 1].map(|rank| flood((own.ip(), ports[rank]).into())));
        let before_calls = flood_both();
        parent.barrier().unwrap();
        exercise(&mut comm);
        drop(before_calls);
        thread::scope(|scope| {
            let _during_calls = scope.spawn(flood_both);
            (0..3).for_each(|_| exercise(&mut comm));
        });
        // The ports must stay the ranks' until the flood is over.
        comm.barrier().unwrap();
    });
}

/// Rank 1 greets rank 0 more often than that has descriptors, and never goes on.
fn half_finished_handshakes_leave_a_rank_its_descriptors(rig: Rig) {
    rig.job(2).launch(|start| {
        let floods = start.config.rank == 1;
        Limit::OpenFiles.set(if floods { 4096 } else { OPEN_FILES });
        let mut comm = start.connect().unwrap();
        let (own, mut ports) = (listeners()[0], [0; 2]);
        comm.all_gather(&[own.port()], &mut ports).unwrap();
        let greet = |_| {
            let mut stream = TcpStream::connect((own.ip(), ports[0])).unwrap();
            stream.write_all(&[b"RINGSPAN".as_slice(), &[0; 20]].concat()).unwrap();
            stream
        };
        let _strangers = floods.then(|| Vec::from_iter((0..OPEN_FILES).map(greet)));
        comm.barrier().unwrap();
        thread::sleep(Duration::from_millis(200));
        let files = Result::<Vec<_>, _>::from_iter((0..32).map(|_| File::open("/dev/null")));
        drop(files.unwrap());
        // Its connections queue behind the strangers.
        exercise(&mut duplicate(&mut comm));
    });
}
