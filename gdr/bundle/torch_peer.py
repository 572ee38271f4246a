"""Times PyTorch's add, and its two-rank allreduce, at the sizes that `run` uses for Ringspan."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

ADD_BYTES = 1 << 30
ALL_REDUCE_BYTES = [4096 << 4 * step for step in range(5)]


def microseconds(call: Callable[[], object]) -> float:
    """The median over 7 batches of 10 calls."""
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e5)
    return statistics.median(times)


def time_add() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        shape = (ADD_BYTES // dtype.itemsize,)
        one, two, total = (torch.full(shape, it, dtype=dtype, device="cuda") for it in (1, 2, 0))
        took = microseconds(partial(torch.add, one, two, out=total))
        if not bool((total == 3).all()):
            raise SystemExit("torch.add gave a wrong result")
        print(f"torch.add {dtype}: {took:.1f} us, {3e-3 * ADD_BYTES / took:.1f} GB/s")


def time_all_reduce(rank: int, folder: str) -> None:
    # NCCL refuses two ranks on one GPU.
    backend = "nccl" if torch.cuda.device_count() > 1 else "gloo"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    for size in ALL_REDUCE_BYTES:
        data = torch.zeros(size // 4, device="cuda")
        took = microseconds(partial(dist.all_reduce, data))
        dist.all_reduce(data.fill_(rank + 1))
        if not bool((data == 3).all()):
            raise SystemExit(f"{backend} gave a wrong result")
        if rank == 0:
            print(f"{backend} allreduce of {size} bytes: {took:.1f} us")
    dist.destroy_process_group()


if __name__ == "__main__":
    time_add()
    with tempfile.TemporaryDirectory() as store:
        torch.multiprocessing.spawn(time_all_reduce, args=(store,), nprocs=2)
