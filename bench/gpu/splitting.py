"""The step `models`: splits each model between a capped device and the host, and holds the run against the plan."""

import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch_cleave
import torchscript

from gpu import models
from gpu.allocator import Allocator
from gpu.isolation import STEP_SECONDS, run_isolated

SHARE = 0.6  # The cap, as a share of the model's peak on the device alone. The reserve comes on top.
TOLERANCE = 1e-3  # Of the largest result.
WARM_UPS = 3  # The executor optimises over its first calls.
TIMED_CALLS = 3
MIB = 2**20


def use_full_precision() -> None:
    """cuDNN would otherwise round float32 to TF32, and hide a real difference."""
    torch.backends.cudnn.allow_tf32 = False
    warnings.simplefilter("ignore")


@torch.no_grad()
def write_split(name: str, device: str, batch: int, reserve: int, folder: Path) -> dict[str, Any]:
    """Writes split.pt, and call.pt with the example and the eager model's result. Returns the plan's figures."""
    use_full_precision()
    model, example = models.make(name, batch)
    torch.save((example, model(*example)), folder / "call.pt")
    traced = torchscript.trace(model, example, check_trace=False)
    cap = reserve + int(SHARE * torch_cleave.plan(traced, example, devices=[f"{device}=1TiB"]).devices[0]["peak_bytes"])
    capped: torch_cleave.Device = {"device": device, "memory": cap, "reserve": reserve, "segments": True}
    # By a profile, a simulated device is slower than the host, and would get next to nothing.
    profile = torch_cleave.profile(traced, example, devices=[device, "cpu"]) if device.startswith("cuda") else None
    plan = torch_cleave.plan(traced, example, devices=[capped, "cpu"], overflow="compute", profile=profile)
    torch_cleave.save(traced, folder / "split.pt", plan)
    return {
        "cap_bytes": cap,
        "reserve_bytes": plan.devices[0]["reserve"],
        "planned_bytes": plan.devices[0]["peak_bytes"],
        "stages": [stage["device"] for stage in plan.stages],
        "predicted_seconds": plan.objective["value"],
    }


@torch.no_grad()
def run_split(device: str, cap: int | None, folder: Path) -> dict[str, Any]:
    """Loads the split and calls it. The peaks include the loading."""
    use_full_precision()
    allocator = Allocator(device)
    if cap is not None:
        allocator.set_cap(cap)
    example, expected = torch.load(folder / "call.pt")
    split = torch_cleave.load(folder / "split.pt")
    times, differences = [], []
    for _ in range(WARM_UPS + TIMED_CALLS):
        start = time.perf_counter()
        result = split(*example)  # It comes back to the host, so the device's work is over.
        times.append(time.perf_counter() - start)
        differences.append((result - expected).abs().max() / expected.abs().max())
    allocated, reserved = allocator.peaks()
    difference = torch.stack(differences).max()
    return {
        "allocated_bytes": allocated,
        "reserved_bytes": reserved,
        "difference": difference.item() if difference.isfinite() else None,
        "measured_seconds": statistics.median(times[WARM_UPS:]),
    }


def cause_of(error: Exception) -> str:
    """TorchScript puts the cause last, after its traceback."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]


def measure(device: str, cap: int, folder: Path, deadline: float) -> dict[str, Any]:
    """A split that overflows its cap is run again without it, to show how much it needs."""
    try:
        return {"out_of_memory": False} | run_isolated(deadline, run_split, device, cap, folder)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
    return {"out_of_memory": True} | run_isolated(deadline, run_split, device, None, folder)


def faults_in(figures: dict[str, Any]) -> list[str]:
    faults = []
    if len(set(figures["stages"])) < 2:
        faults.append("the plan uses only one device")
    if figures["out_of_memory"]:
        faults.append("it ran out of memory, so its figures are from a run without the cap")
    if figures["allocated_bytes"] > figures["planned_bytes"] + figures["reserve_bytes"]:
        faults.append("its tensors took more than the plan and its reserve")
    if figures["difference"] is None or figures["difference"] > TOLERANCE:
        faults.append("its results differ from the eager model's")
    return faults


def print_row(name: str, figures: dict[str, Any]) -> None:
    if "measured_seconds" in figures:
        sizes = "".join(f"{figures[f'{key}_bytes'] / MIB:11.1f}" for key in ["cap", "planned", "allocated", "reserved"])
        difference = "not finite" if figures["difference"] is None else f"{figures['difference']:.1e}"
        times = "".join(f"{figures[f'{key}_seconds'] * 1e3:14.1f}" for key in ["predicted", "measured"])
        print(f"{name:14}{len(figures['stages']):6}{sizes}{difference:>12}{times}", flush=True)
    for fault in figures["faults"]:
        print(f"{name:14}FAILED: {fault}", flush=True)


def check(names: list[str], device: str, batch: int, reserve: int) -> dict[str, Any]:
    deadline = time.monotonic() + STEP_SECONDS
    print("model         stages    cap MiB    planned  allocated   reserved  difference  predicted ms   measured ms")
    results: dict[str, Any] = {}
    for name in names:
        figures = results[name] = {}
        with tempfile.TemporaryDirectory() as folder:
            try:
                figures |= run_isolated(deadline, write_split, name, device, batch, reserve, Path(folder))
                figures |= measure(device, figures["cap_bytes"], Path(folder), deadline)
                figures["faults"] = faults_in(figures)
            except Exception as error:  # The other models still have something to tell.
                figures |= {"faults": [cause_of(error)], "error": str(error.__cause__ or error)}
        print_row(name, figures)
    return {"passed": not any(each["faults"] for each in results.values()), "batch": batch, "models": results}
