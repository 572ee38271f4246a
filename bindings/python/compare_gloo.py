"""Times allreduce and a DDP step over Ringspan and over Gloo, in turns, and checks the results.

    torchrun --nproc-per-node 2 compare_gloo.py

A call's time is the slowest rank's, and a figure is the median over the calls of all rounds. The
input is rewritten before each call, and the ranks meet in a barrier; neither is timed. Each ratio is
Gloo's time over Ringspan's. That of the fastest calls leaves out the scheduler's delays, which hit
Gloo hard if it has no core to spare for its threads.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

SIZES = [4 << 10 << 2 * step for step in range(8)]
Timer = Callable[[], list[float]]


def timed(prepare: Callable[[], object], call: Callable[[], object], count: int) -> list[float]:
    """Every contender starts from the same barrier."""
    times = []
    for _ in range(count):
        prepare()
        dist.barrier()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    slowest = torch.tensor(times, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.tolist()


def allreduce(group: dist.ProcessGroup, size: int) -> Timer:
    ranks, base = dist.get_world_size(), (torch.arange(size // 4) % 251).float()
    own, expected = base + dist.get_rank(), base * ranks + ranks * (ranks - 1) // 2
    data = expected.clone()

    def check() -> None:
        if not torch.equal(data, expected):
            raise SystemExit(f"{dist.get_backend(group)} gave a wrong sum of {size} bytes")

    def prepare() -> None:
        check()
        data.copy_(own)

    def run() -> list[float]:
        count = max(3, min(100, (32 << 20) // size))
        seconds = timed(prepare, lambda: dist.all_reduce(data, group=group), count)
        check()
        return seconds

    return run


def ddp_step(group: dist.ProcessGroup, width: int, batch: int, losses: list[Tensor]) -> Timer:
    torch.manual_seed(0)
    layers = [layer for _ in range(8) for layer in (nn.Linear(width, width), nn.Tanh())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=group)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.001)
    inputs = torch.randn(batch, width, generator=torch.Generator().manual_seed(dist.get_rank()))

    def step() -> None:
        loss = (model(inputs) - inputs).square().sum(1).mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())

    return lambda: timed(optimiser.zero_grad, step, 3)


def compare(label: str, timers: list[Timer], rounds: int) -> tuple[float, float]:
    """The first round warms up, and the contenders take turns at going first."""
    times: list[list[float]] = [[], []]
    for turn in range(rounds + 1):
        for index in (turn % 2, 1 - turn % 2):
            seconds = timers[index]()
            times[index] += seconds if turn else []
    ours, gloo = (statistics.median(series) * 1e6 for series in times)
    ratios = gloo / ours, min(times[1]) / min(times[0])
    report(f"| {label} | {ours:,.0f} µs | {gloo:,.0f} µs | {ratios[0]:.2f} | {ratios[1]:.2f} |")
    return ratios


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5, help="rounds of each (default: 5)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        parser.error("start at least two ranks, as in: torchrun --nproc-per-node 2 compare_gloo.py")

    dist.init_process_group("ringspan")
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    transport = os.environ.get("RINGSPAN_TRANSPORT", "auto")
    report(f"{dist.get_world_size()} ranks, transport {transport}, PyTorch {torch.__version__}\n")
    report("| Call | Ringspan | Gloo | Ratio | Ratio of the fastest calls |\n|---|---|---|---|---|")
    ratios = []
    for size in SIZES:
        label = f"Allreduce, {size >> 20} MiB" if size >> 20 else f"Allreduce, {size >> 10} KiB"
        ratios.append(compare(label, [allreduce(group, size) for group in groups], options.rounds))
    means = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
    report(f"| Geometric mean | | | {means[0]:.2f} | {means[1]:.2f} |")

    for width, batch in [(256, 32), (1024, 32)]:
        losses: list[list[Tensor]] = [[], []]
        timers = [ddp_step(groups[index], width, batch, losses[index]) for index in (0, 1)]
        compare(f"DDP step, {8 * width * (width + 1):,} parameters", timers, options.rounds)
        torch.testing.assert_close(
            torch.stack(losses[0]), torch.stack(losses[1]), rtol=1e-3, atol=0
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
