"""Futures, and the collectives that their callbacks start."""

import threading
import time
import unittest
from unittest import mock

import torch
import torch.distributed as dist
from groups import in_group, same


def reduce_again(done):
    dist.all_reduce(done.value()[0])
    return done.value()


def on_either_thread(rank, start):
    """Runs `start`, which is given a function that starts a sum and returns its future.

    Rank 0's sums are all pending until `start` returns, so its callbacks run on the group's thread.
    Rank 1 waits for each, so its callbacks run as they are added.
    """

    def reduce(tensor):
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 1:
            work.wait()
        return work.get_future()

    gate = dist.new_group()
    if rank == 1:
        dist.barrier(gate)
    futures = start(reduce)
    if rank == 0:
        dist.barrier(gate)
    torch.futures.wait_all(futures)


class Callbacks(unittest.TestCase):
    @in_group(2)
    def test_callbacks_with_their_own_group_pair_up_on_either_thread(self, rank):
        def again(done):
            threads.add(threading.current_thread().name)
            dist.all_reduce(done.value()[0], group=own)

        own, gate, threads, futures = dist.new_group(), dist.new_group(), set(), []
        tensors = [torch.ones(1), torch.ones(2)]
        if rank == 1:
            dist.barrier(gate)
        for tensor in tensors:
            work = dist.all_reduce(tensor, async_op=True)
            if rank == 1:
                work.wait()
            futures.append(work.get_future().then(again))
        if rank == 0:
            dist.barrier(gate)
        torch.futures.wait_all(futures)
        same(torch.cat(tensors), 4)
        self.assertEqual(threads, {threading.current_thread().name if rank else "ringspan"})

    @in_group(2)
    def test_their_calls_have_the_same_place_on_either_thread(self, rank):
        def each_at_once(reduce):
            return [reduce(row).then(reduce_again).then(reduce_again) for row in data]

        def all_at_the_end(reduce):
            futures = [reduce(row) for row in data]
            return [future.then(reduce_again).then(reduce_again) for future in futures]

        for start in [each_at_once, all_at_the_end]:
            data = torch.tensor([[1.0], [10.0], [100.0]])
            on_either_thread(rank, start)
            same(data[:, 0], [8, 80, 800])

    @in_group(2)
    def test_a_call_that_cannot_have_its_place_fails(self, rank):
        def backwards(reduce):
            futures = [reduce(row) for row in torch.ones(2, 1)]
            return [future.then(reduce_again) for future in reversed(futures)]

        with self.assertRaisesRegex(RuntimeError, "rank 0" if rank else "too late"):
            on_either_thread(rank, backwards)

    @in_group(2)
    def test_a_wait_for_a_call_that_the_callback_holds_up_fails(self, rank):
        gate = dist.new_group()
        if rank == 1:
            dist.barrier(gate)
        first, second = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
        if rank == 0:
            waited = first.get_future().then(lambda _: second.wait())
            dist.barrier(gate)
            self.assertRaisesRegex(RuntimeError, "holds up", waited.wait)
        second.wait()

    @in_group(2)
    def test_a_wait_follows_the_future_but_not_its_callbacks(self, rank):
        def slow(future, result):
            time.sleep(0.1)
            set_result(future, result)

        set_result, has_waited = torch.futures.Future.set_result, threading.Event()
        gate = dist.new_group()
        if rank == 1:
            dist.barrier(gate)
            return dist.all_reduce(torch.ones(1))
        with mock.patch.object(torch.futures.Future, "set_result", slow):
            work = dist.all_reduce(torch.ones(1), async_op=True)
            later = work.get_future().then(lambda _: has_waited.wait(30))
            dist.barrier(gate)
            work.wait()
            same(work.get_future().value()[0], 2)
        has_waited.set()
        self.assertTrue(later.wait())
