//! Whole choices of NICs, from a server's sysfs tree to each rank's share.

use super::servers::{On, Server, unplaced_nic};
use super::*;
use crate::NearestNics;
use crate::transport::verbs::candidate::Candidate;

const UNPINNED: On = On::Cpus("0-127");

fn info(ranking: &Ranking, node: u64) -> PeerInfo {
    let nearest = ranking.nearest_nics();
    let gbps = nearest.ids.iter().map(|_| nearest.gbps_each).sum();
    PeerInfo { nearest_nics: Some(nearest), ..PeerInfo::new(Some((node, 0)), Ok(gbps)) }
}

/// The numbers in the devices' names, with a spare's in brackets.
fn describe(ranking: &Ranking, kept: &[Kept]) -> String {
    let describe = |it: &Kept| {
        let number = ranking.candidates[it.place].device.trim_start_matches("mlx5_");
        if it.is_spare { format!("({number})") } else { number.to_owned() }
    };
    Vec::from_iter(kept.iter().map(describe)).join(" ")
}

/// Each rank's NICs on the first of two such servers, whose ranks alternate. The second must agree.
fn lists(server: &Server, ranks: &[On], list: &str) -> Vec<String> {
    let rankings = Vec::from_iter(ranks.iter().map(|on| server.ranking(*on, list)));
    let peers = Vec::from_iter(rankings.iter().flat_map(|it| [info(it, 1), info(it, 2)]));
    let of_rank = |(place, ranking): (usize, &Ranking)| {
        let [first, second] =
            [0, 1].map(|node| describe(ranking, &share_out(ranking, &peers, 2 * place + node)));
        assert_eq!(first, second);
        first
    };
    rankings.iter().enumerate().map(of_rank).collect()
}

/// The same without the spares, and with a bar between ranks.
fn shares(server: &Server, ranks: &[On], list: &str) -> String {
    let own = |list: &String| {
        Vec::from_iter(list.split(' ').filter(|nic| !nic.starts_with('('))).join(" ")
    };
    Vec::from_iter(lists(server, ranks, list).iter().map(own)).join("|")
}

fn every_gpu() -> Vec<On> {
    (0..8).map(On::Gpu).collect()
}

#[test]
fn each_gpu_gets_the_nic_behind_its_switch_and_its_neighbours_as_spares() {
    let server = Server::switch_for_each_gpu();
    assert_eq!(shares(&server, &every_gpu(), ""), "0|3|4|5|6|9|10|11");
    for list in lists(&server, &every_gpu(), "") {
        assert_eq!(list.replace(['(', ')'], ""), "0 3 4 5 6 9 10 11");
    }
    assert_eq!(lists(&server, &[On::Gpu(7)], ""), ["(0) (1) (2) (3) (4) (5) (6) 11"]);
}

#[test]
fn a_list_names_candidates_and_distance_picks_among_them() {
    let server = Server::switch_for_each_gpu();
    for list in ["mlx5", "^=mlx5_1,mlx5_2", "mlx5_0,mlx5_3,mlx5_4,mlx5_5,mlx5_6,mlx5_9,mlx5_1"] {
        assert_eq!(shares(&server, &every_gpu(), list), "0|3|4|5|6|9|10|11", "{list}");
    }
    assert_eq!(shares(&server, &every_gpu(), "=mlx5_0,mlx5_6"), "0|0|0|0|6|6|6|6");
    assert_eq!(lists(&server, &[On::Gpu(0)], "=mlx5_9,mlx5_0,mlx5_4"), ["(9) 0 (4)"]);
}

#[test]
fn two_gpus_divide_the_nics_of_their_switches() {
    let server = Server::switches_for_each_pair(2);
    assert_eq!(shares(&server, &every_gpu(), ""), "0|1|2|3|4|5|6|7");
    assert_eq!(lists(&server, &every_gpu(), "")[2], "(0) (1) 2 (3) (4) (5) (6) (7)");
    assert_eq!(shares(&server, &[On::Gpu(1), On::Gpu(6)], ""), "0 1|6 7");
}

#[test]
fn eight_gpus_share_four_nics() {
    let server = Server::switches_for_each_pair(1);
    assert_eq!(shares(&server, &every_gpu(), ""), "0|0|1|1|2|2|3|3");
    assert_eq!(lists(&server, &every_gpu(), "")[0], "(20) 0 (1) (2) (3)");
    // GPUs whose NIC is left out stay on their socket.
    assert_eq!(shares(&server, &every_gpu(), "=mlx5_0,mlx5_3"), "0|0|0|0|3|3|3|3");
}

#[test]
fn ranks_on_cpus_go_by_their_affinity() {
    for nodes_each in [1, 4] {
        let mut server = Server::two_sockets(nodes_each);
        let second = On::Cpus(if nodes_each == 1 { "20,22-23" } else { "120,122-123" });
        let pinned = [second, On::Cpus("0"), On::Cpus("1-3"), second];
        server.add_nic(0, 200, &[0x10, 0x11], 0);
        assert_eq!(shares(&server, &pinned, ""), "0|0|0|0");
        server.add_nic(1, 200, &[0x90, 0x91], nodes_each);
        assert_eq!(shares(&server, &pinned, ""), "1|0|0|1");
        assert_eq!(shares(&server, &[UNPINNED; 5], ""), "0|1|0|1|0");
        assert_eq!(lists(&server, &[UNPINNED], ""), ["0 1"]);
        assert_eq!(lists(&server, &[second], ""), ["(0) 1"]);
    }
}

#[test]
fn ports_are_in_the_order_of_their_pci_addresses() {
    let mut server = Server::two_sockets(1);
    server.add_nic(0, 200, &[0xa0, 0xa1], 1);
    server.add_nic(1, 200, &[0x10, 0x11], 0);
    assert_eq!(lists(&server, &[UNPINNED], ""), ["1 0"]);
}

#[test]
fn a_machine_without_topology_deals_its_nics_out_by_name() {
    let mut server = Server::bare();
    server.nics.extend([10, 2, 1, 0].map(unplaced_nic));
    server.gpus.push("0001:00:00.0".to_owned());
    assert_eq!(lists(&server, &[On::Gpu(0)], ""), ["0 1 2 10"]);
    assert_eq!(shares(&server, &[On::Gpu(0), UNPINNED, On::Cpus("3")], ""), "0 10|1|2");

    server.nics = (0..16).map(unplaced_nic).collect();
    assert_eq!(lists(&server, &[UNPINNED], ""), ["0 1 2 3 4 5 6 7"]);
    assert_eq!(lists(&server, &[UNPINNED; 8], "")[7], "(0) (1) (2) (3) (4) (5) 7 15");
}

#[test]
fn ports_of_a_worse_class_are_spares() {
    let mut server = Server::bare();
    let roce = |number| Candidate { is_infiniband: false, ..unplaced_nic(number) };
    server.nics = vec![
        Candidate { gbps: 25, ..roce(0) },
        Candidate { is_configured: false, ..roce(1) },
        roce(2),
        unplaced_nic(3),
    ];
    for expected in ["(0) (1) (2) 3", "(0) (1) 2", "(0) 1"] {
        assert_eq!(lists(&server, &[UNPINNED], ""), [expected]);
        server.nics.pop();
    }
}

#[test]
fn survivors_divide_the_ports_that_still_work() {
    let mut server = Server::bare();
    server.nics.extend([0, 1, 2].map(unplaced_nic));
    let peers = vec![info(&server.ranking(UNPINNED, ""), 1); 2];
    server.nics.remove(0);
    let now = server.ranking(UNPINNED, "");
    assert_eq!(
        [0, 1].map(|rank| describe(&now, &share_out(&now, &peers, rank))),
        ["1 (2)", "(1) 2"]
    );
}

#[test]
fn a_ranks_rate_is_that_of_its_share() {
    let mut server = Server::bare();
    server.nics.extend([0, 1, 2].map(unplaced_nic));
    let on_node = |node| info(&server.ranking(UNPINNED, ""), node);
    let inherited = PeerInfo { rdma_gbps: Ok(400), ..on_node(3) };
    let nonsense = NearestNics { ids: Vec::new(), gbps_each: u32::MAX };
    let nonsense = PeerInfo { nearest_nics: Some(nonsense), ..on_node(4) };
    let peers = [on_node(1), on_node(1), on_node(2), inherited, nonsense];
    assert_eq!(Vec::from_iter(share_rates(&peers)), [800, 400, 1200, 400, 0].map(Ok));
}
