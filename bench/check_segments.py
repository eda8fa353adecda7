"""Splits real models over three simulated devices in CUDA mode, and runs them with each capped at its planned peak.

usage: ./dev exec python bench/check_segments.py FOLDER [PATTERN]

FOLDER has NAME.FORM.pt and NAME.inputs.pt, from make_models.py. Prints a Markdown table, and exits with 1 if a split
runs out of memory or gives other results.
"""

import re
import sys
import warnings
from typing import Any

import torch
import torch_cleave
from timing import models_in
from torch_cleave import sim

SHARE = 0.6
DEVICES = 3
LAST_SEGMENTS = 44 * 2**20  # What each device that is used may lose in partly filled segments.


def plan_capped(module: Any, inputs: tuple[Any, ...]) -> torch_cleave.Plan:
    whole = torch_cleave.plan(module, inputs, devices=["sim:0"]).devices[0]["peak_bytes"]
    cap = int(SHARE * (whole - LAST_SEGMENTS)) + LAST_SEGMENTS
    try:
        return torch_cleave.plan(module, inputs, devices=[f"sim:{index}={cap}" for index in range(DEVICES)])
    except torch_cleave.Error as error:
        more = re.search(r"more \((\d+) bytes\)", str(error))
        cap = cap + int(more[1]) if more else whole
        return torch_cleave.plan(module, inputs, devices=[f"sim:{index}={cap}" for index in range(DEVICES)])


def check(module: Any, inputs: tuple[Any, ...]) -> str:
    for index in range(DEVICES):
        sim.set_memory(index, None)
    plan = plan_capped(module, inputs)
    used = {index: device for index, device in enumerate(plan.devices[:DEVICES]) if device["peak_bytes"] > 0}
    for index, device in used.items():
        sim.set_memory(index, device["peak_bytes"])
    sim.reset_peaks()
    split, expected = torch_cleave.apply(module, plan), module(*inputs)
    for _ in range(3):
        torch.testing.assert_close(split(*inputs), expected)
    planned = sum(device["peak_bytes"] for device in used.values())
    allocated, reserved = (sum(map(peak, used)) for peak in (sim.peak_bytes, torch.accelerator.max_memory_reserved))
    return f"{len(used)} | {planned / 2**20:.0f} | {planned / allocated:.2f} | {planned / reserved:.2f}"


@torch.no_grad()
def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    sim.set_mode("cuda")
    print("| file | devices | planned, MiB | over allocated | over reserved |")
    print("| --- " * 5 + "|")
    failed = 0
    for name, module, inputs in models_in(*sys.argv[1:]):
        try:
            print(f"| {name} | {check(module, inputs)} |", flush=True)
        except (AssertionError, RuntimeError) as error:
            failed += 1
            print(f"| {name} | FAILED: {str(error).strip().splitlines()[-1]} |", flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
