"""The entry point that PyTorch calls. It may run inside `import torch`, so it imports little."""

from typing import Any


def register() -> None:
    """Makes `"ringspan"` a backend of `torch.distributed`."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(
            "ringspan", _create, extended_api=True, devices=["cpu", "cuda"]
        )


def _create(options: Any, _backend_options: object) -> object:
    from .torch import ProcessGroup

    return ProcessGroup(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout,
        options.global_ranks_in_group,
    )
