"""Hands tensors to a communicator. Only those that are not dense and in order are copied."""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack


class Unusable(Exception):
    """Why a job will not make its next call."""


def refuse(reason: str) -> NoReturn:
    raise Unusable(reason)


def only(tensors: Sequence[Any]) -> Any:
    """The entry of a list that once had one for each of a process's GPUs."""
    if len(tensors) != 1:
        refuse(f"a rank passes one tensor or list of tensors, not {len(tensors)}")
    return tensors[0]


def check_memory(tensor: Tensor) -> None:
    """Refuses a tensor whose storage has been freed or shrunk under it, as FSDP does to save memory."""
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
        return
    needed = tensor.storage_offset() * tensor.itemsize + _span_bytes(tensor)
    if (present := tensor.untyped_storage().nbytes()) < needed:
        refuse(f"the tensor needs {needed} bytes, but its storage has been resized to {present}")


def _span_bytes(tensor: Tensor) -> int:
    """From the start of its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((n - 1) * step for n, step in steps)) * tensor.itemsize


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its elements, aligned and in order. Refuses what cannot."""
    if not (tensor.is_cpu or tensor.is_cuda):
        refuse(f"the tensor is on {tensor.device}; move it to the CPU or a CUDA device")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        refuse("the tensor is sparse, quantized or nested; pass a dense one")
    check_memory(tensor)
    is_aligned = tensor.data_ptr() % tensor.itemsize == 0
    return is_aligned and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or a plain copy of it."""
    if is_plain(tensor):
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def is_plain_output(tensor: Tensor) -> bool:
    """As `is_plain`, and also refuses what cannot be written."""
    if is_plain(tensor):
        return True
    if any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
        refuse("the output is an expanded tensor, whose elements share memory; clone it")
    return False


def landing(tensor: Tensor) -> Tensor:
    """The tensor, or plain room for what `store` will put in it."""
    if is_plain_output(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def in_place(tensor: Tensor) -> Tensor:
    """As `landing`, with the tensor's elements."""
    if is_plain(tensor):
        return tensor
    room = landing(tensor)
    store(room, tensor)
    return room


def store(tensor: Tensor, value: Tensor) -> None:
    """Autograd does not see this write, as it sees none to a plain tensor."""
    if value is not tensor:
        _copy(tensor.data, value)


def _copy(tensor: Tensor, value: Tensor) -> None:
    # This mode may write to leaves that need a gradient, and to inference tensors.
    with torch.inference_mode():
        tensor.copy_(value.view(tensor.shape) if value.shape != tensor.shape else value)


def is_misplaced(shard: Tensor, whole: Tensor, rank: int) -> bool:
    """Whether two plain tensors overlap, other than as a call in place allows."""
    offset = shard.data_ptr() - whole.data_ptr()
    return -shard.nbytes < offset < whole.nbytes and offset != rank * shard.nbytes


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether one begins between the first and the last element of another."""
    spans = []
    for tensor in tensors:
        if tensor.layout is torch.strided and not tensor.is_nested and tensor.numel():
            spans.append((tensor.data_ptr(), tensor.data_ptr() + _span_bytes(tensor)))
    return any(start < end for (_, end), (start, _) in itertools.pairwise(sorted(spans)))


def storage_of(tensor: Tensor) -> int:
    """A number that tensors have in common if they are views of the same memory."""
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def counts(tensors: Sequence[Tensor], size: int, like: Tensor) -> list[int]:
    """The lengths in a list that has a tensor for each rank."""
    if len(tensors) != size:
        refuse(f"the list has {len(tensors)} tensors, but the group has {size} ranks")
    for tensor in tensors:
        is_plain(tensor)
        if (tensor.dtype, tensor.device) != (like.dtype, like.device):
            refuse(f"{tensor.dtype} on {tensor.device} is mixed with {like.dtype} on {like.device}")
    return [tensor.numel() for tensor in tensors]


def pack(tensors: Sequence[Tensor]) -> Tensor:
    # With an output of its own, `cat` is out of the reach of autocast.
    parts = [tensor.detach().reshape(-1) for tensor in tensors]
    return torch.cat(parts, out=packed_landing([len(part) for part in parts], parts[0]))


def packed_landing(lengths: Sequence[int], like: Tensor) -> Tensor:
    return torch.empty(sum(lengths), dtype=like.dtype, device=like.device)


def unpack(tensors: Sequence[Tensor], packed: Tensor) -> None:
    parts = packed.split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        _copy(tensor, part)


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a plain tensor."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def export(tensor: Tensor) -> Any:
    """A plain tensor as an argument of a communicator."""
    if tensor.is_cpu:
        return to_dlpack(tensor)
    return to_dlpack(tensor), torch.cuda.current_stream(tensor.device).cuda_stream
