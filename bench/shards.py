"""Checks and times models that fit only in shards or chunks, on simulated devices.

usage: shards.py tables          DLRM with a table of three devices' size, and GPT-2 on devices of half its table
       shards.py chunks [NAME]   a transformer at 8,192 tokens and a U-Net at 1024 x 1024, in a part of their memory
       shards.py zoo MODELS      each traced file, streamed to one device of 15% of its peak
       shards.py large FOLDER    the command's memory while it cuts a table of 2 GB; FOLDER needs 6 GB of room

make_models.py fills MODELS. It exits with 1 if a result differs, or a device runs out of memory.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import large_models
import make_models
import torch
import torch_cleave
import torchscript
import whole_path
from timing import median_ratio, models_in, turns_of
from torch import nn
from torch_cleave import sim

MIB = 2**20
TOLERANCE = 1e-5


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in cells)} |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


def capped_split(model: Any, example: Any, caps: list[int], **keys: Any) -> tuple[Any, float]:
    """The split, and the seconds that planning took."""
    for index, cap in enumerate(caps):
        sim.set_memory(index, cap)
    devices = [f"sim:{index}={cap}" for index, cap in enumerate(caps)] + (["cpu"] if "overflow" in keys else [])
    start = time.perf_counter()
    plan = torch_cleave.plan(model, example, devices=devices, **keys)
    seconds = time.perf_counter() - start
    sim.reset_peaks()
    return torch_cleave.apply(model, plan), seconds


def difference(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """As a share of the largest value."""
    share = float((expected - actual).abs().max() / expected.abs().max())
    if not share <= TOLERANCE:
        sys.exit(f"the results differ by {share:.1e} of the largest")
    return share


def cuts_in(split: Any) -> str:
    cuts = json.loads(split._c.getattr("_cleave_plan")).get("cuts", {"shards": [], "chunks": []})
    parts = []
    for key, noun in (("shards", "weight"), ("chunks", "run")):
        if pieces := [each["pieces"] for each in cuts[key]]:
            count = str(min(pieces)) + (f" to {max(pieces)}" if max(pieces) > min(pieces) else "")
            parts.append(f"{len(pieces)} {noun}{'s' * (len(pieces) > 1)} in {count}")
    return ", ".join(parts) or "none"


def tables() -> None:
    print_header("model", "table, MiB", "devices", "of MiB", "fullest", "cuts", "difference", "planning, s")
    ids = torch.randint(30, (3, 256, 8))
    ids[0] = torch.randint(1_000_000, (256, 8))
    dlrm = large_models.Recommender(1_000_000, width=64)
    gpt2 = make_models.ZOO["gpt2"]().model.eval()
    for name, model, example, count, share in (
        ("DLRM", dlrm, (torch.randn(256, 13), ids), 4, 3),
        ("GPT-2, 32 tokens", gpt2, (torch.randint(50257, (1, 32)),), 8, 2),
        ("GPT-2, 1,024 tokens", gpt2, (torch.randint(50257, (1, 1024)),), 12, 2),
    ):
        table = max(each.nbytes for each in model.parameters())
        traced = torchscript.trace(model, example, check_trace=False)
        split, seconds = capped_split(traced, example, [table // share] * count)
        expected, actual = traced(*example), split(*example)
        if isinstance(expected, tuple):  # The second is the large table's bags.
            assert torch.equal(expected[1], actual[1])
            expected, actual = expected[0], actual[0]
        fullest = max(map(sim.peak_bytes, range(count)))
        print_row(
            name,
            table / MIB,
            count,
            table / share / MIB,
            fullest / MIB,
            cuts_in(split),
            difference(expected, actual),
            seconds,
        )
        del split


# For each: the model, the shape of its input, and the share of its activations that the device has room for.
CHUNKED: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], float]] = {
    "transformer": (partial(large_models.transformer, 512, 8, 2), (1, 8192, 512), 0.2),
    "U-Net": (large_models.UNet, (1, 3, 1024, 1024), 0.2),
    "transformer, fused attention": (partial(large_models.transformer, 512, 8, 2, True, True), (1, 8192, 512), 0.45),
}


def chunks(*names: str) -> None:
    print_header(
        "model", "activations, MiB", "in chunks", "cuts", "difference", "planning, s", "whole, s", "time in chunks"
    )
    for name in names or CHUNKED:
        make, shape, share = CHUNKED[name]
        example = (torch.randn(shape),)
        traced = torchscript.trace(make(), (torch.randn([min(size, 64) if size > 512 else size for size in shape]),))
        sim.set_memory(1, None)
        whole = torch_cleave.split(traced, example, devices=["sim:1"])
        weights = sim.allocated_bytes(1)
        sim.reset_peaks()
        expected = whole(*example)
        activations = sim.peak_bytes(1) - weights
        split, seconds = capped_split(traced, example, [weights + int(share * activations)])
        apart = difference(expected, split(*example))
        own, other = turns_of([partial(split, *example), partial(whole, *example)], turns=3, turn_seconds=0, warm_ups=1)
        used = (sim.peak_bytes(0) - weights) / activations
        print_row(name, activations // MIB, used, cuts_in(split), apart, seconds, min(other), median_ratio(own, other))
        del split, whole


def zoo(folder: str) -> None:
    print_header(
        "model", "peak, MiB", "cap", "measured peak", "cuts", "operators on the host", "difference", "planning, s"
    )
    for name, model, example in models_in(folder, "*.trace"):
        sim.set_memory(0, None)
        peak = torch_cleave.plan(model, example, devices=["sim:0"]).devices[0]["peak_bytes"]
        split, seconds = capped_split(model, example, [peak * 15 // 100], overflow="stream")
        apart = difference(model(*example), split(*example))
        plan = json.loads(split._c.getattr("_cleave_plan"))
        on_host = {node for stage in plan["stages"] if stage["device"] == "cpu" for node in stage["nodes"]}
        operators = sum(node["name"] in on_host for node in plan["nodes"])
        print_row(
            name, peak / MIB, 0.15 * peak / MIB, sim.peak_bytes(0) / MIB, cuts_in(split), operators, apart, seconds
        )
        del split


def large(folder: str) -> None:
    model, inputs, split = (str(Path(folder, name)) for name in ("table.pt", "table.inputs.pt", "table.split.pt"))
    example = (torch.randn(32, 13), torch.randint(30, (3, 32, 4)))
    torchscript.save(torchscript.trace(large_models.Recommender(8_000_000, width=64), example), model)
    torch.save(example, inputs)
    devices = [f"--device=cuda:{index}=640MiB" for index in range(4)]
    seconds, mib = whole_path.measure("cleave", "split", model, "--inputs", inputs, *devices, "-o", split)
    print(f"cleave split took {seconds:.1f} s, and at most {mib:.0f} MiB")
    difference(torchscript.load(model)(*example)[0], torch_cleave.load(split, "cpu")(*example)[0])
    for path in (model, inputs, split):
        Path(path).unlink()


def main() -> None:
    jobs: dict[str, Callable[..., None]] = {"tables": tables, "chunks": chunks, "zoo": zoo, "large": large}
    if len(sys.argv) < 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with torch.no_grad():
        jobs[sys.argv[1]](*sys.argv[2:])


if __name__ == "__main__":
    main()
