//! Who can join a job that has no secret set.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use ringspan::{Communicator, Config, Error, Op};
use ringspan_tests::{Job, Rig, Start, report};

use crate::exercise;
use crate::namespaces::in_own_mounts;

/// Takes a rank's settings back to the defaults, and gives its process a home folder.
fn live_at(start: &mut Start<'_>, home: &Path) {
    (start.config.secret, start.config.job_name) = Default::default();
    // SAFETY: the only other thread is the harness's, which waits.
    unsafe { std::env::set_var("HOME", home) };
}

/// A folder that the ranks of one job have alike.
fn folder_of(start: &Start<'_>) -> PathBuf {
    let name =
        format!("ringspan-test-{}-{}", std::os::unix::process::parent_id(), start.config.addr);
    let folder = std::env::temp_dir().join(name);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

#[test]
fn ranks_race_to_make_a_key_that_only_their_user_can_read() {
    let homes = Rig::Tcp.job(8).launch(|mut start| {
        let home = folder_of(&start);
        report(home.display());
        live_at(&mut start, &home);
        exercise(&mut start.connect().unwrap());
    });
    let home = PathBuf::from(&homes.unwrap()[0]);
    let files = Vec::from_iter(std::fs::read_dir(&home).unwrap().map(Result::unwrap));
    let found =
        Vec::from_iter(files.iter().map(|it| (it.file_name(), it.metadata().unwrap().mode())));
    std::fs::remove_dir_all(home).unwrap();
    assert_eq!(found, [(".ringspan-key".into(), 0o100_600)]);
}

#[test]
fn ranks_on_one_host_need_no_home() {
    Rig::Shm.job(3).launch(|mut start| {
        live_at(&mut start, Path::new("/no/such/folder"));
        exercise(&mut start.connect().unwrap());
    });
}

/// The third process is another user's, and claims rank 1 long before the real one comes.
#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn another_user_is_refused_and_harms_nothing() {
    Rig::Tcp.job(3).launch(|mut start| {
        live_at(&mut start, Path::new("/no/such/folder"));
        let process = start.config.rank;
        (start.config.rank, start.config.size) = (process.min(1), 2);
        if process == 2 {
            // SAFETY: this takes no pointer.
            assert_eq!(unsafe { libc::setuid(65534) }, 0);
            let error = Communicator::new(start.config).unwrap_err();
            return assert!(error.to_string().contains("no secret in common"), "{error}");
        }
        thread::sleep(Duration::from_secs(if process == 1 { 4 } else { 0 }));
        let mut sum = [1];
        start.connect().unwrap().all_reduce_in_place(&mut sum, Op::Sum).unwrap();
        assert_eq!(sum, [2]);
    });
}

/// Each host is as a container would be, with a home folder of its own.
#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn hosts_that_share_no_home_all_fail_and_are_told_to_set_a_secret() {
    Job::placed(&[0, 0, 1, 2]).launch(|mut start| {
        let host = start.config.rank.saturating_sub(1);
        in_own_mounts(&format!("umask 077 && echo key-{host} >/dev/shm/.ringspan-key"));
        live_at(&mut start, Path::new("/dev/shm"));
        start.config.timeout = Duration::MAX;
        let Config { rank, .. } = start.config;
        let outcome = start.connect();
        let Err(error @ Error::Startup { .. }) = &outcome else { panic!("{rank}: {outcome:?}") };
        for part in ["no secret in common", "set RINGSPAN_SECRET", "/dev/shm/.ringspan-key"] {
            assert!(error.to_string().contains(part), "{error}");
        }
    });
}
