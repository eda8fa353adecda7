"""Split real models over three capped simulated devices, and check results, memory and portability.

usage: ./dev exec python bench/check_zoo.py FOLDER [PATTERN...]

FOLDER holds NAME.FORM.pt files, each with its example in NAME.inputs.pt, as make_models.py saves them. Every device is
capped at 60% of the model's measured peak on one device. Prints a Markdown table, and exits with 1 if any check fails.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torchscript
import torchvision

SHARE = 0.6
SLACK = 1.10
DEVICES = 3
TORCHVISION = next(Path(torchvision.__file__).parent.glob("_C*.so"))
SIM = Path(shutil.which("cleave") or "").parents[1] / "lib/libcleave_sim.so"

# Runs in a process that has never heard of Cleave.
STOCK = """
import sys, torch, torchscript, torchvision
original, split = (torchscript.load(path, map_location="cpu") for path in sys.argv[1:3])
with torch.no_grad():
    example = torch.load(sys.argv[3])
    for _ in range(3):
        torch.testing.assert_close(split(*example), original(*example))
"""


def cleave(*arguments: object) -> Any:
    command = ["cleave", *map(str, arguments), "--json", "--load-library", str(TORCHVISION)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip() or f"exit status {done.returncode}")
    return json.loads(done.stdout)


def split_capped(model: Path, inputs: Path, cap: int, output: Path) -> Any:
    devices = [f"--device=sim:{index}={cap}" for index in range(DEVICES)]
    return cleave("split", model, "--inputs", inputs, *devices, "-o", output)


def doubled(name: str, example: tuple[Any, ...]) -> tuple[Any, ...]:
    """The example with a batch twice as large."""
    if name == "dlrm":
        return torch.cat([example[0], -example[0]]), torch.cat([example[1], example[1].flip(1)], dim=1)
    return tuple(
        [*each, each[0].flip(-1)] if isinstance(each, list) else torch.cat([each, each.flip(-1)]) for each in example
    )


@torch.no_grad()
def check_loaded(model: Path, split_file: Path, example: tuple[Any, ...], plan: Any) -> str:
    """Loads the split with only the simulated devices registered, and tries a second batch size."""
    split = torchscript.load(split_file)
    for index, device in enumerate(plan["devices"][:DEVICES]):
        assert torch.ops.cleave_sim.allocated_bytes(index) == device["weight_bytes"], "weights are not where planned"
    larger = doubled(model.name.split(".")[0], example)
    try:
        expected = torchscript.load(model)(*larger)
    except RuntimeError:
        return "not taken"
    for _ in range(3):
        torch.testing.assert_close(split(*larger), expected)
    return "equal"


def check(model: Path, output: Path) -> str:
    inputs = model.with_name(model.name.split(".")[0] + ".inputs.pt")
    whole = cleave("verify", model, "--inputs", inputs, "--device", "sim:0")["devices"][0]["measured_peak_bytes"]
    cap = int(SHARE * whole)
    try:
        plan = split_capped(model, inputs, cap, output)
    except RuntimeError as error:
        more = re.search(r"one node does not fit.*more \((\d+) bytes\)", str(error), re.DOTALL)
        if not more:
            raise
        cap += int(more[1])
        plan = split_capped(model, inputs, cap, output)

    run = cleave("verify", model, output, "--inputs", inputs)
    ratios = []
    for planned, used in zip(plan["devices"], run["devices"], strict=False):
        measured = used["measured_peak_bytes"]
        bare = planned["peak_bytes"] - planned["workspace_bytes"] - planned["branch_bytes"]
        assert measured <= planned["peak_bytes"], f"{planned['name']}: measured {measured} > {planned['peak_bytes']}"
        assert bare <= SLACK * measured, f"{planned['name']}: planned {bare} for a measured {measured}"
        if measured:
            ratios.append((bare / measured, planned["peak_bytes"] / measured))

    batch = check_loaded(model, output, torch.load(inputs), plan)
    subprocess.run([sys.executable, "-W", "ignore", "-c", STOCK, model, output, inputs], check=True)
    cells = [
        model.stem,
        f"{whole / 2**20:.1f}",
        f"{cap / whole:.0%}",
        len(plan["stages"]),
        len(plan["transfers"]),
        plan["sizing"]["method"],
        f"{max(bare for bare, _ in ratios):.3f}",
        f"{max(full for _, full in ratios):.3f}",
        f"{run['largest_difference']:.1g}",
        batch,
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    torch.ops.load_library(str(SIM))
    models = sorted(
        path
        for pattern in sys.argv[2:] or ["*"]
        for path in Path(sys.argv[1]).glob(f"{pattern}.pt")
        if not path.name.endswith(".inputs.pt")
    )
    print("| file | peak, MiB | cap | stages | transfers | sizing | bare | planned | difference | second batch |")
    print("| --- " * 10 + "|")
    failed = 0
    with tempfile.TemporaryDirectory() as folder:
        for model in models:
            try:
                print(check(model, Path(folder) / "split.pt"), flush=True)
            except (AssertionError, RuntimeError, subprocess.CalledProcessError) as error:
                failed += 1
                print(f"| {model.stem} | FAILED: {error} |", flush=True)
    print(f"{len(models) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
