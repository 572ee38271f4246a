"""What each of PyTorch's calls does, as blocking calls of a communicator."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._errors import DisagreementError
from .._native import Communicator
from ._tensors import (
    check_memory,
    counts,
    dense,
    export,
    in_place,
    is_misplaced,
    landing,
    overlap,
    pack,
    packed_landing,
    refuse,
    store,
    unpack,
)

if TYPE_CHECKING:
    from .._native import _Op

# By the numbers of `ReduceOp.RedOpType`.
OPS: "dict[int, _Op]" = {
    int(ReduceOp.SUM): "sum",
    int(ReduceOp.AVG): "avg",
    int(ReduceOp.PRODUCT): "prod",
    int(ReduceOp.MIN): "min",
    int(ReduceOp.MAX): "max",
    int(ReduceOp.BAND): "and",
    int(ReduceOp.BOR): "or",
    int(ReduceOp.BXOR): "xor",
}
# Their sums fit in an `int64`, or wrap as one does.
_INTEGERS = {torch.int8, torch.int16, torch.int32, torch.int64}
_INTEGERS |= {torch.uint8, torch.uint16, torch.uint32}

Reduction = tuple[int, Any]
"""The state of a `ReduceOp`: its kind, and the factor of `PREMUL_SUM` or else `None`."""


def _operand(tensor: Tensor, op: Reduction) -> "tuple[Tensor, _Op]":
    """What a rank brings to a reduction, and the operator."""
    kind, factor = op
    if factor is not None:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            refuse(f"{tensor.dtype} has no operator PREMUL_SUM")
        check_memory(tensor)
        return (tensor.detach() * factor).to(tensor.dtype), "sum"
    name = OPS.get(int(kind)) or refuse("the operator is unknown, or PREMUL_SUM without its factor")
    if name == "avg" and tensor.dtype in _INTEGERS:
        check_memory(tensor)
        return tensor.to(torch.int64), "sum"
    return tensor, "sum" if name == "avg" and tensor.dtype is torch.bool else name


def _result(data: Tensor, op: Reduction, size: int) -> Tensor:
    """Undoes `_operand`. The average of integers is rounded towards zero, as with NCCL."""
    if data.dtype is torch.int64 and OPS.get(int(op[0])) == "avg":
        return data.div(size, rounding_mode="trunc")
    return data


def _uneven(lengths: list[int]) -> list[int] | None:
    return lengths if len(set(lengths)) > 1 else None


def _check_even(lengths: list[int], shard: Tensor) -> None:
    if set(lengths) != {shard.numel()}:
        refuse(f"the list's tensors have {lengths} elements, but each must have {shard.numel()}")


def all_reduce(comm: Communicator, tensor: Tensor, op: Reduction) -> None:
    data, name = _operand(tensor, op)
    if data.is_sparse and name == "sum" and OPS.get(int(op[0])) != "avg":
        return _sum_sparse(comm, tensor, data.detach().coalesce())
    data = in_place(data)
    comm.all_reduce(export(data), None, name)
    store(tensor, _result(data, op, comm.size))


def all_reduce_each(comm: Communicator, tensors: Sequence[Tensor], op: Reduction) -> None:
    """Tensors that may overlap, such as tied weights, are copied, or they would be reduced twice."""
    for tensor in tensors:
        check_memory(tensor)
    operands = [tensor.detach().clone() for tensor in tensors] if overlap(tensors) else tensors
    for tensor, data in zip(tensors, operands, strict=True):
        all_reduce(comm, data, op)
        store(tensor, data)


def _sum_sparse(comm: Communicator, tensor: Tensor, own: Tensor) -> None:
    """Every rank gathers all entries, and adds up those with the same index."""
    form = [own.sparse_dim(), *own.shape]
    table = torch.empty(comm.size, 1 + len(form), dtype=torch.int64, device="cpu")
    comm.all_gather(export(torch.tensor([own._nnz(), *form], device="cpu")), export(table))
    for rank, (_, *theirs) in enumerate(table.tolist()):
        if theirs != form:
            raise DisagreementError(
                f"all_reduce: ranks disagree on a sparse tensor: rank {rank} passed {theirs[1:]} "
                f"with sparse_dim {theirs[0]}, rank {comm.rank} passed {form[1:]} with {form[0]}",
                [rank, comm.rank],
            )
    entries, wholes = table[:, 0].tolist(), []
    for part in (dense(own.indices().t()), dense(own.values())):
        wholes.append(part.new_empty(sum(entries), *part.shape[1:]))
        row = math.prod(part.shape[1:])
        comm.all_gather(export(part), export(wholes[-1]), [n * row for n in entries])
    total = torch.sparse_coo_tensor(wholes[0].t(), wholes[1], own.shape)
    tensor.data = total.coalesce()


def reduce(comm: Communicator, tensor: Tensor, op: Reduction, root: int) -> None:
    data, name = _operand(tensor, op)
    data = in_place(data) if comm.rank == root else dense(data)
    comm.reduce(export(data), None, name, root)
    if comm.rank == root:
        store(tensor, _result(data, op, comm.size))


def broadcast(comm: Communicator, tensor: Tensor, root: int) -> None:
    data = dense(tensor) if comm.rank == root else landing(tensor)
    comm.broadcast(export(data), root)
    if comm.rank != root:
        store(tensor, data)


def all_gather_single(comm: Communicator, output: Tensor, shard: Tensor) -> None:
    whole, shard = landing(output), dense(shard)
    if is_misplaced(shard, whole, comm.rank):
        shard = shard.detach().clone()
    comm.all_gather(export(shard), export(whole))
    store(output, whole)


def all_gather(comm: Communicator, outputs: Sequence[Tensor], shard: Tensor) -> None:
    lengths = counts(outputs, comm.size, shard)
    whole = packed_landing(lengths, shard)
    comm.all_gather(export(dense(shard)), export(whole), _uneven(lengths))
    unpack(outputs, whole)


def reduce_scatter_single(
    comm: Communicator,
    output: Tensor,
    whole: Tensor,
    op: Reduction,
    lengths: list[int] | None = None,
) -> None:
    shard, (data, name) = landing(output), _operand(whole, op)
    # `_operand` widens integers for an average, and the shard must then be as wide. A shard whose
    # type was wrong from the start stays so, and is refused.
    if data.dtype is not whole.dtype and shard.dtype is whole.dtype:
        shard = torch.empty_like(shard, dtype=data.dtype)
    data = dense(data)
    if is_misplaced(shard, data, comm.rank):
        shard = torch.empty_like(shard)
    comm.reduce_scatter(export(data), export(shard), name, lengths)
    store(output, _result(shard, op, comm.size))


def reduce_scatter(
    comm: Communicator, output: Tensor, inputs: Sequence[Tensor], op: Reduction
) -> None:
    lengths = _uneven(counts(inputs, comm.size, output))
    reduce_scatter_single(comm, output, pack(inputs), op, lengths)


def gather(comm: Communicator, outputs: Sequence[Tensor], shard: Tensor, root: int) -> None:
    if comm.rank != root:
        return comm.gather(export(dense(shard)), None, root)
    lengths = counts(outputs, comm.size, shard)
    _check_even(lengths, shard)
    whole = packed_landing(lengths, shard)
    comm.gather(export(dense(shard)), export(whole), root)
    unpack(outputs, whole)


def scatter(comm: Communicator, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    whole, shard = None, landing(output)
    if comm.rank == root:
        _check_even(counts(inputs, comm.size, output), output)
        whole = export(pack(inputs))
    comm.scatter(whole, export(shard), root)
    store(output, shard)


def _split(tensor: Tensor, rows: Sequence[int], size: int) -> list[int]:
    """The elements for each rank, given the rows for each or else none."""
    height = tensor.shape[0] if tensor.dim() else 1
    if not rows and height % size:
        refuse(f"{height} rows do not divide into {size} equal shards")
    if rows and sum(rows) != height:
        refuse(f"the split sizes add up to {sum(rows)}, but their tensor has {height} rows")
    return [n * math.prod(tensor.shape[1:]) for n in rows or [height // size] * size]


def all_to_all_single(
    comm: Communicator,
    output: Tensor,
    tensor: Tensor,
    recv_rows: Sequence[int],
    send_rows: Sequence[int],
) -> None:
    sent, received = _split(tensor, send_rows, comm.size), _split(output, recv_rows, comm.size)
    whole, data = landing(output), dense(tensor)
    if overlap([whole, data]):
        data = data.detach().clone()
    # Even shards go with counts too, since another rank's may be uneven.
    comm.all_to_all(export(data), export(whole), sent, received)
    store(output, whole)


def all_to_all(comm: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    like = inputs[0] if inputs else refuse("the list of inputs is empty")
    sent, received = counts(inputs, comm.size, like), counts(outputs, comm.size, like)
    whole = packed_landing(received, like)
    comm.all_to_all(export(pack(inputs)), export(whole), sent, received)
    unpack(outputs, whole)
