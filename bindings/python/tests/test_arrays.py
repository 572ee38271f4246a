"""The communicator on NumPy arrays and other objects."""

import array
import contextlib
import ctypes
import logging
import multiprocessing
import os
import pickle
import threading
import time
import unittest

import numpy as np
from numpy.testing import assert_array_equal as same
from ranks import die, interrupt_soon, on_ranks

import ringspan

INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
ARITHMETIC = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def pattern(rank, length, dtype="f4"):
    return ((np.arange(length) * (rank + 2) + rank) % 5).astype(dtype)


class DLPackOnly:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OldDLPack:
    def __init__(self, inner):
        self.inner, self.__dlpack_device__ = inner, inner.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


class Results(unittest.TestCase):
    @on_ranks(3)
    def test_every_type_and_operator(self, comm):
        cases = [(t, ARITHMETIC | BITWISE) for t in [*INTEGERS, "?"]]
        cases += [(t, ARITHMETIC) for t in ["f2", "f4", "f8"]]
        for dtype, ops in cases:
            inputs = np.stack([pattern(rank, 77, dtype) for rank in range(3)])
            for op, function in ops.items():
                data = inputs[comm.rank].copy()
                comm.all_reduce(data, op=op)
                same(data, function.reduce(inputs, dtype=dtype), f"{dtype} {op}")
        for dtype in ["c8", "c16"]:
            data, mean = np.full(5, comm.rank + 2j, dtype), np.empty(5, dtype)
            comm.all_reduce(data, mean, " AVG ")
            comm.all_reduce(data)
            same([data, mean], [[3 + 6j] * 5, [1 + 2j] * 5])

    @on_ranks(3)
    def test_every_collective(self, comm):
        rank = comm.rank
        for n in [0, 1, 20_000]:
            inputs = np.stack([pattern(r, 3 * n, "c8") * (1 + 2j) for r in range(3)])
            own, total, part = inputs[rank], inputs.sum(0), slice(rank * n, rank * n + n)
            shard, whole = np.empty(n, "c8"), np.empty(3 * n, "c8")
            comm.reduce_scatter(own, shard)
            same(shard, total[part])
            comm.all_gather(shard, whole)
            same(whole, total)
            comm.all_to_all(own, whole)
            same(whole, inputs[:, part].ravel())
            comm.scatter(own if rank == 1 else None, shard, root=1)
            same(shard, inputs[1, part])
            comm.gather(shard, whole if rank == 2 else None, root=2)
            comm.broadcast(whole, root=2)
            same(whole, inputs[1])
            whole[:] = own
            comm.reduce(whole, root=1)
            same(whole, total if rank == 1 else own)
            comm.send_recv(own, (rank + 1) % 3, whole, (rank - 1) % 3)
            same(whole, inputs[rank - 1])
        if rank == 0:
            comm.send(b"text", 2)
        if rank == 2:
            comm.recv(text := bytearray(4), 0)
            self.assertEqual(text, b"text")
        comm.barrier()

    @on_ranks(3, transport="tcp")
    def test_uneven_collectives_count_elements_of_any_size(self, comm):
        rank, counts = comm.rank, np.array([2, 0, 3])
        self.assertEqual(comm.summary()["transport"], "tcp")
        self.assertEqual((comm.summary()["ports"], comm.summary()["why_tcp"]), ([], None))
        for dtype in ["i2", "c16", "S3", ">f4", [("a", "i1"), ("Oh", "f8")]]:
            whole = np.zeros(5, dtype)
            comm.all_gather(np.full(counts[rank], rank).astype(dtype), whole, counts)
            same(whole, np.array([0, 0, 2, 2, 2]).astype(dtype))
            whole = np.zeros(3 * rank, dtype)
            comm.all_to_all(np.full(3, rank).astype(dtype), whole, [0, 1, 2], [rank] * 3)
            same(whole, np.repeat([0, 1, 2], rank).astype(dtype))
        shard = np.zeros(counts[rank], "c8")
        comm.reduce_scatter(np.arange(5, dtype="c8") * 1j, shard, counts=counts)
        same(shard, [[0, 3j], [], [6j, 9j, 12j]][rank])

    @on_ranks(2)
    def test_overlap_runs_in_place_or_is_refused(self, comm):
        data = np.arange(8.0)
        shard = data[4 * comm.rank :][:4]
        comm.reduce_scatter(data, shard)
        comm.all_gather(shard, data)
        comm.all_reduce(data, data)
        same(data, 4 * np.arange(8))
        with self.assertRaisesRegex(ringspan.ArgumentError, "overlap"):
            comm.all_reduce(data[:4], data[1:5])

    @on_ranks(2)
    def test_kinds_of_object(self, comm):
        for wrap in [memoryview, DLPackOnly, OldDLPack, lambda data: data.__dlpack__()]:
            data = np.ones((2, 1, 3), "f4")[1:]
            comm.all_reduce(wrap(data))
            same(data.base.ravel(), [1, 1, 1, 2, 2, 2])
        for data in [array.array("l", [1, 1]), (ctypes.c_double * 2)(1, 1), bytearray([1, 1])]:
            comm.all_reduce(data)
            self.assertEqual(list(data), [2, 2])
        comm.all_reduce(scalar := np.array(1.5))
        comm.all_reduce(np.float64(1.5), mean := np.array(0.0), "avg")
        self.assertEqual((scalar, mean), (3, 1.5))
        comm.broadcast(text := bytearray(2) if comm.rank else b"ok")
        self.assertEqual(text, b"ok")

    @on_ranks(2)
    def test_allocated_memory_is_not_copied_and_outlives_its_communicator(self, comm):
        n = 1 << 18
        data = np.frombuffer(comm.alloc(4 * n), "f4")
        same(data, 0)
        data += 1
        whole = np.empty(2 * n, "f4")
        with comm.register(whole):
            comm.all_gather(data, whole)
        self.assertEqual(
            comm.stats(), {"sent_bytes": 4 * n, "staged_bytes": 0, "through_host_bytes": 0}
        )
        comm.close()
        same(whole[n:], data)

    @on_ranks(3)
    def test_split(self, comm):
        half = comm.split(None if comm.rank == 1 else 7, -comm.rank)
        if comm.rank == 1:
            return self.assertIsNone(half)
        with half:
            half.all_gather(np.array([comm.rank]), ranks := np.zeros(2, int))
        same(ranks, [2, 0])


class Failures(unittest.TestCase):
    @on_ranks(2)
    def test_a_mistake_that_all_ranks_make_is_explained_and_harmless(self, comm):
        ones, frozen = np.ones((4, 4), "f4"), np.ones(4, "f4")
        frozen.flags.writeable = False
        askew = np.frombuffer(bytearray(17), "f4", offset=1)
        cases = [
            ("not C-contiguous", lambda: comm.all_reduce(ones.T)),
            ("not C-contiguous", lambda: comm.all_reduce(DLPackOnly(ones[:, 1]))),
            ("read-only", lambda: comm.all_reduce(frozen)),
            ("read-only", lambda: comm.all_reduce(DLPackOnly(frozen))),
            ("align", lambda: comm.all_reduce(askew)),
            ("list item .* a float", lambda: comm.all_reduce([1.0])),
            ("Python objects", lambda: comm.broadcast(np.array([None]))),
            ("Python objects", lambda: comm.broadcast(np.zeros(1, [("a", "O")]))),
            ("cannot be reduced", lambda: comm.all_reduce(ones.astype(">f4"))),
            ("complex64 has no operator max", lambda: comm.all_reduce(ones + 1j, op="max")),
            ("bool has no operator avg", lambda: comm.all_reduce(ones > 0, op="avg")),
            ("has no operator", lambda: comm.all_reduce(ones, op="xor")),
            ('"mean".*sum, prod', lambda: comm.all_reduce(ones, op="mean")),
            ("float32.*float64", lambda: comm.all_reduce(ones, np.ones(16))),
            ("16 .* 4", lambda: comm.all_reduce(ones, np.ones(4, "f4"))),
            ("root is 2", lambda: comm.broadcast(ones, 2)),
            ("root is -1", lambda: comm.broadcast(ones, -1)),
            ("counts", lambda: comm.all_gather(ones[0], ones.copy(), [4, -4])),
            ("root cannot", lambda: comm.reduce(ones, root=0.0)),
            ("both", lambda: comm.all_to_all(ones, ones.copy(), [8, 8])),
        ]
        for text, call in cases:
            with self.assertRaisesRegex(ringspan.ArgumentError, text):
                call()
        comm.all_reduce(ones)
        same(ones, 2)

    @on_ranks(2)
    def test_no_shard_ends_inside_an_element(self, comm):
        for dtype in ["c16", "S6"]:
            whole = np.zeros(3, dtype)
            for output in [whole.copy(), whole, whole[:]]:
                with self.assertRaisesRegex(ringspan.ArgumentError, "3 elements do not divide"):
                    comm.all_to_all(whole, output)
        whole = np.zeros(3, "c16")
        for shard in [np.zeros(1, "c16"), np.zeros(2, "c16"), whole[comm.rank :][:1]]:
            self.assertRaises(ringspan.ArgumentError, comm.reduce_scatter, whole, shard)
            self.assertRaises(ringspan.ArgumentError, comm.all_gather, shard, whole)
            # Each rank names itself as the root, so that both refuse.
            self.assertRaises(ringspan.ArgumentError, comm.scatter, whole, shard, comm.rank)
            self.assertRaises(ringspan.ArgumentError, comm.gather, shard, whole, comm.rank)

    @on_ranks(2)
    def test_a_refused_call_never_pairs_with_the_next(self, comm):
        data = np.ones(8)
        if comm.rank == 0:
            with self.assertRaisesRegex(ringspan.RejectedError, "rank 1 .* not C-contiguous"):
                comm.all_reduce(data[:4])
        else:
            self.assertRaises(ringspan.ArgumentError, comm.all_reduce, data[::2])
            self.assertRaises(ringspan.Error, comm.all_reduce, data[:4])

    @on_ranks(2)
    def test_an_argument_of_the_wrong_type_refuses_the_call(self, world):
        data, whole = np.ones(1), np.ones(2)
        cases = [
            ("root", 0, lambda comm, it: comm.broadcast(data, it)),
            ("root", 0, lambda comm, it: comm.reduce(data, root=it)),
            ("root", 0, lambda comm, it: comm.gather(data, whole, it)),
            ("root", 0, lambda comm, it: comm.scatter(whole, data, it)),
            ("counts", [1, 1], lambda comm, it: comm.all_gather(data, whole, it)),
            ("counts", [1, 1], lambda comm, it: comm.reduce_scatter(whole, data, counts=it)),
            ("counts", [1, 1], lambda comm, it: comm.all_to_all(whole, whole + 1, [1, 1], it)),
            ("color", 0, lambda comm, it: comm.split(it)),
            ("key", 0, lambda comm, it: comm.split(0, it)),
            ("lobby", None, lambda comm, it: comm.grow(it)),
            ("window", ringspan.Window(world, 8), lambda comm, it: comm.expose(it)),
        ]
        for name, right, call in cases:
            with world.split(0) as comm:
                error = ringspan.ArgumentError if comm.rank else ringspan.RejectedError
                with self.assertRaisesRegex(error, f"the {name} cannot be used"):
                    call(comm, 1.5 if comm.rank else right)
                    # A rank that only sends may have left the call before it hears.
                    comm.barrier()
                world.barrier()

    @on_ranks(2)
    def test_a_thread_that_polls_the_counters_fails_no_call(self, comm):
        def poll():
            while not is_done:
                with contextlib.suppress(ringspan.Error):
                    comm.summary()

        is_done, poller = False, threading.Thread(target=poll, daemon=True)
        poller.start()
        for _ in range(200):
            comm.barrier()
        is_done = True
        poller.join()

    def test_no_method_holds_the_gil_while_a_thread_of_the_library_logs(self):
        class Slow(logging.Handler):
            def emit(self, record):
                is_logging.set()
                time.sleep(0.05)

        @on_ranks(2, transport="tcp")
        def job(self, comm):
            comm.barrier()
            if comm.rank == 1:
                return self.assertTrue(is_done.wait(60))
            # The flush gives up on these bytes, and warns of that while it holds the driver's lock.
            comm.send(bytes(1 << 20), 1)
            comm.set_timeout(0.05)
            logging.getLogger("ringspan").addHandler(Slow())
            threading.Thread(target=ringspan._native.flush_for_exit).start()
            self.assertTrue(is_logging.wait(30))
            with contextlib.suppress(ringspan.ArgumentError):
                call(comm)
            is_done.set()

        names = ["last_call", "recent_calls", "summary", "stats"]
        calls = [getattr(ringspan.Communicator, name) for name in names]
        calls += [lambda comm: comm.set_timeout(0.05), lambda comm: comm.broadcast(None)]
        for call in calls:  # noqa: B007
            is_logging, is_done = threading.Event(), multiprocessing.get_context("fork").Event()
            job(self)

    @on_ranks(2)
    def test_a_disagreement_names_both_ranks(self, comm):
        with self.assertRaisesRegex(ringspan.DisagreementError, "rank 1 .* passed 4 f64") as caught:
            comm.all_reduce(np.ones(3 + comm.rank))
        copy = pickle.loads(pickle.dumps(caught.exception))
        self.assertEqual((sorted(copy.ranks), str(copy)), ([0, 1], str(caught.exception)))
        self.assertRegex(comm.recent_calls()[-1], "all_reduce #1 .* failed")

    @on_ranks(3, killed=[1])
    def test_survivors_go_on(self, comm):
        comm.barrier()
        if comm.rank == 1:
            time.sleep(0.2)
            die()
        with self.assertRaisesRegex(ringspan.LostError, "rank 1 .* is lost") as caught:
            comm.barrier()
        self.assertEqual(caught.exception.ranks, (1,))
        with comm.shrink() as rest:
            self.assertEqual(rest.lineage, ([0, 2], 1))
            rest.all_reduce(data := np.ones(1))
        same(data, 2)

    @on_ranks(2)
    def test_ctrl_c_ends_a_call_on_every_rank(self, comm):
        if comm.rank == 0:
            interrupt_soon()
            self.assertRaises(KeyboardInterrupt, comm.recv, bytearray(1), 1)
        else:
            with self.assertRaisesRegex(ringspan.AbortedError, "rank 0"):
                comm.recv(bytearray(1), 0)

    @on_ranks(1)
    def test_ctrl_c_ends_the_start_up(self, _):
        listener = ringspan.Listener()
        interrupt_soon()
        with self.assertRaises(KeyboardInterrupt):
            ringspan.Communicator(0, 2, listener.addr, listener=listener)

    @on_ranks(2)
    def test_other_threads_run_during_a_call(self, comm):
        def meddle():
            while True:
                try:
                    comm.stats()
                except ringspan.Error as error:
                    self.assertIn("in another call", str(error))
                    return comm.abort()
                time.sleep(0.05)

        if comm.rank == 0:
            threading.Timer(0.1, meddle).start()
        self.assertRaises(ringspan.AbortedError, comm.recv, bytearray(1), 1 - comm.rank)

    @on_ranks(2)
    def test_a_deadline_names_the_late_rank(self, comm):
        comm.set_timeout(0.2)
        time.sleep(2 * comm.rank)
        with self.assertRaisesRegex(ringspan.Error, "no progress in 200ms: rank 1"):
            comm.barrier()

    @on_ranks(1)
    def test_settings_and_lifetime(self, comm):
        for keywords in [{"timeout": 0}, {"timeout": float("nan")}, {"transport": "rdma"}]:
            with self.assertRaisesRegex(ringspan.SettingError, f"(?i){next(iter(keywords))}"):
                ringspan.Communicator(0, 1, "", **keywords)
        self.assertRaises(ringspan.ArgumentError, comm.alloc, 1 << 63)
        with self.assertLogs("ringspan", logging.WARNING) as logs:
            ringspan.Communicator(0, 1, "", aggregation="127.0.0.1:9").close()
        self.assertIn("RINGSPAN_AGGREGATION has no effect", logs.output[0])
        os.environ["RINGSPAN_TIMEOUT"] = "soon"
        with self.assertRaisesRegex(ringspan.SettingError, 'RINGSPAN_TIMEOUT is "soon"'):
            ringspan.Communicator.from_env()
        comm.close()
        self.assertRaisesRegex(ringspan.Error, "closed", comm.barrier)
