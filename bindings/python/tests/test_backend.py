"""The calls of `torch.distributed`."""

import atexit
import functools
import operator
import os
import signal
import subprocess
import tempfile
import threading
import time
import unittest
import weakref
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from groups import LARGE, in_group, pattern, same, strided
from ranks import die, interrupt_soon, launch
from torch.distributed import ReduceOp

import ringspan

ARITHMETIC = [
    (ReduceOp.SUM, operator.add),
    (ReduceOp.PRODUCT, operator.mul),
    (ReduceOp.MIN, torch.minimum),
    (ReduceOp.MAX, torch.maximum),
]
BITWISE = [
    (ReduceOp.BAND, operator.and_),
    (ReduceOp.BOR, operator.or_),
    (ReduceOp.BXOR, operator.xor),
]


class Collectives(unittest.TestCase):
    @in_group(3)
    def test_every_type_and_operator(self, rank):
        exact = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
        cases = [(dtype, ARITHMETIC + BITWISE) for dtype in exact]
        cases += [(t, ARITHMETIC) for t in [torch.half, torch.bfloat16, torch.float, torch.double]]
        for dtype, ops in [*cases, (torch.cfloat, ARITHMETIC[:1])]:
            inputs = [pattern(r, 7, 3, dtype=dtype) for r in range(3)]
            for op, function in ops:
                dist.all_reduce(data := inputs[rank].clone(), op)
                same(data, functools.reduce(function, inputs))
        dist.all_reduce(data := torch.tensor(rank + 1j), ReduceOp.AVG)
        same(data, 1 + 1j)
        dist.all_reduce(data := torch.ones(2), dist._make_nccl_premul_sum(0.5))
        same(data, 1.5)
        dist.broadcast(data := torch.full((3,), rank + 1.0).to(torch.float8_e4m3fn), 1)
        same(data.float(), 2)

    @in_group(3)
    def test_the_average_of_integers_is_rounded_towards_zero(self, rank):
        for dtype in [torch.int8, torch.int32, torch.int64]:
            own = torch.tensor([127, -rank * rank, rank * rank], dtype=dtype)
            dist.all_reduce(data := own.clone(), ReduceOp.AVG)
            same(data, [127, -1, 1])
            dist.reduce(data := strided(own), 1, ReduceOp.AVG)
            same(data, [127, -1, 1] if rank == 1 else own)
            dist.reduce_scatter_tensor(data := own.new_empty(1), own, ReduceOp.AVG)
            same(data, [127, -1, 1][rank])

    @in_group(2)
    def test_autocast_leaves_lists_alone(self, rank):
        for dtype in [torch.half, torch.bfloat16, torch.float]:
            own, data = list(torch.full((2, 3), rank + 1, dtype=dtype)), torch.empty(2, 3).to(dtype)
            with torch.autocast("cpu", torch.half if dtype is torch.bfloat16 else torch.bfloat16):
                dist.all_to_all(list(data), own)
                same(data, [[1], [2]])
                dist.reduce_scatter(data[0], own)
                dist.scatter(data[1], own if rank == 0 else None, 0)
            same(data, [[3], [1]])

    @in_group(3)
    def test_every_collective_in_every_layout(self, rank):
        for form in [torch.clone, strided]:
            for dtype in [torch.float32, torch.cfloat]:
                for async_op in [False, True]:
                    self.check_collectives(rank, form, dtype, async_op)

    def check_collectives(self, rank, form, dtype, async_op):
        def call(function, *arguments, **keywords):
            work = function(*arguments, **keywords, async_op=async_op)
            if async_op:
                work.wait()

        def empty(*shape):
            return form(torch.full(shape, -1, dtype=dtype))

        inputs = torch.stack([pattern(r, 3, 4, dtype=dtype) for r in range(3)])
        own, total = form(inputs[rank]), inputs.sum(0)
        call(dist.all_reduce, data := form(own))
        same(data, total)
        call(dist.reduce, data := form(own), 2)
        same(data, total if rank == 2 else own)
        call(dist.broadcast, data := form(own), 1)
        same(data, inputs[1])
        call(dist.all_gather_into_tensor, data := empty(3, 3, 4), own)
        same(data, inputs)
        call(dist.all_gather, list(data := empty(3, 3, 4)), own)
        same(data, inputs)
        data = empty(3, 3, 4)
        call(dist.gather, own, list(data) if rank == 1 else None, 1)
        same(data, inputs if rank == 1 else -1)
        call(dist.scatter, data := empty(4), list(own) if rank == 2 else None, 2)
        same(data, inputs[2, rank])
        call(dist.reduce_scatter_tensor, data := empty(4), own)
        same(data, total[rank])
        call(dist.reduce_scatter, data := empty(4), list(own))
        same(data, total[rank])
        call(dist.all_to_all_single, data := empty(3, 4), own)
        same(data, inputs[:, rank])
        call(dist.all_to_all, list(data := empty(3, 4)), list(own))
        same(data, inputs[:, rank])

        rows = [1, 0, 2]
        call(dist.all_to_all_single, data := empty(3 * rows[rank], 4), own, [rows[rank]] * 3, rows)
        same(data, inputs.split(rows, 1)[rank].flatten(0, 1))
        call(dist.reduce_scatter, shard := empty(rows[rank], 4), list(own.split(rows)))
        call(dist.all_gather, list((data := empty(3, 4)).split(rows)), shard)
        same(data, total)
        call(dist.barrier)
        same(own, inputs[rank])

    @in_group(2)
    def test_only_some_ranks_pass_split_sizes(self, rank):
        for rows, expected in [([1, 1], [1, 11]), ([1, 2], [1, 11, 12])]:
            own = 10.0 * rank + torch.arange(sum(rows) if rank else 2)
            splits = [rows, rows] if rank else []
            dist.all_to_all_single(data := torch.empty_like(own), own, *splits)
            same(data, expected if rank else [0, 10])

    @in_group(2)
    def test_unusual_tensors(self, rank):
        data = torch.nn.Parameter(torch.ones(2, 3).t())
        dist.all_reduce(data)
        same(data.detach(), 2)
        with torch.inference_mode():
            data = torch.ones(2, 3).t()
        dist.all_reduce(data, async_op=True).wait()
        same(data, 2)
        data = torch.full((2,), 1j)
        dist.reduce_scatter_tensor(shard := torch.empty_like(data[:1]), data.conj())
        same(shard, -2j)
        dist.all_reduce(data := torch._neg_view(torch.tensor([1.0 + rank])), ReduceOp.MAX)
        same(data, -1)
        dist.all_reduce(torch.empty(0, 3))
        data = torch.full((4,), float(rank))
        dist.all_gather_into_tensor(data, data[2 * rank :][:2])
        same(data, [0, 0, 1, 1])
        dist.all_reduce(data := torch.eye(3)[: 2 + rank].sum(0).diag().to_sparse(1))
        same(data.to_dense(), torch.tensor([2, 2, 1]).diag())

    @in_group(2)
    def test_a_calls_tensors_may_overlap(self, rank):
        def results(group):
            rows = torch.arange(28.0).view(7, 4) + 100 * rank
            for start in range(3):
                whole = rows[start]
                dist.all_gather_into_tensor(whole, whole[start:][:2], group)
                whole = rows[3 + start]
                dist.reduce_scatter_tensor(whole[start:][:2], whole, group=group)
            group.allreduce_coalesced([rows[6], rows[6], rows[6, 1:]]).wait()
            return rows

        same(results(dist.group.WORLD), results(dist.new_group(backend="gloo")))

    @in_group(2)
    def test_an_all_to_all_may_overlap(self, rank):
        for start in range(2):
            data = torch.arange(5.0) + 10 * rank
            rows = [[1, 2], [2, 2]][rank]
            dist.all_to_all_single(data[start:][: sum(rows)], data[: sum(rows)], rows, rows)
            same(data[start:][: sum(rows)], [1, 2, 12, 13] if rank else [0, 10, 11])

    @in_group(2)
    def test_unaligned_tensors(self, rank):
        data = torch.frombuffer(bytearray(9), dtype=torch.int32, offset=1).fill_(rank + 1)
        dist.all_gather_into_tensor(whole := data.new_empty(4), data)
        same(whole, [1, 1, 2, 2])
        dist.broadcast(data, 1)
        dist.all_reduce(data)
        same(data, 4)

    @in_group(2)
    def test_autograd_may_have_saved_a_tensor_that_is_not_contiguous(self, rank):
        weight = torch.nn.Parameter(torch.full((2, 3), rank + 1.0).t())
        loss = weight.square().sum()
        dist.broadcast(weight, 1)
        dist.all_reduce(weight)
        loss.backward()
        same(weight.grad, 8)

    @in_group(2)
    def test_objects_and_functional_and_coalesced_calls(self, rank):
        world = dist.group.WORLD
        self.assertEqual((dist.get_backend(), world.name()), ("ringspan", "ringspan"))
        dist.all_gather_object(objects := [None, None], {"rank": "é" * rank})
        self.assertEqual(objects, [{"rank": ""}, {"rank": "é"}])
        data = torch.full((2,), rank + 1.0)
        same(functional.all_reduce(data, "avg", world).wait(), 1.5)
        same(functional.all_gather_tensor(data, 0, world).wait(), [1, 1, 2, 2])
        same(functional.reduce_scatter_tensor(data, "sum", 0, world).wait(), 3)
        same(functional.all_to_all_single(data, None, None, world).wait(), [1, 2])
        with dist._coalescing_manager():
            dist.all_reduce(first := data.clone())
            dist.all_reduce(second := torch.ones(3, dtype=torch.int32))
        world.allreduce(first).wait()
        world.allreduce([second], ReduceOp.PRODUCT).wait()
        world.broadcast(data, root=1).wait()
        same(torch.cat([first, second, data]), [6, 6, 4, 4, 4, 2, 2])

    @in_group(2)
    def test_work_runs_in_the_background_and_in_order(self, rank):
        side, data = dist.new_group(), torch.ones(4)
        if rank == 1:
            dist.barrier(side)
        works = [dist.all_reduce(data, async_op=True) for _ in range(3)]
        future = works[-1].get_future().then(lambda done: done.value()[0] + 1)
        if rank == 0:
            self.assertFalse(works[0].is_completed() or future.done())
            self.assertRaises(ringspan.DeadlineError, works[0].wait, timedelta(milliseconds=10))
            dist.barrier(side)
        same(future.wait(), 9)
        dist.all_reduce(data, async_op=True)
        dist.all_reduce(data)
        same(data, 32)
        self.assertTrue(all(work.is_success() for work in works))

        def again(done):
            return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

        same(dist.all_reduce(data, async_op=True).get_future().then(again).wait(), 128)
        dist.barrier()
        alive = weakref.ref(data)
        del data, works, future
        dist.barrier()
        self.assertIsNone(alive())

    @in_group(2)
    def test_a_queued_call_keeps_the_lists_and_options_that_it_was_given(self, rank):
        world, gate, works = dist.group.WORLD, dist.new_group(), []
        if rank == 1:
            dist.barrier(gate)
        dist.barrier(async_op=True)
        data = torch.full((7, 1), rank + 1.0)
        whole = [list(torch.zeros(2, 1))] if rank == 0 else []
        calls = [
            (dist.AllreduceOptions, world.allreduce),
            (dist.ReduceOptions, world.reduce),
            (dist.ReduceScatterOptions, lambda *a: world.reduce_scatter(a[0], [[one, one]], a[1])),
            (dist.BroadcastOptions, world.broadcast),
            (dist.GatherOptions, functools.partial(world.gather, whole)),
            (dist.ScatterOptions, lambda tensors, opts: world.scatter(tensors, whole, opts)),
            (dict, lambda tensors, _: (world.recv if rank else world.send)(tensors, 1 - rank, 0)),
        ]
        one = torch.ones(1)
        for row, (kind, call) in zip(data, calls, strict=True):
            works.append(call(tensors := [row], opts := kind()))
            tensors.clear()
            if hasattr(opts, "reduceOp"):
                opts.reduceOp = ReduceOp.MIN
        if rank == 0:
            dist.barrier(gate)
        for work in works:
            work.wait()
        same(data[:, 0], [3, 2, 2, 1, 2, 2, 1] if rank else [3, 3, 2, 1, 1, 1, 1])

    @in_group(4)
    def test_subgroups_and_a_second_start(self, rank):
        pair, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        alone, _ = dist.new_subgroups(1)
        dist.all_reduce(data := torch.tensor([rank]), group=pair)
        dist.all_reduce(data, group=alone)
        same(data, 2 + 2 * (rank % 2))
        dist.barrier()
        store = dist.distributed_c10d._get_default_store().underlying_store
        dist.destroy_process_group()
        self.assertEqual(threading.active_count(), 1)
        dist.init_process_group("ringspan", store=store, rank=rank, world_size=4)
        dist.all_reduce(data)
        same(data, 12)


class Meeting(unittest.TestCase):
    def test_every_group_joins_an_aggregation_node(self):
        @in_group(2)
        def job(self, rank):
            data = torch.ones(4)
            for group in (dist.group.WORLD, dist.new_group()):
                dist.all_reduce(data, group=group)
                self.assertIn("aggregation nodes", group._lane._comm.summary()["aggregation"])
            same(data, 4)

        # Over TCP each rank counts as a host.
        with mock.patch.dict(os.environ, RINGSPAN_SECRET="shared", RINGSPAN_TRANSPORT="tcp"):
            command = [os.environ["LAUNCHER"], "aggregator", "--listen", "127.0.0.1:0"]
            node = self.enterContext(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
            self.addCleanup(node.kill)
            os.environ["RINGSPAN_AGGREGATION"] = node.stderr.readline().split()[-1]
            os.environ["RINGSPAN_ALGORITHM"] = "aggregation"
            job(self)

    def test_a_restart_ignores_what_a_dead_rank_has_left_in_the_store(self):
        path = os.path.join(self.enterContext(tempfile.TemporaryDirectory()), "store")

        def join(rank):
            store, timeout = dist.FileStore(path), timedelta(seconds=20)
            dist.init_process_group(
                "ringspan", store=store, rank=rank, world_size=2, timeout=timeout
            )

        def first(rank):
            # Both die once rank 0's address is in the store.
            def connect(meeting, *_):
                meeting._store.wait(["root"])
                die()

            with mock.patch("ringspan.torch._meeting.Meeting._connect", connect):
                join(rank)

        def second(rank):
            time.sleep(0 if rank else 0.2)
            join(rank)
            dist.barrier()
            dist.destroy_process_group()

        launch(2, first, killed=[0, 1])
        launch(2, second)


class Failures(unittest.TestCase):
    @in_group(2)
    def test_a_mistake_that_all_ranks_make_is_explained_and_harmless(self, rank):
        ones = torch.ones(4)
        cases = [
            (
                "quantized",
                lambda: dist.all_reduce(torch._make_per_tensor_quantized_tensor(ones.byte(), 1, 0)),
            ),
            ("sparse", lambda: dist.broadcast(ones.to_sparse(), 0)),
            ("expanded", lambda: dist.all_reduce(ones.expand(2, 4))),
            ("has no operator", lambda: dist.all_reduce(ones, ReduceOp.BAND)),
            ("has no operator", lambda: dist.reduce(ones + 1j, 0, ReduceOp.MAX)),
            ("1 tensors, but the group has 2", lambda: dist.all_gather([ones], ones)),
            ("3 rows", lambda: dist.all_to_all_single(torch.ones(3, 2), torch.ones(3, 2))),
            ("expanded", lambda: dist.recv(ones.expand(2, 4))),
            ("differ in length", lambda: dist.all_gather_coalesced([[ones], []], [ones])),
            ("peer is 2", lambda: dist.send(ones, 2)),
        ]
        for text, call in cases:
            with self.assertRaisesRegex(ringspan.ArgumentError, text):
                call()
        dist.all_reduce(ones)
        same(ones, 2)

    @in_group(3)
    def test_errors_name_ranks_by_their_numbers_in_the_job(self, rank):
        group = dist.new_group([1, 2])
        if rank > 0:
            work = dist.all_reduce(torch.ones(rank), group=group, async_op=True)
            for wait in [work.get_future().wait, work.wait]:
                with self.assertRaisesRegex(RuntimeError, r"rank 2 \(\S+ pid \d+\) passed 2 f32"):
                    wait()
            self.assertEqual(sorted(work.exception().ranks), [1, 2])
        if rank == 2:
            dist.send(torch.ones(4), 0)
        if rank == 0:
            with self.assertRaisesRegex(
                ringspan.DisagreementError, "rank 2 sent 16 bytes, rank 0 has room for 12"
            ):
                dist.recv(torch.ones(3), 2)
        dist.barrier()

    @in_group(3, killed=[2])
    def test_a_first_message_notices_that_its_peer_is_dead(self, rank):
        groups = [dist.new_group([peer, 2]) for peer in range(2)]
        dist.barrier()
        if rank == 2:
            die()
        with self.assertRaisesRegex(ringspan.LostError, r"(send|recv).*: rank 2 .* is lost"):
            (dist.send if rank else dist.recv)(torch.ones(LARGE), 2, group=groups[rank])

    @in_group(2)
    def test_an_abort_between_calls_reaches_the_others(self, rank):
        side = dist.new_group()
        if rank == 0:
            side.abort()
        else:
            self.assertRaisesRegex(ringspan.AbortedError, "rank 0", dist.barrier, side)
        dist.barrier()

    @in_group(2)
    def test_an_exit_waits_for_no_call_that_is_pending(self, rank):
        side = dist.new_group(backend="gloo")
        if rank == 0:
            works = [dist.barrier(async_op=True), dist.isend(torch.ones(LARGE), 1)]
            atexit._run_exitfuncs()
            self.assertTrue(all(work.exception() for work in works))
        dist.barrier(side)

    @in_group(2)
    def test_an_exit_handler_may_use_a_group_that_is_newer_than_it(self, rank):
        data = torch.ones(1)
        atexit.register(lambda: dist.all_reduce(data, group=group))
        group = dist.new_group()
        atexit._run_exitfuncs()
        same(data, 2)
        self.assertRaisesRegex(ringspan.Error, "destroyed", dist.barrier, group)

    @in_group(2)
    def test_ctrl_c_and_abort(self, rank):
        side, gloo = dist.new_group(), dist.new_group(backend="gloo")
        if rank == 0:
            interrupt_soon()
            self.assertRaises(KeyboardInterrupt, dist.barrier)
        dist.barrier(side)
        with self.assertRaisesRegex(ringspan.AbortedError, "rank 0"):
            # Rank 0 did enter the first of these, so that one may succeed.
            dist.barrier()
            dist.barrier()
        if rank == 0:
            works = [dist.barrier(side, async_op=True), dist.irecv(torch.ones(1), 1, side)]
            interrupt_soon()
            self.assertRaises(KeyboardInterrupt, works[0].wait)
            side.abort()
            for work in works:
                self.assertRaises(ringspan.AbortedError, work.wait)
        dist.barrier(gloo)

    @in_group(2)
    def test_a_signal_handler_may_destroy_the_group_that_it_interrupts(self, rank):
        def handler(*_):
            self.assertRaisesRegex(RuntimeError, "signal handler", dist.barrier, group)
            dist.destroy_process_group(group)

        group = dist.new_group()
        if rank == 0:
            message = dist.isend(torch.ones(LARGE), 1, group)
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            self.assertRaises(ringspan.AbortedError, dist.barrier, group)
            self.assertRaises(ringspan.AbortedError, message.wait)
        dist.barrier()
        if rank == 1:
            with self.assertRaisesRegex(ringspan.AbortedError, "rank 0"):
                dist.barrier(group)
                dist.barrier(group)

    @in_group(2)
    def test_a_timeout_names_the_rank(self, rank):
        os.environ["RINGSPAN_TIMEOUT"] = "1"
        dist.barrier()
        group, other = dist.new_group(), dist.new_group(timeout=timedelta(hours=1))
        if rank == 0:
            other.set_timeout(timedelta(seconds=0.5))
            work, message = dist.barrier(other, async_op=True), dist.irecv(torch.ones(1), 1, group)
            self.assertRaisesRegex(ringspan.DeadlineError, "in 1s: rank 1", dist.barrier, group)
            self.assertRaisesRegex(ringspan.DeadlineError, "rank 1 .* in 1 s", message.wait)
            self.assertRaisesRegex(ringspan.DeadlineError, "in 500ms: rank 1", work.wait)
        dist.barrier()
