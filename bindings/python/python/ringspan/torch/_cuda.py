"""What the backend asks of PyTorch about GPUs."""

import os
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def expected_gpu(tensors: Sequence[Tensor] = ()) -> int | None:
    """The GPU to which a new communicator's NICs should be near, unless `RINGSPAN_GPU` says it."""
    # PyTorch's builds for other vendors' GPUs call those `cuda` too, but have no CUDA version.
    if os.environ.get("RINGSPAN_GPU", "").strip() or not torch.version.cuda:
        return None
    if tensors:
        return tensors[0].device.index if tensors[0].is_cuda else None
    if torch.cuda.is_initialized():
        return torch.cuda.current_device()
    # Most scripts make their group first, and then take the GPU with their local rank's number.
    local_rank = os.environ.get("LOCAL_RANK", "").strip()
    if local_rank.isdecimal() and (count := torch.cuda.device_count()):
        return int(local_rank) % count
    return None


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def current_work(device_ids: Sequence[int], seconds: float) -> Callable[[], None]:
    """A function that waits for the work that is on the current stream now, if CUDA is in use."""
    if not torch.cuda.is_initialized():
        return lambda: None
    event = torch.cuda.current_stream(device_ids[0] if device_ids else None).record_event()

    def wait() -> None:
        start = time.monotonic()
        while not event.query():
            waited = time.monotonic() - start
            if waited > seconds:
                raise TimeoutError(f"the GPU has not finished its work after {seconds:g} s")
            time.sleep(min(waited / 100, 0.001))

    return wait
