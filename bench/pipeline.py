"""Times a pipeline of two one-core stages beside its peers, or what a split on one device adds to a call.

usage: pipeline.py throughput [cnn | transformer]
       pipeline.py overhead FOLDER [PATTERN]

FOLDER has NAME.FORM.pt and NAME.inputs.pt, from make_models.py.
The candidates take turns, and each ratio is the median of the turns.
"""

import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
import torch_cleave
import torchscript
from timing import median_ratio, models_in, turns_of
from torch import nn

REQUESTS, TURNS = 64, 5
CORES = sorted(os.sched_getaffinity(0))[:2]


def make_model(name: str) -> tuple[nn.Sequential, torch.Tensor]:
    torch.manual_seed(0)
    if name == "transformer":
        layers = [nn.TransformerEncoderLayer(512, 8, 2048, activation="gelu", batch_first=True) for _ in range(8)]
        return nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(1, 128, 512)
    import torchvision

    net = torchvision.models.resnet50()
    stem, head = (
        nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool),
        nn.Sequential(net.avgpool, nn.Flatten(), net.fc),
    )
    blocks = nn.Sequential(stem, *net.layer1, *net.layer2, *net.layer3, *net.layer4, head)
    return blocks.eval().requires_grad_(False), torch.randn(1, 3, 224, 224)


def best_cut(model: nn.Sequential, x: torch.Tensor) -> int:
    """The boundary between blocks at which the two halves' times are closest."""
    runs = []
    for _ in range(15):
        y, marks = x, [time.perf_counter()]
        for block in model:
            y = block(y)
            marks.append(time.perf_counter())
        runs.append([b - a for a, b in itertools.pairwise(marks)])
    times = [statistics.median(each) for each in zip(*runs, strict=True)]
    return min(range(1, len(model)), key=lambda cut: abs(sum(times[:cut]) - sum(times[cut:])))


@torch.no_grad()
def run_peer_rank(rank: int, name: str, cut: int, store: str, orders: Connection) -> None:
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    warnings.simplefilter("ignore")
    os.sched_setaffinity(0, {CORES[rank]})
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model, x = make_model(name)
    half = torchscript.trace(model[cut:], model[:cut](x)) if rank else torchscript.trace(model[:cut], x)
    schedule = ScheduleGPipe(PipelineStage(half, rank, 2, torch.device("cpu")), n_microbatches=REQUESTS)
    batch = [] if rank else [torch.cat([x] * REQUESTS)]
    while orders.recv():
        schedule.eval(*batch)
        orders.send(True)
    dist.destroy_process_group()


@contextlib.contextmanager
def peer(name: str, cut: int) -> Iterator[Callable[[], object]]:
    """torch.distributed.pipelining, with a process for each core. They sleep between their turns."""
    context = torch.multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in CORES]

    def run() -> object:
        for own, _ in pipes:
            own.send(True)
        return [own.recv() for own, _ in pipes]

    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(
                target=run_peer_rank, args=(rank, name, cut, f"{folder}/store", pipes[rank][1]), daemon=True
            )
            for rank in range(2)
        ]
        for process, (_, theirs) in zip(ranks, pipes, strict=True):
            process.start()
            theirs.close()
        yield run
        for process, (own, _) in zip(ranks, pipes, strict=True):
            own.send(False)
            process.join()


def time_throughput(name: str) -> str:
    torch.set_num_threads(1)
    model, x = make_model(name)
    cut, traced = best_cut(model, x), torchscript.trace(model, x)
    devices = [{"device": "cpu", "name": f"core{i}", "cores": [core]} for i, core in enumerate(CORES)]
    pin = {str(block): f"core{int(block >= cut)}" for block in range(len(model))}
    at_the_cut = torch_cleave.Pipeline(torch_cleave.split(traced, x, devices=devices, objective="throughput", pin=pin))
    profile = torch_cleave.profile(traced, x, devices=devices)
    plan = torch_cleave.plan(traced, x, devices=devices, objective="throughput", profile=profile)
    planned = torch_cleave.Pipeline(torch_cleave.apply(traced, plan))

    def unsplit(threads: int) -> None:
        torch.set_num_threads(threads)
        for _ in range(REQUESTS):
            traced(x)

    def half_on(core: int) -> None:
        os.sched_setaffinity(0, {core})
        torch.set_num_threads(1)
        for _ in range(REQUESTS // 2):
            traced(x)

    def two_copies() -> None:
        """No pipeline can do better: the cores share nothing but the machine."""
        with ThreadPoolExecutor(len(CORES)) as pool:
            list(pool.map(half_on, CORES))

    def through(pipeline: torch_cleave.Pipeline) -> Any:
        return [future.result() for future in [pipeline.submit(x) for _ in range(REQUESTS)]][-1]

    with at_the_cut, planned, peer(name, cut) as run_peer:
        calls = [
            lambda: unsplit(1),
            lambda: unsplit(2),
            two_copies,
            run_peer,
            lambda: through(at_the_cut),
            lambda: through(planned),
        ]
        for pipeline in (at_the_cut, planned):
            torch.testing.assert_close(through(pipeline), model(x), rtol=1e-4, atol=1e-4)
        one_core, *others = turns_of(calls, TURNS, turn_seconds=0, warm_ups=1)
    cells = [f"{median_ratio(one_core, each):.2f}" for each in others] + [f"{median_ratio(others[2], others[3]):.2f}"]
    cells += [str(cut), str(len(plan.stages))]
    return f"| {name} | {REQUESTS / statistics.median(one_core):.1f} | " + " | ".join(cells) + " |"


def time_overhead(name: str, module: Any, inputs: tuple[Any, ...]) -> float:
    split = torch_cleave.split(module, inputs, devices=["cpu"])
    own, original = turns_of([lambda: split(*inputs), lambda: module(*inputs)], turns=15, turn_seconds=0.03)
    print(f"| {name} | {median_ratio(own, original):.3f} |", flush=True)
    return median_ratio(own, original)


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    match sys.argv[1:]:
        case ["throughput", *names]:
            print(
                "| model | requests a second on one core | unsplit on both | a copy on each | torch's pipelining |",
                "Cleave, same cut | Cleave, own plan | same cut over torch's |",
                "blocks before the cut | own plan's stages |",
            )
            for name in names or ["cnn", "transformer"]:
                print(time_throughput(name), flush=True)
        case ["overhead", folder, *pattern]:
            print("| file | the split's time over the original's |")
            ratios = [time_overhead(*model) for model in models_in(folder, *pattern)]
            print(f"median {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
