"""Plan real models through the public API with default keys, and print each plan's value over its lower bound.

usage: ./dev exec python bench/gaps.py FOLDER [PATTERN...]

make_models.py fills FOLDER, and PATTERN defaults to the traced files. Shares are of the model's peak on one device.
"""

import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch_cleave
import torch_cleave.sim
import torchscript
import torchvision  # noqa: F401  Its operators.


def settings(peak: int) -> dict[str, dict[str, Any]]:
    def sims(count: int, share: float) -> list[str]:
        return [f"sim:{index}={int(share * peak)}" for index in range(count)]

    return {
        "throughput on 4": {"devices": sims(4, 2), "objective": "throughput"},
        "throughput on 16": {"devices": sims(16, 2), "objective": "throughput"},
        "latency on three at 60%": {"devices": sims(3, 0.6)},
        "latency on one at 50% with the host": {"devices": [*sims(1, 0.5), "cpu"]},
    }


@torch.no_grad()
def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    paths = sorted(path for pattern in sys.argv[2:] or ["*.trace"] for path in Path(sys.argv[1]).glob(f"{pattern}.pt"))
    ratios: dict[str, list[float]] = {name: [] for name in settings(0)}
    print(f"| model | {' | '.join(ratios)} | slowest plan, seconds |\n" + "| --- " * (len(ratios) + 2) + "|")
    for path in paths:
        model, example = torchscript.load(path), torch.load(path.with_name(path.name.split(".")[0] + ".inputs.pt"))
        peak = torch_cleave.plan(model, example, devices=["sim:0"]).devices[0]["peak_bytes"]
        cells, slowest = [], 0.0
        for name, keys in settings(peak).items():
            start = time.perf_counter()
            try:
                plan = torch_cleave.plan(model, example, **keys)
                ratios[name].append(plan.objective["value"] / plan.objective["lower_bound"])
                cells.append(f"{ratios[name][-1]:.3f}")
            except torch_cleave.Error as error:
                cells.append(str(error).split(":")[0])
            slowest = max(slowest, time.perf_counter() - start)
        print(f"| {path.stem} | {' | '.join(cells)} | {slowest:.2f} |", flush=True)
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", max)):
        print(f"| {label} | {' | '.join(f'{summary(each):.3f}' for each in ratios.values())} | |")


if __name__ == "__main__":
    main()
