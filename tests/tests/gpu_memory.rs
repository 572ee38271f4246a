//! What is particular to GPU memory. `cargo xtask test gpu` runs the whole conformance suite on it
//! too.

use std::net::TcpListener;
use std::time::Duration;

use ringspan::sim::{Case, Cluster, Machine, Options};
use ringspan::untyped::{Collective, Dtype};
use ringspan::{
    Algorithm, Communicator, Config, DeviceSlice, DeviceSliceMut, Error, Op, bf16, f16,
};
use ringspan_tests::{
    Checker, Framework, Gpu, Kind, Move, Reduce, Rig, Value, assert_same, gpu_of, mix, pattern,
    seed, set_standin, signal_self, standin,
};

/// Elements of a shard: more than a slot, and for no algorithm a message so short that it is copied.
const LEN: usize = 144 << 10;

/// Checks calls on each kind of GPU memory, and gives the bytes that went through the host.
fn exercise(comm: &mut Communicator) -> u64 {
    let mut checker = Checker::new(comm);
    for kinds in Kind::GPU.chunks(1) {
        checker.kinds = kinds;
        checker.reduces::<u64>(Reduce::All, Op::Sum, 3 * LEN);
        checker.moves::<u64>(Move::AllGather, LEN);
    }
    comm.stats().through_host_bytes
}

#[track_caller]
fn assert_way(comm: &Communicator, words: &str) {
    let way = comm.summary().gpu.unwrap();
    assert!(way.contains(words), "{way}");
}

/// Waits until memory that is freed in the background has gone.
#[track_caller]
fn wait_for_allocations(count: i64) {
    let start = std::time::Instant::now();
    while standin(c"allocations") != count {
        assert!(start.elapsed() < Duration::from_secs(60), "the memory is still there");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn nics_use_gpu_memory_in_place() {
    for (gpu, way) in
        [(Gpu::DmaBuf, "NICs through dma-buf"), (Gpu::PeerMemory, "through nvidia-peermem (")]
    {
        Rig::SimulatedInfiniBand.job(3).on(gpu).run(|mut comm| {
            assert_eq!(exercise(&mut comm), 0);
            assert_way(&comm, way);

            let mut data = comm.alloc_device::<u64>(gpu_of(comm.rank()), 3 * LEN).unwrap();
            let before = comm.stats();
            comm.all_gather_in_place(&mut data).unwrap();
            assert_eq!(comm.stats().staged_bytes, before.staged_bytes);
            assert_eq!(comm.stats().placed_bytes - before.placed_bytes, 2 * 8 * LEN as u64);
        });
    }
}

#[test]
#[ignore = "needs a GPU and a NIC with GPUDirect RDMA"]
fn real_nics_use_gpu_memory_in_place() {
    Rig::Verbs.job(2).on(Gpu::Real).run(|mut comm| {
        assert_eq!(exercise(&mut comm), 0, "{:?}", comm.summary().gpu);
    });
}

#[test]
fn without_gpu_direct_everything_goes_through_the_host() {
    Rig::Shm.job(2).on(Gpu::Staged).launch(|mut start| {
        start.config.gpu_direct = start.config.rank == 0;
        let mut comm = start.connect().unwrap();
        assert_eq!(exercise(&mut comm), 2 * comm.stats().sent_bytes);
        assert_way(&comm, ["a neighbour cannot map", "RINGSPAN_GPU_DIRECT is 0"][comm.rank()]);
    });
}

#[test]
fn a_gpu_that_no_nic_reaches_is_staged_and_says_why() {
    Rig::SimulatedRoce.job(3).on(Gpu::Staged).run(|mut comm| {
        assert_eq!(exercise(&mut comm), 2 * comm.stats().sent_bytes);
        assert_way(&comm, "NICs through the host (ibv_reg_dmabuf_mr");
        assert_way(&comm, "nvidia-peermem is not loaded");
    });
}

#[test]
fn neighbours_read_gpu_memory_in_place() {
    Rig::Shm.job(3).on(Gpu::Staged).run(|mut comm| {
        assert_eq!(exercise(&mut comm), 0);
        assert_way(&comm, "neighbours through CUDA IPC");

        // The driver counts too, and nothing here waits for the whole device.
        let gpu = gpu_of(comm.rank());
        let [input, mut output] = [(); 2].map(|()| comm.alloc_device::<f32>(gpu, 3 * LEN).unwrap());
        comm.all_reduce(&input, &mut output, Op::Sum).unwrap();
        let counters = || [c"to_host_bytes", c"from_host_bytes", c"device_syncs"].map(standin);
        let before = (counters(), comm.stats().staged_bytes);
        comm.all_reduce(&input, &mut output, Op::Sum).unwrap();
        assert_eq!((counters(), comm.stats().staged_bytes), before);
        comm.barrier().unwrap();
    });
}

#[test]
fn neighbours_without_peer_access_stage_and_say_why() {
    Rig::Shm.job(2).on(Gpu::Staged).run(|mut comm| {
        set_standin(c"peer_access", 0);
        assert_eq!(exercise(&mut comm), 2 * comm.stats().sent_bytes);
        assert!(standin(c"to_host_bytes") >= comm.stats().sent_bytes.cast_signed());
        assert_way(&comm, "has no peer access");
    });
}

#[test]
fn ranks_mix_host_and_gpu_memory() {
    for rig in [Rig::SimulatedInfiniBand, Rig::Shm, Rig::Tcp] {
        rig.job(3).on(Gpu::DmaBuf).run(|mut comm| {
            let kinds: &[Kind] = if comm.rank() == 1 { &Kind::HOST } else { &Kind::GPU };
            let mut checker = Checker::new(&mut comm);
            checker.kinds = kinds;
            checker.everything::<f32>(1);
            checker.everything::<f32>(20_001);
        });
    }
}

/// The launches and copies of an allreduce in place on `len` elements of a framework's memory, once the
/// group has made its connections.
fn operations_of_a_sum(comm: &mut Communicator, address: u64, len: usize) -> [u64; 2] {
    let counts = || [c"launches", c"copies"].map(|name| standin(name).cast_unsigned());
    // SAFETY: the caller's framework outlives the slice.
    let mut data = unsafe { DeviceSliceMut::<f32>::from_raw(address, len, std::ptr::null_mut()) };
    comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
    let before = counts();
    comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
    [0, 1].map(|index| counts()[index] - before[index])
}

fn modelled_operations_of_a_sum(ranks: usize, rank: usize, count: usize) -> [u64; 2] {
    let mut options = Options::modelled(ranks);
    options.machine = Machine::GPU;
    options.ranks_per_node = ranks;
    let mut cluster = Cluster::new(&options).unwrap();
    let (collective, dtype, op) = (Collective::AllReduce, Dtype::F32, Op::Sum);
    let case = Case { collective, dtype, op, root: 0, count, in_place: true, is_registered: false };
    cluster.time(&case).unwrap();
    let before = cluster.meter().gpu_counts(rank);
    cluster.call(&case).unwrap();
    let after = cluster.meter().gpu_counts(rank);
    [after.launches - before.launches, after.copies - before.copies]
}

#[test]
fn a_sum_on_eight_gpus_takes_few_operations_and_as_many_as_in_the_model() {
    const LONGEST: usize = 256 << 20;
    Rig::Shm.job(8).on(Gpu::Staged).run(|mut comm| {
        // The driver only counts, so the gibibytes are never touched.
        set_standin(c"dry", 1);
        let mut framework = Framework::new(gpu_of(comm.rank()));
        for address in [framework.alloc(4 * LONGEST), framework.alloc_from_pool(4 * LONGEST)] {
            for (len, most) in [(2 << 10, 2), (256 << 10, 3), (LONGEST, 150)] {
                let counts = operations_of_a_sum(&mut comm, address, len);
                assert_eq!(counts, modelled_operations_of_a_sum(8, comm.rank(), len), "{len}");
                assert!(counts[0] + counts[1] <= most, "{len}: {counts:?}");
            }
        }
        assert_eq!(comm.stats().through_host_bytes, 0);
    });
}

#[test]
fn only_a_call_that_is_on_gpus_everywhere_is_fused() {
    Rig::Shm.job(3).on(Gpu::Staged).run(|mut comm| {
        for has_a_host in [false, true, false] {
            let is_on_host = has_a_host && comm.rank() == 1;
            let mut checker = Checker::new(&mut comm);
            checker.kinds = if is_on_host { &Kind::HOST } else { &Kind::GPU };
            checker.reduces::<f32>(Reduce::All, Op::Sum, LEN);
            assert_eq!(comm.last_algorithm() == Some(Algorithm::Fused), !has_a_host);
        }
    });
}

/// The host's own GPUs if they were asked for, and otherwise stand-ins.
fn any_gpu() -> Gpu {
    Gpu::from_env().unwrap_or(Gpu::Staged)
}

#[test]
fn any_gpu_gives_the_cpus_bits_in_the_reproducible_mode() {
    fn check<T: Value>(comm: &mut Communicator) {
        for len in [100, 9001] {
            let values = pattern::<T>(mix(seed(), comm.rank()), len);
            let mut data = comm.alloc_device::<T>(gpu_of(comm.rank()), len).unwrap();
            for &op in T::OPS {
                let (mut on_host, mut on_gpu) = (values.clone(), values.clone());
                comm.all_reduce_in_place(&mut on_host, op).unwrap();
                data.as_mut_slice().copy_from_host(&values).unwrap();
                comm.all_reduce_in_place(&mut data, op).unwrap();
                data.as_slice().copy_to_host(&mut on_gpu).unwrap();
                assert_same(&on_gpu, &on_host, format!("{op:?} of {}", std::any::type_name::<T>()));
            }
        }
    }
    Rig::Shm.job(5).on(any_gpu()).reproducible().run(|mut comm| {
        let signed = [check::<i8>, check::<i16>, check::<i32>, check::<i64>];
        let unsigned = [check::<u8>, check::<u16>, check::<u32>, check::<u64>];
        let floats = [check::<f16>, check::<bf16>, check::<f32>, check::<f64>];
        [signed, unsigned, floats].as_flattened().iter().for_each(|check| check(&mut comm));
    });
}

#[test]
fn any_gpu_serves_the_survivors_of_a_kill() {
    Rig::Shm.job(3).on(any_gpu()).victim(1).run(|mut comm| {
        // The survivors have the victim's memory mapped when it dies.
        let mut data = comm.alloc_device::<u32>(gpu_of(comm.rank()), LEN).unwrap();
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        if comm.rank() == 1 {
            signal_self(libc::SIGKILL);
        }
        let error = comm.all_reduce_in_place(&mut data, Op::Sum).unwrap_err();
        assert!(matches!(&error, Error::Lost { rank, .. } if rank.rank == 1), "{error}");
        assert_eq!(exercise(&mut comm.shrink().unwrap()), 0);
    });
}

#[test]
fn any_gpu_serves_ranks_that_are_threads() {
    Rig::Shm.job(1).on(any_gpu()).run(|_| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let addr = listener.local_addr().unwrap().to_string();
        let config = |rank| Config::new(rank, 3, &addr);
        std::thread::scope(|scope| {
            for config in [1, 2].map(config) {
                scope.spawn(|| assert_eq!(exercise(&mut Communicator::new(config).unwrap()), 0));
            }
            assert_eq!(exercise(&mut Communicator::with_listener(config(0), listener).unwrap()), 0);
        });
    });
}

#[test]
fn pool_memory_is_never_exported() {
    for rig in [Rig::SimulatedInfiniBand, Rig::Shm] {
        rig.job(2).on(Gpu::DmaBuf).run(|mut comm| {
            let mut framework = Framework::new(gpu_of(comm.rank()));
            let address = framework.alloc_from_pool(4 * LEN);
            // SAFETY: the framework outlives the region and the slice.
            let (_region, mut data) = unsafe {
                framework.write_late(address, bytemuck::cast_slice(&vec![3u32; LEN]));
                let data = DeviceSliceMut::<u32>::from_raw(address, LEN, framework.stream());
                (comm.register_device(address, 4 * LEN).unwrap(), data)
            };
            comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
            let (mut result, stats) = (vec![0; LEN], comm.stats());
            data.as_slice().copy_to_host(&mut result).unwrap();
            assert_same(&result, &vec![6; LEN], "the sum");
            assert!(stats.staged_bytes > 0 && stats.through_host_bytes == 0, "{stats:?}");
        });
    }
}

/// A framework's cache may free memory that a program has registered, against the rules.
#[test]
fn a_freed_address_is_not_taken_for_its_old_memory() {
    Rig::Shm.job(2).on(Gpu::Staged).run(|mut comm| {
        let gpu = gpu_of(comm.rank());
        let mut framework = Framework::new(gpu);
        let old = framework.alloc(4 * LEN);
        // SAFETY: the stand-in's memory is not reached through a region until a call finds that.
        let _region = unsafe { comm.register_device(old, 4 * LEN) }.unwrap();
        drop(framework);
        let mut framework = Framework::new(gpu);
        assert_eq!(framework.alloc(4 * LEN), old);
        // SAFETY: the framework outlives the slice.
        let mut data = unsafe { DeviceSliceMut::<u32>::from_raw(old, LEN, framework.stream()) };
        comm.all_gather_in_place(&mut data).unwrap();
        assert_eq!(comm.stats().staged_bytes, 2 * LEN as u64);
    });
}

#[test]
fn a_buffer_is_freed_while_its_neighbours_are_in_no_call() {
    Rig::Shm.job(2).on(Gpu::Staged).run(|mut comm| {
        let gpu = gpu_of(comm.rank());
        let [mut kept, mut data] = [(); 2].map(|()| comm.alloc_device::<u32>(gpu, LEN).unwrap());
        comm.all_gather_in_place(&mut kept).unwrap();
        comm.all_gather_in_place(&mut data).unwrap();
        // Rank 1 does nothing for rank 0's drop, and sees its own mapping go.
        let before = standin(c"allocations");
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            drop(data);
        } else {
            std::mem::forget(data);
        }
        wait_for_allocations(before - 1);
        comm.barrier().unwrap();
    });
}

#[test]
fn bad_arguments_are_refused() {
    Rig::Shm.job(1).on(Gpu::Staged).run(|mut comm| {
        let [mut here, mut there] = [0, 1].map(|gpu| comm.alloc_device::<u8>(gpu, 8).unwrap());
        comm.broadcast(&mut here, 0).unwrap();
        let (mut host, null) = ([0u8; 8], std::ptr::null_mut());
        // SAFETY: each is refused before it is used.
        let [mut stray, mut long, mut endless] =
            [(host.as_ptr() as u64, 8), (here.address(), 1 << 30), (here.address(), usize::MAX)]
                .map(|(address, len)| unsafe {
                    DeviceSliceMut::<u8>::from_raw(address, len, null)
                });
        let refusals = [
            (comm.all_gather(&here, &mut host), "the output is in host memory"),
            (comm.broadcast(&mut there, 0), "on GPU 1, but this communicator works on GPU 0"),
            (comm.broadcast(&mut stray, 0), "are not GPU memory"),
            (comm.broadcast(&mut long, 0), "reach past their allocation"),
            (comm.broadcast(&mut endless, 0), "more than any memory holds"),
            (here.as_slice().copy_to_host(&mut [0; 7]), "the host has 7 elements"),
            (comm.alloc_device::<u64>(0, usize::MAX).map(drop), "more than can be had"),
            (
                // SAFETY: it is refused.
                unsafe { comm.register_device(here.address(), 1 << 30) }.map(drop),
                "not in one allocation",
            ),
        ];
        for (outcome, words) in refusals {
            let error = outcome.unwrap_err();
            assert!(
                matches!(error, Error::Argument { .. }) && error.to_string().contains(words),
                "{error}"
            );
        }
        assert!(comm.alloc_device::<u8>(2, 1).unwrap_err().to_string().contains("no GPU 2"));
        let lengths =
            [here.as_slice().get(2..=7), here.as_slice().get(8..), here.as_slice().get(..9)];
        assert_eq!(
            lengths.map(|part| part.as_ref().map(DeviceSlice::len)),
            [Some(6), Some(0), None]
        );
        comm.broadcast(&mut here, 0).unwrap();
    });
}

/// Makes a good call, and then one in which rank 1's GPU has this switch set.
fn fail_with(switch: &'static std::ffi::CStr, value: i64, check: fn(&Error) -> bool) {
    Rig::Shm.job(3).on(Gpu::Staged).run(|mut comm| {
        let mut data = comm.alloc_device::<u32>(gpu_of(comm.rank()), LEN).unwrap();
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        comm.barrier().unwrap();
        comm.set_timeout(Duration::from_secs(2));
        set_standin(switch, if comm.rank() == 1 { value } else { 0 });
        let error = comm.all_reduce_in_place(&mut data, Op::Sum).unwrap_err();
        assert!(check(&error), "{error}");
        assert_eq!(comm.barrier(), Err(error));
        set_standin(switch, 0);
    });
}

#[test]
fn a_cuda_error_fails_every_rank() {
    fail_with(
        c"fault",
        700,
        |error| matches!(error, Error::Gpu { rank, reason, .. } if rank.rank == 1 && reason.contains("ILLEGAL_ADDRESS")),
    );
}

#[test]
fn a_stuck_stream_is_named_by_every_rank() {
    fail_with(
        c"paused",
        1,
        |error| matches!(error, Error::Timeout { rank, reason, .. } if rank.rank == 1 && reason.contains("its GPU")),
    );
}

/// Makes a good broadcast, and then one that fails with rank 1's copy into `data` still queued.
fn stall_a_broadcast(comm: &mut Communicator, data: &mut DeviceSliceMut<'_, u32>) {
    comm.broadcast(data, 0).unwrap();
    comm.barrier().unwrap();
    comm.set_timeout(Duration::from_millis(500));
    set_standin(c"stalled", (comm.rank() == 1).into());
    // A root that can leave its message in a socket fails only in the next call.
    comm.broadcast(data, 0).and_then(|()| comm.barrier()).unwrap_err();
}

#[test]
fn work_that_outlasts_its_call_comes_before_the_callers_next() {
    Rig::Shm.job(2).on(Gpu::Staged).run(|mut comm| {
        let mut framework = Framework::new(gpu_of(comm.rank()));
        let address = framework.alloc(4 * LEN);
        // SAFETY: the framework outlives the slice.
        let mut data = unsafe { DeviceSliceMut::<u32>::from_raw(address, LEN, framework.stream()) };
        stall_a_broadcast(&mut comm, &mut data);

        // A stream-ordered allocator may now give the memory to another tensor.
        // SAFETY: the framework owns the memory.
        unsafe { framework.write_late(address, bytemuck::cast_slice(&vec![7u32; LEN])) };
        framework.run_queued_work();
        set_standin(c"stalled", 0);
        framework.run_queued_work();
        let mut result = vec![0; LEN];
        data.as_slice().copy_to_host(&mut result).unwrap();
        assert_same(&result, &vec![7; LEN], "the next tensor");
    });
}

/// The stalled copy reads a neighbour's mapped buffer on shared memory, and a pinned slot on TCP.
#[test]
fn work_that_outlasts_its_call_keeps_its_memory_until_it_ends() {
    for rig in [Rig::Shm, Rig::Tcp] {
        rig.job(2).on(Gpu::Staged).run(|mut comm| {
            let (gpu, before) = (gpu_of(comm.rank()), standin(c"allocations"));
            let mut data = comm.alloc_device::<u32>(gpu, LEN).unwrap();
            stall_a_broadcast(&mut comm, &mut data.as_mut_slice());
            drop((comm, data));

            set_standin(c"stalled", 0);
            Framework::new(gpu).run_queued_work();
            assert_eq!(standin(c"misuses"), 0, "the work has used memory that was freed");
            wait_for_allocations(before);
        });
    }
}

#[test]
#[ignore = "needs a GPU with 10 GiB free, or RINGSPAN_TEST_GPU=staged and as much host memory"]
fn a_buffer_of_over_four_gibibytes() {
    const BLOCK: usize = 1 << 20;
    const BLOCKS: usize = (4 << 7) + 3;
    Rig::Shm.job(2).on(Gpu::from_env().unwrap_or(Gpu::Real)).run(|mut comm| {
        let block = |nth: usize, scale: u64| {
            Vec::from_iter((0..BLOCK).map(|at| (nth * BLOCK + at) as u64 * scale))
        };
        let mut data = comm.alloc_device::<u64>(gpu_of(comm.rank()), BLOCKS * BLOCK).unwrap();
        for nth in 0..BLOCKS {
            let (mut whole, own) = (data.as_mut_slice(), block(nth, comm.rank() as u64 + 1));
            whole.get_mut(nth * BLOCK..(nth + 1) * BLOCK).unwrap().copy_from_host(&own).unwrap();
        }
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        let mut result = vec![0; BLOCK];
        for nth in 0..BLOCKS {
            data.as_slice()
                .get(nth * BLOCK..(nth + 1) * BLOCK)
                .unwrap()
                .copy_to_host(&mut result)
                .unwrap();
            assert_same(&result, &block(nth, 3), format!("block {nth}"));
        }
    });
}
