//! Counters at their wrap, transfers past 32 bits, and how many peers a rank connects to.

use std::collections::BTreeSet;

use ringspan::Error;
use ringspan::sim::Request;

use crate::call::{Call, Kind};
use crate::job::{Job, seeded};
use crate::model::{self, Bench};

#[test]
fn call_numbers_and_link_counters_run_across_their_wraps() {
    for (seed, wrap) in [(0, 0u64), (1, 1 << 32)] {
        let mut options = seeded(3, seed);
        options.first_call = wrap.wrapping_sub(50);
        let mut job = Job::start(&options);
        // On each lane of each connection this is over 256 eager messages, which wraps the credit,
        // and over 100 grants and requests, which wraps the counters of 32 bits.
        for round in 0..300 {
            for elems in [3, 6000] {
                Call::new(&mut job, Kind::AllToAll, elems).check::<u32>(&mut job);
                let mut pairs = Call::new(&mut job, Kind::SendRecv, elems);
                pairs.root = 1 + round % 2;
                pairs.check::<u32>(&mut job);
            }
        }
        // An error shows the numbers that the calls have reached.
        let mut data = [[0u8; 1]; 3];
        let results =
            job.run(data.iter_mut().enumerate().map(|(root, it)| Request::broadcast(it, root)));
        let Err(Error::Disagreement { call, .. }) = &results[0] else { panic!("{results:?}") };
        assert_eq!(call.number, wrap + 550);
    }
}

#[test]
fn a_failure_just_before_the_wrap_reaches_the_calls_after_it() {
    let mut options = seeded(4, 0);
    options.first_call = u64::MAX;
    let mut job = Job::start(&options);
    // Rank 0 refuses its root in call 2^64 - 1, and so is in call 0 when the others get there.
    let mut data = [0u8];
    assert!(matches!(job.run([Request::broadcast(&mut data, 9)])[0], Err(Error::Argument { .. })));
    for result in job.run((0..4).map(|_| Request::barrier())) {
        let number = match result {
            Err(Error::Rejected { call, rank, .. }) if rank.rank == 0 => call.number,
            _ => panic!("{result:?}"),
        };
        assert_eq!(number, u64::MAX);
    }
}

#[test]
#[ignore = "takes 9 GB of memory"]
fn a_large_transfer_is_split_at_the_devices_limit() {
    const WORDS: usize = (1 << 29) + 12_345;
    const LIMIT: u32 = 48 << 10;
    let word = |index: usize| (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut options = seeded(2, 4);
    options.device.max_message_bytes = LIMIT;
    let mut job = Job::start(&options);
    let [mut source, mut target] = [0, 1].map(|rank| job.alloc::<u64>(rank, WORDS).unwrap());
    source.iter_mut().enumerate().for_each(|(index, place)| *place = word(index));

    let results = job.run([Request::send(&source, 1), Request::recv(&mut target, 0)]);
    assert_eq!(results, [Ok(()), Ok(())]);
    assert_eq!(target.iter().enumerate().position(|(index, got)| *got != word(index)), None);
    assert!(job.stats(1).placed_bytes == 8 * WORDS as u64 && 8 * WORDS > 1 << 32);
    assert_eq!(job.fabric().stats(&job.devices(0)[0]).largest_request_bytes, u64::from(LIMIT));
}

/// The first and the last size of each of the table's ranges for a collective, as it prints them.
/// The range without an end gives its first.
fn range_ends(table: &str, collective: &str) -> Vec<(usize, String)> {
    let rows = table.lines().skip_while(|line| *line != collective).skip(1);
    let (mut ends, mut first) = (Vec::new(), 1);
    for row in rows.take_while(|line| line.starts_with(' ')) {
        let words = Vec::from_iter(row.split_whitespace());
        let algorithm = words[words.len() - 1].to_owned();
        ends.push((first, algorithm.clone()));
        if let ["up", "to", number, unit, _] = words[..] {
            let power =
                ["B", "KiB", "MiB", "GiB", "TiB"].iter().position(|it| *it == unit).unwrap();
            let last = number.parse::<usize>().unwrap() << (10 * power);
            ends.push((last, algorithm));
            first = last + 1;
        }
    }
    ends
}

#[test]
#[ignore = "takes two minutes"]
fn large_groups_connect_each_rank_to_few_peers() {
    for ranks in [255, 256] {
        let mut options = model::options(ranks);
        options.rendezvous = true;
        let mut bench = Bench::start(&options);
        let table = bench.job.algorithms();
        for (kind, name) in model::KINDS.into_iter().zip(model::NAMES) {
            let ends = range_ends(&table, name);
            let mut met = BTreeSet::new();
            for &(bytes, _) in ends.iter().chain([&(0, String::new())]) {
                let algorithm = bench.call(kind, bytes, 0).to_string();
                // Other roots take each algorithm at its least size. For the ring that is still
                // megabytes, and its neighbours do not depend on the root, so a sample will do.
                let stride = if algorithm == "ring" { 64 } else { 1 };
                if met.insert(algorithm) && kind == Kind::Broadcast {
                    (1..ranks).step_by(stride).for_each(|root| _ = bench.call(kind, bytes, root));
                }
            }
            assert_eq!(met, ends.into_iter().map(|(_, name)| name).collect(), "{name}");
        }
        let most = (0..ranks).map(|rank| bench.job.peer_count(rank)).max().unwrap();
        println!("{ranks} ranks: at most {most} peers, {} on rank 0", bench.job.peer_count(0));
        assert!(most as f64 <= 4.0 * (ranks as f64).log2() + 8.0, "{most} peers among {ranks}");
    }
}
