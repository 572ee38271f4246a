//! Fabrics on which not every NIC reaches every other.

use std::time::Duration;

use ringspan::Error;
use ringspan::sim::{Cluster, Fault, LinkLayer, Options, Request};

use crate::call::{Call, KINDS, Kind};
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

/// Three nodes of three ranks, each with a NIC of its own. The nodes number their rails differently.
fn isolated(names_one_nic: bool) -> Job {
    let mut options = cabled(9, 3, |host, nic| (host / 3 + nic) % 3);
    options.ranks_per_node = 3;
    options.names_one_nic = names_one_nic;
    Job::start(&options)
}

#[test]
fn isolated_rails_share_every_large_call_however_they_are_numbered() {
    for names_one_nic in [false, true] {
        let mut job = isolated(names_one_nic);
        KINDS[..KINDS.len() - 1]
            .iter()
            .for_each(|kind| Call::new(&mut job, *kind, 50).check::<u32>(&mut job));
        for kind in [Kind::AllReduce, Kind::ReduceScatter, Kind::AllGather, Kind::AllToAll] {
            let before = job.bytes_sent();
            Call::new(&mut job, kind, 1 << 21).check::<u32>(&mut job);
            assert_eq!(job.carriers_since(&before), [[true; 3]; 9], "{kind:?}");
        }
        assert!((0..9).all(|rank| job.rdma_peer_count(rank) == 2), "a rank has left its lane");
    }
}

/// Rank 0 is on the first rail, and rank 3 on the second.
#[test]
fn crossing_rails_takes_a_spare_nic_or_fails_and_names_them() {
    let send = |job: &mut Job| {
        let mut received = [0u8; 5000];
        let results = job.run([
            Some(Request::send(&[1u8; 5000], 3)),
            None,
            None,
            Some(Request::recv(&mut received, 0)),
        ]);
        results[3].clone().map(|()| assert_eq!(received, [1; 5000]))
    };
    let split = |job: &mut Job| {
        job.split(&[0, 1, 2, 0, 3, 4, 5, 6, 7])[0]
            .clone()
            .map(|()| Call::new(job, Kind::AllReduce, 5000).check::<u32>(job))
    };
    for cross in [&send as &dyn Fn(&mut Job) -> ringspan::Result<()>, &split] {
        assert_eq!(cross(&mut isolated(false)), Ok(()));
        let error = cross(&mut isolated(true)).unwrap_err().to_string();
        assert!(error.contains("rank 0 is on rail ") && error.contains("no path joins"), "{error}");
    }
}

#[test]
fn a_wrong_count_is_blamed_on_its_pair_and_not_on_those_who_forward() {
    let mut job = isolated(true);
    let mut call = Call::new(&mut job, Kind::AllToAllV, 90_000);
    call.expects[7][2] += 1;
    for result in call.run::<u32>(&mut job) {
        let error = result.unwrap_err().to_string();
        assert!(error.contains("rank 7") && error.contains("rank 2"), "{error}");
    }
}
