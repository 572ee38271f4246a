"""A short cut from `dist.all_reduce` to a communicator, for a plain tensor in host memory.

PyTorch's options and a work take longer to make and to read than a small allreduce takes. A call
that waits for its result needs neither.
"""

import functools
import inspect
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.overrides import has_torch_function_unary
from torch.utils.dlpack import to_dlpack

from ._disguise import untraced
from ._dispatch import PLAIN_TYPES, is_watched
from ._jobs import OPS

_PARAMETERS = ["tensor", "op", "group", "async_op"]
# By the addresses of `ReduceOp`'s constants, whose hashes are slow.
_OPS = {id(op): OPS.get(int(op)) for op in dist.ReduceOp.RedOpType.__members__.values()}
# A tensor whose storage has been freed has its offset for an address, which is below this. Real
# addresses are mostly above it, and so need no further check.
_LOW_ADDRESS = 1 << 40


def _host_array(tensor: Tensor) -> Any:
    """A tensor as an argument of a communicator, if it needs no copy and no GPU."""
    try:
        if (
            tensor.is_cpu
            and tensor.is_contiguous()
            and not (tensor.is_neg() or tensor.is_complex())
            and not (address := tensor.data_ptr()) % tensor.itemsize
            and (address > _LOW_ADDRESS or tensor.untyped_storage().nbytes())
        ):
            return to_dlpack(tensor)
    except (RuntimeError, BufferError):
        # It is sparse, quantized or nested, and asking for each of these would take longer.
        pass
    return None


@functools.cache
def install(group_type: type[Any]) -> None:
    """Puts the short cut inside the wrapper with which PyTorch logs that function's errors.

    `dist.all_reduce` so stays the object that programs have imported, and that Dynamo knows. If
    PyTorch has made it in another way, it stays as it is.
    """
    usual: Any = getattr(dist.all_reduce, "__wrapped__", None)
    closure = getattr(dist.all_reduce, "__closure__", None) or ()
    cells = [cell for cell in closure if cell.cell_contents is usual]
    if not cells or list(inspect.signature(usual).parameters) != _PARAMETERS:
        return

    @untraced
    @functools.wraps(usual)
    def all_reduce(
        tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
    ) -> Any:
        world = distributed_c10d._world
        chosen = world.default_pg if group is None else group
        if (
            type(chosen) is group_type
            and not async_op
            and type(tensor) in PLAIN_TYPES
            and (name := _OPS.get(id(op)))
            and not (has_torch_function_unary(tensor) or is_watched() or world.pg_coalesce_state)
            and (name != "avg" or tensor.is_floating_point())
            and (array := _host_array(tensor))
            and chosen._lane.all_reduce_if_idle(array, name, chosen._backend.seconds)
        ):
            return None
        return usual(tensor, op, group, async_op)

    cells[0].cell_contents = all_reduce
