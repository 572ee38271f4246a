"""Runs a function in each rank of a PyTorch job."""

import functools
import os
import socket
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import launch

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)

# More than any link holds, so that a send ends only with its receive.
LARGE = 1 << 21


def in_group(size, killed=(), timeout=60):
    """Makes a test of a function that takes a rank. PyTorch must find the backend by itself."""

    def decorate(body):
        @functools.wraps(body)
        def test(self):
            with socket.create_server(("127.0.0.1", 0)) as server:

                def main(rank):
                    host, port = server.getsockname()
                    fd = server.detach() if rank == 0 else server.close()
                    store = dist.TCPStore(host, port, size, rank == 0, master_listen_fd=fd)
                    dist.init_process_group(
                        "ringspan",
                        store=store,
                        rank=rank,
                        world_size=size,
                        timeout=timedelta(seconds=timeout),
                    )
                    body(self, rank)
                    if dist.is_initialized():
                        dist.destroy_process_group()

                launch(size, main, killed)

        return test

    return decorate


def wait_until(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.001)


def same(actual, expected):
    expected = torch.as_tensor(expected).to(actual.dtype).expand(actual.shape)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def pattern(rank, *shape, dtype=torch.float32):
    values = (torch.arange(torch.Size(shape).numel()) * (rank + 2) + rank).view(shape) % 5
    return (values * (1 + 2j) if dtype.is_complex else values).to(dtype)


def strided(tensor):
    """An equal tensor that is not contiguous."""
    return torch.stack([tensor, tensor], -1)[..., 0]
