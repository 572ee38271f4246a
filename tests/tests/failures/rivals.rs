//! Two jobs at one address, and a start-up that is given up.

use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use ringspan::{AbortHandle, Communicator, Config, Error, Op, Result};
use ringspan_tests::seed;

use crate::assert_mentions;
use crate::meeting::{Meeting, join, start};

/// A rank of a job that has the user's own secret and no name.
fn unnamed(meeting: &Meeting, rank: usize, size: usize) -> Config {
    let mut config = Config::new(rank, size, meeting.addr);
    config.timeout = Duration::from_secs(5);
    config
}

/// Gives the sum over the group of a value that all ranks of a job have alike.
fn sum(config: Config, value: usize) -> Result<usize> {
    let mut sum = [value];
    Communicator::new(config)?
        .all_reduce_in_place(bytemuck::cast_slice_mut::<_, u64>(&mut sum), Op::Sum)?;
    Ok(sum[0])
}

#[test]
fn none_of_200_pairs_of_jobs_mixes() {
    let mut random = fastrand::Rng::with_seed(seed());
    for _ in 0..8 {
        let meetings = [(); 25].map(|()| (Meeting::new(), random.usize(2..=3)));
        thread::scope(|scope| {
            for (meeting, size) in &meetings {
                for (value, rank) in
                    [1, 100].into_iter().flat_map(|it| (0..*size).map(move |rank| (it, rank)))
                {
                    let delay = Duration::from_millis(random.u64(..100));
                    scope.spawn(move || {
                        thread::sleep(delay);
                        if let Ok(sum) = sum(unnamed(meeting, rank, *size), value) {
                            assert_eq!(sum, value * size, "seed {}", seed());
                        }
                    });
                }
            }
        });
    }
}

#[test]
fn a_second_rank_0_fails_both_start_ups() {
    let meeting = Meeting::new();
    let roots = [0, 0].map(|rank| start(meeting.config(rank, 2)));
    for root in roots {
        assert_mentions(&root.join().unwrap().unwrap_err(), &["two processes claim to be rank 0"]);
    }
}

#[test]
fn a_taken_port_is_still_named_as_such() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let outcome = join(Config::new(0, 2, holder.local_addr().unwrap()));
    let Err(error @ Error::System { .. }) = &outcome else { panic!("{outcome:?}") };
    assert_mentions(error, &["another program listens there"]);
}

#[test]
fn a_job_of_another_name_is_turned_away_and_harms_nothing() {
    let meeting = Meeting::new();
    let named = |rank, name: &str| {
        let mut config = meeting.config(rank, 2);
        config.job_name = name.to_owned();
        config
    };
    for (ours, theirs) in [("ours", "theirs"), ("ours", ""), ("", "theirs")] {
        let first = start(named(0, ours));
        for rank in [1, 0] {
            assert_mentions(&join(named(rank, theirs)).unwrap_err(), &["a job of another name"]);
        }
        assert_eq!((join(named(1, ours)), first.join().unwrap()), (Ok(()), Ok(())));
    }
}

#[test]
fn a_running_job_takes_no_newcomer_and_is_not_disturbed() {
    let meeting = Meeting::new();
    thread::scope(|scope| {
        for rank in 0..2 {
            let meeting = &meeting;
            scope.spawn(move || {
                let mut comm = Communicator::new(meeting.config(rank, 2)).unwrap();
                if rank == 0 {
                    let mut newcomer = meeting.config(1, 2);
                    newcomer.timeout = Duration::from_millis(300);
                    assert!(matches!(join(newcomer), Err(Error::Startup { .. })));
                }
                comm.barrier().unwrap();
            });
        }
    });
}

#[test]
fn an_abort_ends_a_start_up_and_frees_its_address() {
    let meeting = Meeting::new();
    for rank in [0, 1] {
        let (mut config, handle) = (meeting.config(rank, 2), AbortHandle::new());
        (config.abort, config.timeout) = (Some(handle.clone()), Duration::MAX);
        let waiting = start(config);
        thread::sleep(Duration::from_millis(50));
        handle.abort();
        let outcome = waiting.join().unwrap();
        assert!(
            matches!(&outcome, Err(Error::Aborted { rank: it, .. }) if it.rank == rank),
            "{outcome:?}"
        );
    }
    let first = start(meeting.config(0, 2));
    assert_eq!((join(meeting.config(1, 2)), first.join().unwrap()), (Ok(()), Ok(())));
}
