//! Fabrics on which not every NIC reaches every other.

use std::time::Duration;

use ringspan::Error;
use ringspan::sim::{Cluster, Fault, LinkLayer, Options};

use crate::call::{Call, Kind};
use crate::job::{Job, seeded};

/// A job in which `rail_of` gives the rail of each NIC of each host.
fn cabled(ranks: usize, nics: usize, rail_of: impl Fn(usize, usize) -> usize) -> Options {
    let mut options = seeded(ranks, ranks as u64);
    options.nics = nics;
    for (host, nic) in (0..ranks).flat_map(|host| (0..nics).map(move |nic| (host, nic))) {
        let rail = rail_of(host, nic).try_into().unwrap();
        options.faults.push((Duration::ZERO, Fault::Recable(host, nic, rail)));
    }
    options
}

/// Has every pair exchange chunks, and says for each rank which of its NICs have carried some. A wrong
/// pairing would cost a repair, which takes most of a second.
fn nics_in_use(job: &mut Job) -> Vec<Vec<bool>> {
    let (before, elems) = (job.bytes_sent(), job.size() * 70_000);
    Call::new(job, Kind::AllToAll, elems).check::<u32>(job);
    assert!(job.elapsed() < Duration::from_millis(50), "{:?}", job.elapsed());
    job.carriers_since(&before)
}

#[test]
fn hosts_may_number_their_rails_differently() {
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let mut options = cabled(7, 3, |host, nic| (host + nic) % 3);
        options.device.link_layer = link_layer;
        assert_eq!(nics_in_use(&mut Job::start(&options)), [[true; 3]; 7]);
    }
}

#[test]
fn eight_rails_are_found_in_any_order() {
    let mut job = Job::start(&cabled(3, 8, |host, nic| (host * 3 + nic * (2 * host + 1)) % 8));
    let before = job.bytes_sent();
    Call::new(&mut job, Kind::AllToAll, 900_000).check::<u32>(&mut job);
    assert!(job.elapsed() < Duration::from_millis(50), "{:?}", job.elapsed());
    assert_eq!(job.carriers_since(&before), [[true; 8]; 3]);
}

#[test]
fn a_port_that_leads_nowhere_is_left_out() {
    let is_dead_end = |host, nic| [(0, 0), (3, 0), (4, 1), (8, 0)].contains(&(host, nic));
    let rail_of = |host, nic| if is_dead_end(host, nic) { 100 + host } else { nic };
    let expected = (0..10).map(|host| [0, 1, 2].map(|nic| !is_dead_end(host, nic)));
    assert_eq!(nics_in_use(&mut Job::start(&cabled(10, 3, rail_of))), Vec::from_iter(expected));
}

#[test]
fn hosts_may_be_cabled_to_each_other_without_a_switch() {
    for ranks in [3, 7] {
        let cable = |host: usize, nic: usize| {
            let peer = (host + 1 + nic) % ranks;
            host.min(peer) * ranks + host.max(peer)
        };
        let mut job = Job::start(&cabled(ranks, ranks - 1, cable));
        assert_eq!(nics_in_use(&mut job), vec![vec![true; ranks - 1]; ranks]);
    }
}

#[test]
fn groups_made_by_split_and_shrink_know_their_rails_too() {
    let mut job = Job::start(&cabled(6, 2, |host, nic| (host + nic) % 2));
    assert!(job.split(&[0, 0, 1, 0, 0, 1]).iter().all(Result::is_ok));
    assert_eq!(nics_in_use(&mut job), [[true; 2]; 4]);
    job.inject(Duration::ZERO, Fault::Kill(0)).unwrap();
    job.idle(Duration::from_millis(1));
    job.shrink();
    assert_eq!(nics_in_use(&mut job), [[true; 2]; 3]);
}

/// In the second case each host reaches its four nearest, so only a further pass finds the gap.
#[test]
fn ranks_that_nothing_connects_are_named_at_the_start() {
    let in_halves = cabled(6, 1, |host, _| host / 3);
    let in_a_band = cabled(6, 4, |host, nic| match nic {
        0 | 1 => 2 * host + nic,
        _ => 2 * ((host + 7 - nic) % 6) + nic - 2,
    });
    for options in [in_halves, in_a_band] {
        let mut job = Job::start(&options);
        for result in Call::new(&mut job, Kind::Barrier, 0).run::<u32>(&mut job) {
            let Err(Error::Link { call, rank, peer: Some(peer), reason, .. }) = &result else {
                panic!("{result:?}");
            };
            assert!(call.name == "start-up" && rank.rank / 3 != peer / 3, "{result:?}");
            assert!(reason.starts_with("nothing gets from sim"), "{reason}");
        }
        assert!(job.now() < Duration::from_secs(5), "{:?}", job.now());
    }
}

#[test]
fn a_rank_makes_as_few_probes_in_a_large_job_as_in_a_small_one() {
    for ranks in [8, 128] {
        let cluster = Cluster::new(&cabled(ranks, 2, |_, nic| nic)).unwrap();
        let stats = |device| cluster.fabric().stats(device);
        for rank in 0..ranks {
            let probes = cluster.devices(rank).iter().map(|it| stats(it).work_requests);
            assert_eq!(probes.sum::<u64>(), 4 * 4, "four paths to each of four peers");
            assert!(cluster.devices(rank).iter().all(|it| stats(it).queue_pairs == 0));
        }
    }
}
