//! Counts what a call copies, registers and allocates.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

use ringspan::{Communicator, Op, Stats};
use ringspan_tests::{Array, Kind, Rig, assert_same};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does all the work. The other methods default to these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const SHARD_ELEMS: usize = 1 << 19;
const SHARD_BYTES: u64 = 4 * SHARD_ELEMS as u64;

/// What became of the bytes of one call.
#[derive(Debug, Default, PartialEq)]
struct Traffic {
    sent: u64,
    staged: u64,
    placed: u64,
    copied: u64,
    reduced: u64,
    local: u64,
}

fn traffic(comm: &mut Communicator, call: impl FnOnce(&mut Communicator)) -> Traffic {
    let before = comm.stats();
    call(comm);
    let grown = |field: fn(Stats) -> u64| field(comm.stats()) - field(before);
    Traffic {
        sent: grown(|it| it.sent_bytes),
        staged: grown(|it| it.staged_bytes),
        placed: grown(|it| it.placed_bytes),
        copied: grown(|it| it.copied_bytes),
        reduced: grown(|it| it.reduced_bytes),
        local: grown(|it| it.local_bytes),
    }
}

fn count_copies(mut comm: Communicator) {
    let size = comm.size();
    let ranks = 0..u32::try_from(size).unwrap();
    let whole: Vec<u32> = ranks.flat_map(|rank| std::iter::repeat_n(rank, SHARD_ELEMS)).collect();
    let own = &whole[comm.rank() * SHARD_ELEMS..][..SHARD_ELEMS];
    let others = SHARD_BYTES * (size as u64 - 1);
    // The arrays are unaligned parts of their buffers and regions.
    for kind in [Kind::Buffer, Kind::Registered] {
        let input = Array::new(&comm, kind, 3, own, true);
        let mut gathered = Array::new(&comm, kind, 5, &vec![u32::MAX; whole.len()], false);
        let mut shard = Array::new(&comm, kind, 7, &vec![u32::MAX; SHARD_ELEMS], false);

        let seen = traffic(&mut comm, |comm| comm.all_gather(&input, &mut gathered).unwrap());
        let expected = Traffic { sent: others, placed: others, ..Traffic::default() };
        assert_eq!(seen, Traffic { local: SHARD_BYTES, ..expected }, "all_gather, {kind:?}");
        gathered.check(&whole, "all_gather");

        let seen = traffic(&mut comm, |comm| comm.all_gather_in_place(&mut gathered).unwrap());
        assert_eq!(seen, expected, "all_gather_in_place, {kind:?}");

        let seen = traffic(&mut comm, |comm| {
            comm.reduce_scatter(&gathered, &mut shard, Op::Max).unwrap();
        });
        let expected = Traffic { sent: others, reduced: others, ..Traffic::default() };
        assert_eq!(seen, expected, "reduce_scatter, {kind:?}");
        assert_same(shard.as_ref(), own, "reduce_scatter");
    }
}

#[test]
fn a_slice_that_many_neighbours_read_is_copied_once() {
    Rig::Shm.job(4).run(|mut comm| {
        let own = vec![u32::try_from(comm.rank()).unwrap(); SHARD_ELEMS];
        let whole = Vec::from_iter((0..4).flat_map(|rank| std::iter::repeat_n(rank, SHARD_ELEMS)));
        let mut gathered = vec![u32::MAX; whole.len()];
        let seen = traffic(&mut comm, |comm| comm.all_gather(&own, &mut gathered).unwrap());
        let (others, local) = (3 * SHARD_BYTES, 2 * SHARD_BYTES);
        assert_eq!(seen, Traffic { sent: others, copied: others, local, ..Traffic::default() });
        assert_same(&gathered, &whole, "all_gather");

        // These fit one pass, so the second is a repeat. The third is planned anew, on the same range.
        let len = SHARD_ELEMS / 16;
        for (value, output) in [(1, 0), (2, 0), (3, 1)] {
            gathered[..len].fill(value);
            let (shard, rest) = gathered.split_at_mut(len);
            let output = &mut rest[output..][..4 * len];
            comm.all_gather(shard, output).unwrap();
            assert_same(output, &vec![value; 4 * len], "all_gather of new values");
        }
    });
}

#[test]
fn a_neighbour_is_lent_a_buffer_but_for_short_results() {
    Rig::Shm.job(2).run(|mut comm| {
        for (half, is_short) in [(64 << 10, true), (1 << 20, false)] {
            let values = Vec::from_iter(0..half / 2);
            let input = Array::new(&comm, Kind::Buffer, 1, &values, true);
            let mut sums = Array::new(&comm, Kind::Buffer, 2, &values, false);
            let seen =
                traffic(&mut comm, |comm| comm.all_reduce(&input, &mut sums, Op::Sum).unwrap());
            // Whether a short result is copied depends on the CPU. The operand never is.
            assert!(seen.staged == 0 || is_short && seen.staged == half.into(), "{}", seen.staged);
            sums.check(&Vec::from_iter(values.iter().map(|it: &u32| 2 * it)), "all_reduce");
        }
    });
}

#[test]
fn a_repeated_call_copies_no_more_than_the_first() {
    Rig::SimulatedInfiniBand.job(2).run(|mut comm| {
        let mut whole = comm.alloc::<u8>(2 << 16).unwrap();
        for nth in 0..3 {
            let seen = traffic(&mut comm, |comm| comm.all_gather_in_place(&mut whole).unwrap());
            let expected = Traffic { sent: 1 << 16, placed: 1 << 16, ..Traffic::default() };
            assert_eq!(seen, expected, "call {nth}");
        }
    });
}

#[test]
fn counters_find_a_straggler() {
    Rig::Shm.job(3).run(|mut comm| {
        comm.barrier().unwrap();
        let (rank, calls, before) = (comm.rank(), comm.stats().calls, comm.waits());
        // Rank 2 answers a while after rank 1 has begun its call, and rank 0 makes none.
        if rank == 1 {
            comm.send_recv(&[0u8], 2, &mut [0], 2).unwrap();
        } else if rank == 2 {
            comm.recv(&mut [0u8], 1).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(500));
            comm.send(&[0u8], 1).unwrap();
        }
        assert_eq!(comm.stats().calls - calls, rank as u64);
        let waited = Vec::from_iter(comm.waits().iter().zip(before).map(|(now, then)| *now > then));
        assert!(!waited[0] && !waited[rank] && waited[2] == (rank == 1), "{waited:?}");
        comm.barrier().unwrap();
    });
}

#[test]
fn received_bytes_are_placed_or_read_once_on_simulated_nics() {
    for rig in [Rig::SimulatedInfiniBand, Rig::SimulatedRoce] {
        rig.jobs(&[2, 3, 4]).iter().for_each(|job| job.run(count_copies));
    }
}

#[test]
#[ignore = "needs an RDMA device; see cargo xtask test verbs"]
fn received_bytes_are_placed_or_read_once_on_verbs() {
    Rig::Verbs.jobs(&[2, 3]).iter().for_each(|job| job.run(count_copies));
}

/// A call that has waited this long asks its peers why, which allocates.
const STALL: Duration = Duration::from_millis(50);

fn allocates_nothing(mut comm: Communicator, kinds: &[Kind]) {
    repeat_calls(&mut comm, kinds, &|| ALLOCATIONS.get(), STALL);
}

/// Asserts that `count` stands still while calls, small and large, are made again. A call that
/// raises it after lasting as long as `excuse` does not count either way.
fn repeat_calls(
    comm: &mut Communicator,
    kinds: &[Kind],
    count: &dyn Fn() -> u64,
    excuse: Duration,
) {
    type Call = fn(&mut Communicator, &mut [f32], &mut [f32]) -> ringspan::Result<()>;
    let calls: [(&str, Call); 4] = [
        ("all_reduce", |comm, whole, _| comm.all_reduce_in_place(whole, Op::Sum)),
        ("reduce_scatter", |comm, whole, shard| comm.reduce_scatter(whole, shard, Op::Sum)),
        ("all_gather", |comm, whole, shard| comm.all_gather(shard, whole)),
        ("barrier", |comm, _, _| comm.barrier()),
    ];
    for (&kind, len) in kinds.iter().flat_map(|kind| [(kind, 2), (kind, SHARD_ELEMS / 2)]) {
        let at_start = count();
        let mut whole = Array::new(comm, kind, 0, &vec![0.0; len * comm.size()], false);
        let mut shard = Array::new(comm, kind, 0, &vec![0.0; len], false);
        assert!(len == 2 || count() > at_start, "the count misses a new array");
        for (name, call) in calls {
            let what = format!("{name} of {len} elements in {kind:?}");
            let mut clean_calls = 0u32;
            let all_have_enough = (0..50).any(|batch| {
                for nth in 0..5 {
                    let (before, start) = (count(), Instant::now());
                    call(comm, whole.as_mut(), shard.as_mut()).unwrap();
                    let (grown, is_first) = (count() - before, (batch, nth) == (0, 0));
                    assert!(grown == 0 || is_first || start.elapsed() >= excuse, "{what}: {grown}");
                    clean_calls += u32::from(grown == 0);
                }
                let mut fewest = [clean_calls];
                comm.all_reduce_in_place(&mut fewest, Op::Min).unwrap();
                fewest[0] >= 4
            });
            assert!(all_have_enough, "{what} raises the count nearly every time");
        }
    }
}

#[test]
fn a_repeated_call_registers_nothing_on_simulated_nics() {
    for rig in [Rig::SimulatedInfiniBand, Rig::SimulatedRoce] {
        rig.job(3).run_simulated(|mut comm, fabric, devices| {
            let count = || devices.iter().map(|nic| fabric.stats(nic).registrations).sum();
            repeat_calls(&mut comm, &[Kind::Buffer, Kind::Registered], &count, Duration::MAX);
        });
    }
}

#[test]
fn a_repeated_call_allocates_nothing_on_shm() {
    for job in Rig::Shm.jobs(&[2, 3]) {
        job.run(|comm| allocates_nothing(comm, &[Kind::Buffer, Kind::Heap]));
    }
}

/// A registration would allocate too.
#[test]
#[ignore = "needs an RDMA device; see cargo xtask test verbs"]
fn a_repeated_call_allocates_nothing_on_verbs() {
    Rig::Verbs.job(2).run(|comm| allocates_nothing(comm, &[Kind::Buffer, Kind::Registered]));
}
