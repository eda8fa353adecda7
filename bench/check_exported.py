"""Exports real models, splits each .pt2 file over three capped simulated devices, and checks both kinds of output.

usage: ./dev exec python bench/check_exported.py [NAME...]

The models are those of make_models.py, with a dynamic batch, and a dynamic length where they have one. Every device is
capped at 60% of the model's measured peak on one device. Prints a Markdown table, and exits with 1 if any check fails.
"""

import gc
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torch_cleave
import torch_cleave.sim
from check_zoo import DEVICES, SHARE, cleave
from make_models import VISION, ZOO
from torch.export import Dim, ShapesCollection

BATCH = 2  # Of the example. An export takes a size of 1 for fixed.


def inputs_for(name: str, batch: int, length: int) -> tuple[torch.Tensor, ...]:
    if name in VISION:
        return (torch.randn(batch, 3, 224, 224),)
    if name == "dlrm":
        return torch.randn(16 * batch, 13), torch.randint(300, (6, 16 * batch, 4))
    if name == "lstm":
        return (torch.randint(8000, (batch, 48)),)  # The export fixes its length.
    return tuple(torch.randint(1000, (batch, length + at)) for at in range(2 if name == "t5" else 1))


def export(name: str, model: torch.nn.Module, path: Path) -> tuple[torch.Tensor, ...]:
    example = inputs_for(name, BATCH, 32)
    shapes: Any = ShapesCollection()
    for tensor in example:
        dims = [0] if tensor.is_floating_point() or name == "lstm" else [1] if name == "dlrm" else [0, 1]
        shapes[tensor] = dict.fromkeys(dims, Dim.DYNAMIC)
    torch.export.save(torch.export.export(model, example, dynamic_shapes=shapes), path)
    return example


def peak_over_plan(module: Any, example: tuple[torch.Tensor, ...], plan: Any) -> float:
    """The measured peak over the planned one, on the device where that is highest."""
    gc.collect()
    torch_cleave.sim.reset_peaks()
    module(*example)
    planned = [device["peak_bytes"] for device in plan["devices"][:DEVICES]]
    return float(max(torch_cleave.sim.peak_bytes(index) / peak for index, peak in enumerate(planned) if peak))


@torch.no_grad()
def check(name: str, folder: Path) -> str:
    torch.manual_seed(0)
    model, source = ZOO[name]().model.eval(), folder / "model.pt2"
    example = export(name, model, source)
    calls = [(each, model(*each)) for each in (example, inputs_for(name, 3, 7), inputs_for(name, 4, 45))]

    whole = cleave("verify", source, "--device", "sim:0")["devices"][0]["measured_peak_bytes"]
    devices = [f"--device=sim:{index}={int(SHARE * whole)}" for index in range(DEVICES)]
    plan = cleave("split", source, *devices, "-o", folder / "split.pt")
    cleave("split", source, *devices, "-o", folder / "split.pt2")
    paths = {path for path, _ in model.named_modules()}
    named = {node["name"].rpartition("/")[0] for node in plan["nodes"]}
    assert len(named) > 1 and named <= paths and paths & plan["modules"].keys(), "the plan does not name modules"

    ratios, difference = [], 0.0
    for load in (
        lambda: torch_cleave.load(folder / "split.pt"),
        lambda: torch.export.load(folder / "split.pt2").module(),
    ):
        split = load()
        ratios.append(peak_over_plan(split, example, plan))
        for inputs, expected in calls:
            result = split(*inputs)
            torch.testing.assert_close(result, expected)
            difference = max(difference, (result - expected).abs().max().item())
        del split
    assert ratios[0] <= 1, f"the measured peak is {ratios[0]} of the plan"
    cells = [name, f"{whole / 2**20:.1f}", len(plan["stages"]), plan["sizing"]["method"], f"{difference:.1g}"]
    return "| " + " | ".join(map(str, [*cells, *(f"{ratio:.3f}" for ratio in ratios)])) + " |"


def main() -> int:
    warnings.simplefilter("ignore")
    names = sys.argv[1:] or [name for name in ZOO if name != "ssdlite"]  # torch.export does not take ssdlite.
    print("| model | peak, MiB | stages | sizing | difference | TorchScript over plan | placed over plan |")
    print("| --- " * 7 + "|")
    failed = 0
    for name in names:
        try:
            with tempfile.TemporaryDirectory() as folder:
                print(check(name, Path(folder)), flush=True)
        except (AssertionError, RuntimeError, torch.jit.Error, subprocess.CalledProcessError) as error:
            failed += 1
            print(f"| {name} | FAILED: {error} |", flush=True)
    print(f"{len(names) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
