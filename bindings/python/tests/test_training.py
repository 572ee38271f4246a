"""DDP and FSDP, against the same training over Gloo.

With RINGSPAN_TEST_GPU=real, our side of the comparison trains on this machine's GPUs.
"""

import os
import unittest

import torch
import torch._dynamo  # Optimisers import it, and would do so on each rank.
import torch.distributed as dist
from groups import in_group, same
from ranks import die
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

STEPS = 12


def own_device():
    if os.environ.get("RINGSPAN_TEST_GPU") != "real":
        return torch.device("cpu")
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def network(width=33):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(16, width),
        nn.BatchNorm1d(width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, 1),
    )


def train(model, steps=STEPS, before_step=lambda step: None):
    """Each rank has its own data, so its losses depend on the others' gradients."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5), []
    for step in range(steps):
        before_step(step)
        inputs = torch.randn(32, 16, generator=generator).to(next(model.parameters()).device)
        loss = (model(inputs) - inputs[:, :4].sum(1, keepdim=True)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def ddp(group, module):
    return train(DDP(module, process_group=group, bucket_cap_mb=0.001))


def ddp_with_a_hook(group, module):
    model = DDP(module, process_group=group, bucket_cap_mb=0.001, gradient_as_bucket_view=True)
    model.register_comm_hook(group, default_hooks.allreduce_hook)
    return train(model)


def ddp_with_unused_parameters_and_uneven_inputs(group, module):
    module.register_parameter("unused", nn.Parameter(module[0].bias.new_ones(3)))
    model = DDP(module, process_group=group, find_unused_parameters=True)
    with model.join():
        return train(model, STEPS + dist.get_rank())


def fsdp(group, model):
    mesh = DeviceMesh.from_group(group, model[0].bias.device.type)
    for module in [model[0], model[3], model]:
        fully_shard(module, mesh=mesh)
    return torch.cat([train(model), model[3].bias.full_tensor().detach().cpu()])


def first_fsdp(group, module):
    return train(FullyShardedDataParallel(module, group, device_id=module[0].bias.device))


class Training(unittest.TestCase):
    def compare(self, rank):
        gloo, alone = dist.new_group(backend="gloo"), train(network())
        device = own_device()
        # A GPU's own arithmetic rounds differently.
        rtol, atol = (1e-5, 1e-7) if device.type == "cpu" else (1e-3, 1e-5)
        for run in [
            ddp,
            ddp_with_a_hook,
            ddp_with_unused_parameters_and_uneven_inputs,
            fsdp,
            first_fsdp,
        ]:
            ours, theirs = run(dist.group.WORLD, network().to(device)), run(gloo, network())
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol)
            self.assertGreater((ours[:STEPS] / alone - 1).abs().max(), 0.01)
            self.assertLess(ours[STEPS - 1], ours[0] / 2)
            if rank == 0:
                gap = (ours / theirs - 1)[:STEPS].abs().max()
                print(f"{run.__name__}, {gloo.size()} ranks: within {gap:.1e} of Gloo", flush=True)

    test_losses_match_on_2_ranks = in_group(2)(compare)
    test_losses_match_on_4_ranks = in_group(4)(compare)

    @in_group(2)
    def test_a_hooks_callbacks_may_use_the_group_with_several_buckets(self, rank):
        model = DDP(network(), bucket_cap_mb=0.001)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(model)
        own = torch.cat([it.detach().flatten() for it in model.parameters()])
        dist.all_gather(both := [own.clone(), own.clone()], own)
        same(*both)

    @in_group(2)
    def test_sparse_gradients(self, rank):
        model = DDP(nn.Embedding(4, 2, sparse=True))
        model(torch.tensor([0, rank + 1])).sum().backward()
        self.assertEqual(model.module.weight.grad.to_dense()[:, 0].tolist(), [1, 0.5, 0.5, 0])

    @in_group(3)
    def test_different_gradients_name_the_rank(self, rank):
        model = DDP(network(34 if rank == 2 else 33), init_sync=False, broadcast_buffers=False)
        with self.assertRaisesRegex(RuntimeError, r"disagree on the length: .*rank 2 \("):
            train(model)

    @in_group(2)
    def test_different_models_name_the_rank(self, rank):
        """DDP itself tells rank 1 that it differs from rank 0, and we tell rank 0 that it has gone."""
        expected = "same param in process 0" if rank else r"rank 1 \(.*\) is lost"
        with self.assertRaisesRegex(RuntimeError, expected):
            DDP(network(33 + rank))

    @in_group(3, killed=[1])
    def test_a_lost_rank_is_named(self, rank):
        model = DDP(network(), broadcast_buffers=False)
        with self.assertRaisesRegex(RuntimeError, r"all_reduce #\d+: rank 1 \(.*\) is lost"):
            train(model, before_step=lambda step: (step, rank) == (3, 1) and die())
