"""The step `streaming`: times models of four times the device's memory, beside the link's limit and accelerate."""

import time
from typing import Any

import offload
import torch

from gpu.isolation import STEP_SECONDS, run_isolated
from gpu.splitting import cause_of, use_full_precision


@torch.no_grad()
def measure(name: str, device: str) -> list[dict[str, Any]]:
    use_full_precision()
    if device.startswith("sim"):  # Its times in CUDA mode mean little, so one turn shows that the step works.
        return list(offload.compare(name, device, [1], turns=1))
    return list(offload.compare(name, device, [0.25, 1, 4]))


def check(device: str) -> dict[str, Any]:
    deadline = time.monotonic() + STEP_SECONDS
    print(offload.HEADER)
    rows, faults = [], {}
    for name in ["uneven"] if device.startswith("sim") else offload.MODELS:
        try:
            for figures in run_isolated(deadline, measure, name, device):
                rows.append(figures)
                print(offload.row(figures), flush=True)
        except Exception as error:  # The other models still have something to tell.
            faults[name] = cause_of(error)
            print(f"| {name} | FAILED: {faults[name]} |", flush=True)
    return {"passed": not faults, "faults": faults, "rows": rows}
