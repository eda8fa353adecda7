"""Split real models with every strategy, or compare the latency that a profile predicts with the measured.

usage: ./dev exec python bench/check_strategies.py {results|latency} FOLDER [PATTERN...]

make_models.py fills FOLDER. Three simulated devices are capped at 60% of the model's peak on one.
`results` exits with 1 if a split differs from its original, or passes a cap.
"""

import statistics
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch_cleave
import torch_cleave.sim
import torchscript
import torchvision  # noqa: F401  Its operators.

SHARE = 0.6
DEVICES = 3
ROUNDS = 5
SECONDS_OF_CALLS = 0.1
STRATEGIES = ("auto", "single", "capability", "size_based", "sparse_nn", "cost_aware", "kl_based", "aot_based")


def capped(model: torch.jit.ScriptModule, example: tuple[Any, ...], **keys: Any) -> list[dict[str, Any]]:
    whole = torch_cleave.plan(model, example, devices=["sim:0"], **keys).devices[0]["peak_bytes"]
    return [{"device": f"sim:{index}", "memory": int(SHARE * whole)} for index in range(DEVICES)]


def maps_of(plan: torch_cleave.Plan) -> dict[str, Any]:
    """A plan's stages, as the maps of aot_based."""
    return {
        "node_to_partition": {node: at for at, stage in enumerate(plan.stages) for node in stage["nodes"]},
        "partition_to_devices": {at: stage["logical_device_ids"] for at, stage in enumerate(plan.stages)},
    }


def check_results(name: str, model: torch.jit.ScriptModule, example: tuple[Any, ...]) -> list[tuple[str, str]]:
    expected, devices = model(*example), capped(model, example)
    additive = {"memory_model": "additive", "time_model": "dataflow"}
    requests: dict[str, dict[str, Any]] = {strategy: {"strategy": strategy} for strategy in STRATEGIES}
    requests["auto, throughput"] = {"objective": "throughput"}
    requests["cost_aware, torch.fx's models"] = {
        "strategy": "cost_aware",
        "devices": capped(model, example, **additive),
        **additive,
    }
    outcomes = []
    for label, keys in requests.items():
        try:
            plan = torch_cleave.plan(model, example, **{"devices": devices, **keys})
        except torch_cleave.Error as error:
            print(f"{name}, {label}: refused: {str(error).splitlines()[0]}", flush=True)
            outcomes.append((label, "refused"))
            continue
        if label == "auto":
            requests["aot_based"].update(maps_of(plan))
        split = torch_cleave.apply(model, plan)
        torch_cleave.sim.reset_peaks()
        try:
            for _ in range(3):
                torch.testing.assert_close(split(*example), expected)
            for index, device in enumerate(plan.devices[:DEVICES]):
                assert "memory_model" in keys or torch_cleave.sim.peak_bytes(index) <= device["memory"], "over its cap"
            outcomes.append((label, "equal"))
            ratio = plan.objective["value"] / plan.objective["lower_bound"]
            print(f"{name}, {label}: equal, {len(plan.stages)} stages, {ratio:.3f} times the bound", flush=True)
        except (AssertionError, RuntimeError) as error:
            print(f"{name}, {label}: FAILED: {error}", flush=True)
            outcomes.append((label, "FAILED"))
        del split
    return outcomes


def time_calls(split: torch.jit.ScriptModule, example: tuple[Any, ...]) -> float:
    """The median of three calls or more. A quick model needs many before its code and data are in the caches."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS_OF_CALLS:
        start = time.perf_counter()
        split(*example)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def predicted_and_measured(
    model: torch.jit.ScriptModule, example: tuple[Any, ...], devices: list[Any]
) -> tuple[float, float]:
    """The machine's speed drifts, so profiles and calls take turns, and each side gives its median."""
    predicted, measured = [], []
    running = None
    for _ in range(ROUNDS):
        profile = torch_cleave.profile(model, example, devices=devices[:1])
        plan = torch_cleave.plan(model, example, devices=devices, profile=profile)
        predicted.append(plan.objective["value"])
        if plan.stages != running:
            running = plan.stages
            split = torch_cleave.apply(model, plan)
            time_calls(split, example)  # The executor optimises during the first calls.
        measured.append(time_calls(split, example))
    return statistics.median(predicted), statistics.median(measured)


def check_latency(name: str, model: torch.jit.ScriptModule, example: tuple[Any, ...]) -> list[float]:
    """The relative error on the host alone, and on the simulated devices."""
    errors = []
    for where, devices in (("host", ["cpu"]), ("split", capped(model, example))):
        predicted, measured = predicted_and_measured(model, example, devices)
        errors.append(predicted / measured - 1)
        print(f"{name}, {where}: {predicted * 1e3:.2f} ms for a measured {measured * 1e3:.2f}", flush=True)
    return errors


@torch.no_grad()
def main() -> int:
    if len(sys.argv) < 3 or sys.argv[1] not in ("results", "latency"):
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    paths = sorted(path for pattern in sys.argv[3:] or ["*"] for path in Path(sys.argv[2]).glob(f"{pattern}.pt"))
    outcomes: Counter[tuple[str, str]] = Counter()
    errors = []
    for path in (path for path in paths if not path.name.endswith(".inputs.pt")):
        model, example = torchscript.load(path), torch.load(path.with_name(path.name.split(".")[0] + ".inputs.pt"))
        if sys.argv[1] == "results":
            outcomes.update(check_results(path.stem, model, example))
        else:
            errors.append(check_latency(path.stem, model, example))
    for (label, outcome), count in sorted(outcomes.items()):
        print(f"{label}: {outcome} on {count}")
    for where, column in zip(("the host", "simulated devices"), zip(*errors, strict=True), strict=False):
        sizes = [abs(error) for error in column]
        print(
            f"on {where}: median error {statistics.median(sizes):.1%}, from {min(column):+.0%} to {max(column):+.0%},"
        )
        print(f"  {sum(size <= 0.15 for size in sizes)} of {len(sizes)} within 15%")
    return 1 if any(outcome == "FAILED" for _, outcome in outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
