"""What the backend does about GPUs and their streams, with PyTorch's answers made up."""

import os
import time
import unittest
from unittest import mock

import torch
import torch.distributed as dist
from groups import in_group, same

import ringspan
from ringspan.torch import _cuda


class OnGpu(torch.Tensor):
    is_cuda = True


class Streams(unittest.TestCase):
    @mock.patch.object(torch.version, "cuda", "12.8")
    def test_nics_follow_the_tensor_then_the_current_gpu_then_the_local_rank(self):
        tensor = mock.Mock(is_cuda=True, device=torch.device("cuda", 3))
        answers = {"device_count": lambda: 4, "current_device": lambda: 2}
        with (
            mock.patch.multiple(torch.cuda, **answers),
            mock.patch.dict(os.environ, LOCAL_RANK="5"),
        ):
            self.assertEqual(_cuda.expected_gpu([tensor]), 3)
            self.assertIsNone(_cuda.expected_gpu([torch.ones(1)]))
            self.assertEqual(_cuda.expected_gpu(), 1)
            with mock.patch.object(torch.cuda, "is_initialized", lambda: True):
                self.assertEqual(_cuda.expected_gpu(), 2)
            os.environ["RINGSPAN_GPU"] = "0"
            self.assertIsNone(_cuda.expected_gpu([tensor]))

    @in_group(2)
    def test_a_barrier_waits_for_every_ranks_stream(self, rank):
        finish = torch.tensor(time.monotonic() + 0.3, dtype=torch.float64)
        dist.broadcast(finish, 1)
        stream = mock.Mock()
        stream.record_event().query = lambda: rank == 0 or time.monotonic() > finish
        answers = {"is_initialized": lambda: True, "current_stream": lambda _: stream}
        with mock.patch.multiple(torch.cuda, **answers):
            dist.group.WORLD.barrier().wait()
        self.assertGreater(time.monotonic(), finish)

    @in_group(1)
    def test_a_capture_is_refused_before_any_stream_is_touched(self, rank):
        with (
            mock.patch.object(_cuda, "is_capturing", lambda _: True),
            mock.patch.object(torch.cuda, "current_stream") as current_stream,
            self.assertRaisesRegex(ringspan.ArgumentError, "capturing a CUDA graph"),
        ):
            dist.group.WORLD.allreduce([torch.ones(2).as_subclass(OnGpu)]).wait()
        current_stream.assert_not_called()
        dist.all_reduce(data := torch.ones(2))
        same(data, 1)
