"""What PyTorch and programs ask of a group besides its calls, and of a job that has none of ours."""

import atexit
import gc
import os
import subprocess
import sys
import threading
import unittest
import warnings
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from groups import in_group, same, wait_until
from ranks import launch
from torch.distributed.distributed_c10d import (
    _abort_process_group,
    _device_capability,
    _set_pg_timeout,
)

import ringspan

BRIEF = timedelta(seconds=0.2)


class Group(unittest.TestCase):
    @in_group(2)
    def test_a_timeout_may_be_set_later_or_for_one_call(self, rank):
        def options(group):
            opts = dist.BroadcastOptions()
            opts.rootRank, opts.timeout = 1, BRIEF
            group.broadcast([torch.ones(1)], opts).wait()

        def later(group):
            _set_pg_timeout(BRIEF, group)
            dist.all_reduce(torch.ones(1), group=group)

        def through_the_backend(group):
            backend = group._get_backend(torch.device("cpu"))
            backend.options._timeout = BRIEF
            self.assertEqual(backend.options._timeout, BRIEF)
            backend.barrier().wait()

        warnings.simplefilter("error")
        for call in [options, later, through_the_backend, lambda it: it.barrier(BRIEF).wait()]:
            group = dist.new_group()
            if rank == 0:
                self.assertRaisesRegex(ringspan.DeadlineError, "in 200ms: rank 1", call, group)
            dist.barrier()

    @in_group(2)
    def test_a_calls_timeout_does_not_outlast_it(self, rank):
        group = dist.new_group()
        group.set_timeout(BRIEF)
        group.barrier(timedelta(seconds=40)).wait()
        if rank == 0:
            with self.assertRaisesRegex(ringspan.DeadlineError, "in 200ms"):
                dist.all_reduce(torch.ones(1), group=group)
        dist.barrier()

    @in_group(1)
    def test_cuda_is_claimed_only_if_there_is_a_gpu(self, rank):
        for version, count, expected in [
            (None, 0, ["cpu"]),
            ("12.8", 0, ["cpu"]),
            ("12.8", 1, ["cpu", "cuda"]),
        ]:
            with (
                mock.patch.object(torch.version, "cuda", version),
                mock.patch.object(torch.cuda, "device_count", return_value=count),
            ):
                self.assertEqual(_device_capability(dist.new_group()), expected)
            self.assertEqual(list(dist.BackendConfig("ringspan").device_backend_map), expected)

    @in_group(3)
    def test_a_group_splits_and_counts_its_calls(self, rank):
        pair = dist.group.WORLD.split_group([0, 2], group_name="ends")
        if rank == 1:
            return self.assertIsNone(pair)
        self.assertEqual((pair.rank(), pair.size(), pair.group_name), (rank // 2, 2, "ends"))
        dist.all_reduce(data := torch.tensor([rank + 1]), group=pair)
        pair.allreduce([data]).wait()
        same(data, 8)
        self.assertEqual(pair._get_sequence_number_for_group(), 2)
        pair.shutdown()

    @in_group(4)
    def test_a_subgroups_start_names_the_missing_by_their_numbers_in_the_job(self, rank):
        if rank == 1:
            with self.assertRaisesRegex(ringspan.StartupError, "ranks 2, 3 never came"):
                dist.group.WORLD.split_group([1, 2, 3], BRIEF)
        dist.barrier()

    @in_group(2)
    def test_an_abort_frees_the_threads_and_the_descriptors(self, rank):
        def cycle():
            group = dist.new_group()
            dist.barrier(group, async_op=True).wait()
            dist.irecv(torch.ones(1), 1 - rank, group)
            dist.barrier()
            _abort_process_group(group)
            self.assertRaises(ringspan.AbortedError, lambda: group.barrier().wait())
            wait_until(lambda: threading.active_count() == 1)
            dist.barrier()

        def descriptors():
            gc.collect()
            return len(os.listdir("/proc/self/fd"))

        cycle()
        before = descriptors()
        for _ in range(3):
            cycle()
        wait_until(lambda: descriptors() <= before)

    @in_group(2)
    def test_an_exit_ends_another_threads_collective(self, rank):
        def call(tensor, group):
            self.assertRaises(ringspan.AbortedError, dist.all_reduce, tensor, group=group)
            ended.append(group)

        side, groups, ended = (
            dist.new_group(backend="gloo"),
            [dist.new_group() for _ in range(2)],
            [],
        )
        if rank == 0:
            # Only the first takes the short cut.
            for group, tensor in zip(groups, [torch.ones(1), torch.ones(4)[::2]], strict=True):
                threading.Thread(target=call, args=[tensor, group], daemon=True).start()
            wait_until(lambda: all(group._lane._turn.locked() for group in groups))
            atexit._run_exitfuncs()
            wait_until(lambda: len(ended) == 2)
        dist.barrier(side)

    @in_group(2)
    def test_a_tensor_whose_storage_is_freed_is_refused(self, rank):
        whole, peer = torch.ones(64, dtype=torch.int32), 1 - rank
        views = [whole, whole[8:], whole[8::2]]
        pending = dist.irecv(views[1], peer, tag=1)
        whole.untyped_storage().resize_(0)
        for view in views:
            for call in [
                lambda it: dist.send(it, peer),
                lambda it: dist.recv(it, peer),
                lambda it: dist.broadcast(it, 0),
                lambda it: dist.all_reduce(it),
                lambda it: dist.all_reduce(it, dist.ReduceOp.AVG),
            ]:
                self.assertRaisesRegex(ringspan.ArgumentError, "resized to 0", call, view)
        dist.barrier()
        dist.send(torch.ones(1), peer, tag=1)
        self.assertRaisesRegex(ringspan.ArgumentError, "resized to 0", pending.wait)


class OtherJobs(unittest.TestCase):
    def test_a_group_of_gloo_keeps_its_default_backend(self):
        def job(rank):
            # Other tests import parts of PyTorch that add plug-ins of its own.
            for name in set(dist.Backend._plugins) - {"RINGSPAN"}:
                del dist.Backend._plugins[name]
            dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
            group = dist.group.WORLD
            return group.name(), group._get_sequence_number_for_group()

        self.assertTrue(dist.is_backend_available("ringspan"))
        self.assertEqual(launch(1, job), [("gloo", 0)])

    def test_other_plug_ins_can_be_added(self):
        def job(rank):
            dist.Backend.register_backend("other", print, devices=["cpu"])
            plugins = dist.Backend._plugins
            return "OTHER" in list(plugins), "RINGSPAN" in plugins, "NONE" in plugins

        self.assertEqual(launch(1, job), [(True, True, False)])

    def test_the_entry_point_loads_none_of_the_library(self):
        script = """
import importlib.metadata, sys
importlib.metadata.entry_points(group="torch.backends")["ringspan"].load()
assert "ringspan" not in sys.modules
"""
        subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
