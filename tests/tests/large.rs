//! Lengths past 32 bits, the memory that a long call needs, and many ranks.

use ringspan::{Communicator, Op};
use ringspan_tests::{Rig, mix};

const GIB: usize = 1 << 30;

/// Gathers more than 4 GiB, and then sends as much as one message.
fn gather_and_send(comm: &mut Communicator, data: &mut [u64]) {
    let (rank, shard) = (comm.rank(), data.len() / comm.size());
    let fill = |part: &mut [u64], key, first: usize| {
        part.iter_mut().zip(first..).for_each(|(word, index)| *word = mix(key, index));
    };
    let first_wrong = |data: &[u64], key| (0..data.len()).find(|at| data[*at] != mix(key, *at));
    fill(&mut data[rank * shard..][..shard], 1, rank * shard);
    comm.all_gather_in_place(data).unwrap();
    assert_eq!(first_wrong(data, 1), None);

    if rank == 0 {
        fill(data, 2, 0);
        comm.send(data, 1).unwrap();
    } else {
        comm.recv(data, 0).unwrap();
        assert_eq!(first_wrong(data, 2), None);
    }
}

#[test]
#[ignore = "needs 9 GiB; see cargo xtask test large"]
fn more_than_4_gib_are_gathered() {
    const WORDS: usize = 4 * GIB / 8 + 2 * 100_003;
    for rig in [Rig::Shm, Rig::Tcp] {
        rig.job(2).run(|mut comm| gather_and_send(&mut comm, &mut vec![0; WORDS]));
    }
    Rig::Shm.job(2).run(|mut comm| {
        let mut buffer = comm.alloc(WORDS).unwrap();
        gather_and_send(&mut comm, &mut buffer);
    });
}

#[test]
#[ignore = "needs 9 GiB; see cargo xtask test large"]
fn more_than_2_to_the_32_elements_are_reduced() {
    Rig::Shm.job(2).run(|mut comm| {
        let operands = |rank: usize, word| mix((rank as u64) << 40, word).to_le_bytes();
        let mut data = vec![0u8; (1 << 32) + 1_000_003];
        for (word, elements) in data.chunks_mut(8).enumerate() {
            elements.iter_mut().zip(operands(comm.rank(), word)).for_each(|(to, it)| *to = it);
        }
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        for (word, sums) in data.chunks(8).enumerate() {
            let (a, b) = (operands(0, word), operands(1, word));
            let expected: [u8; 8] = std::array::from_fn(|at| a[at].wrapping_add(b[at]));
            assert!(sums.iter().eq(&expected[..sums.len()]), "wrong from element {}", word * 8);
        }
    });
}

fn peak_resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// The figure covers the whole process: its code, its start-up and the slots that it shares.
#[test]
#[ignore = "needs 6 GiB; see cargo xtask test large"]
fn a_1_gib_allreduce_needs_under_64_mib_more() {
    for rig in [Rig::Shm, Rig::Tcp] {
        rig.job(3).run(|mut comm| {
            let (input, mut output) = (vec![2.0f32; GIB / 4], vec![1.0f32; GIB / 4]);
            comm.all_reduce(&input, &mut output, Op::Sum).unwrap();
            comm.all_reduce_in_place(&mut output, Op::Avg).unwrap();
            assert!(output.iter().all(|sum| *sum == 6.0));
            let extra = peak_resident_bytes() - 2 * GIB;
            eprintln!("peak memory beyond the buffers: {:.1} MiB", extra as f64 / 1_048_576.0);
            assert!(extra < 64 << 20);
        });
    }
}

#[test]
fn a_job_of_256_processes_starts_and_reduces() {
    Rig::Shm.job(256).run(|mut comm| {
        let mut data = [1, comm.rank() as u64];
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        assert_eq!(data, [256, 255 * 128]);
        assert_eq!(comm.local_rank(), comm.rank());
    });
}
