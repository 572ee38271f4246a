//! An error names the call that the user made, the rank as the user knows it, and the right fix.

use std::time::Duration;

use ringspan::{Communicator, Error};
use ringspan_tests::Rig;

use crate::{assert_mentions, duplicate};

#[test]
fn a_send_and_a_receive_go_by_their_own_names() {
    Rig::Shm.job(2).run(|mut parent| {
        assert_mentions(&parent.send(&[0u8], 7).unwrap_err(), &["send: the destination"]);
        assert_mentions(&parent.recv(&mut [0u8], 7).unwrap_err(), &["recv: the source"]);
        let send = |comm: &mut Communicator| comm.send(&vec![0u8; 1 << 20], 1);
        let recv = |comm: &mut Communicator| comm.recv(&mut [0u8], 1);
        for (call, name) in [(send as fn(&mut Communicator) -> _, "send"), (recv, "recv")] {
            let mut comm = duplicate(&mut parent);
            if comm.rank() == 0 {
                let error = call(&mut comm).unwrap_err();
                assert!(error.to_string().starts_with(&format!("{name} #1: ")), "{error}");
                assert_eq!(comm.recent_calls().pop().unwrap().call.name, name);
            }
        }
    });
}

#[test]
fn a_subgroups_error_has_the_rank_in_the_job() {
    Rig::Shm.job(4).run(|mut world| {
        let mut half = world.split(Some(world.rank() % 2), 0).unwrap().unwrap();
        if half.rank() == 0 {
            let (error, lost) = (half.barrier().unwrap_err(), world.rank() + 2);
            let Error::Lost { rank, .. } = &error else { panic!("{error}") };
            assert_eq!((rank.rank, rank.job_rank), (1, lost));
            assert_mentions(&error, &[&format!("rank 1 (rank {lost} of the job, ")]);
        }
    });
}

#[test]
fn a_timeout_names_what_has_set_it() {
    for is_overridden in [false, true] {
        Rig::Shm.job(2).launch(|mut start| {
            let is_hasty = start.config.rank == 0;
            if is_hasty && !is_overridden {
                start.config.timeout = Duration::from_secs(3);
            }
            let mut comm = start.connect().unwrap();
            let mut other = duplicate(&mut comm);
            if is_hasty {
                if is_overridden {
                    comm.set_timeout(Duration::from_millis(50));
                }
                let message = comm.barrier().unwrap_err().to_string();
                assert_eq!(message.contains("set_timeout"), is_overridden, "{message}");
                assert_eq!(message.contains("RINGSPAN_TIMEOUT"), !is_overridden, "{message}");
            }
            other.barrier().unwrap();
        });
    }
}
