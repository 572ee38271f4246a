//! What the tests of the start-up share: an address to meet at, and ranks as threads.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ringspan::{Communicator, Config, Error, Op, Result};
use socket2::{Domain, Socket, Type};

use crate::assert_mentions;

pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// An address at which nothing listens yet, and whose port the system will give to nobody else.
pub(crate) struct Meeting {
    pub(crate) addr: SocketAddr,
    _reservation: Socket,
}

impl Meeting {
    pub(crate) fn at(ip: IpAddr) -> std::io::Result<Meeting> {
        let any_port = SocketAddr::new(ip, 0);
        let socket = Socket::new(Domain::for_address(any_port), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&any_port.into())?;
        Ok(Meeting { addr: socket.local_addr()?.as_socket().unwrap(), _reservation: socket })
    }

    pub(crate) fn new() -> Meeting {
        Meeting::at(Ipv4Addr::LOCALHOST.into()).unwrap()
    }

    pub(crate) fn config(&self, rank: usize, size: usize) -> Config {
        let mut config = Config::new(rank, size, self.addr);
        (config.timeout, config.secret) = (PATIENCE, "the right one".to_owned());
        config.job_name = "test".to_owned();
        config
    }
}

/// Joins, and proves that the group works.
pub(crate) fn join(config: Config) -> Result<()> {
    let mut comm = Communicator::new(config)?;
    let mut bits = [1u64 << comm.rank()];
    comm.all_reduce_in_place(&mut bits, Op::Sum)?;
    assert_eq!(bits, [(1 << comm.size()) - 1]);
    Ok(())
}

pub(crate) fn start(config: Config) -> JoinHandle<Result<()>> {
    thread::spawn(move || join(config))
}

pub(crate) fn run(configs: impl IntoIterator<Item = Config>) -> Vec<Result<()>> {
    let ranks: Vec<_> = configs.into_iter().map(start).collect();
    ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
}

#[track_caller]
pub(crate) fn assert_all_refused(outcomes: Vec<Result<()>>, shown: &[&str]) {
    for outcome in outcomes {
        let Err(error @ Error::Startup { .. }) = &outcome else { panic!("{outcome:?}") };
        assert_mentions(error, shown);
    }
}
