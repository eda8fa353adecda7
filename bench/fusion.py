"""Times fused chains beside unfused TorchScript and torch.compile, or fused models beside their originals.

usage: fusion.py chains [NAME...]
       fusion.py models FOLDER [PATTERN]

FOLDER has NAME.FORM.pt and NAME.inputs.pt, from make_models.py.
The candidates take turns, and each ratio is the median of the turns.
"""

import statistics
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch_cleave
import torchscript
from chains import CHAINS, Chain
from timing import median_ratio, models_in, turns_of
from torch.utils._pytree import tree_leaves

# Bytes in the largest input: one that stays in the second-level cache, one for the third, and one that no cache holds.
SIZES = {"192 KiB": 192 << 10, "12 MiB": 12 << 20, "64 MiB": 64 << 20}


def time_chain(chain: Chain, size: int) -> tuple[float, float, float]:
    """The fused speed over the unfused, over torch.compile's, and over that of copying as many bytes."""
    inputs = chain.inputs(size)
    unfused = torchscript.trace(chain, inputs, check_trace=False)
    fused = torch_cleave.fuse(unfused, inputs)
    torch.compiler.reset()
    compiled = torch.compile(chain, dynamic=False)
    tolerance = 1e-4 if inputs[0].dtype == torch.float32 else 5e-2
    torch.testing.assert_close(fused(*inputs), unfused(*inputs), rtol=tolerance, atol=tolerance)
    moved = sum(tensor.nbytes for tensor in [*inputs, *tree_leaves(fused(*inputs))])
    source, target = torch.ones(moved // 8), torch.ones(moved // 8)
    calls = [lambda each=each: each(*inputs) for each in (fused, unfused, compiled)]
    own, *others = turns_of([*calls, lambda: target.copy_(source)], turns=7, turn_seconds=0.01)
    return median_ratio(others[0], own), median_ratio(others[1], own), median_ratio(others[2], own)


def run_chains(names: Sequence[str]) -> None:
    cases = [(size, threads) for size in SIZES for threads in (1, 2)]
    print("| chain |", " | ".join(f"{size}, {threads}" for size, threads in cases), "| share of a copy's bandwidth |")
    ratios = []
    for name in names or CHAINS:
        row = []
        for size, threads in cases:
            torch.set_num_threads(threads)
            row.append(time_chain(CHAINS[name], SIZES[size]))
        cells = [f"{unfused:.1f}, {compiled:.2f}" for unfused, compiled, _ in row]
        print(f"| {name} |", " | ".join(cells), f"| {row[-2][2]:.0%}, {row[-1][2]:.0%} |", flush=True)
        ratios += row
    for column, peer in enumerate(["unfused", "torch.compile"]):
        over = [each[column] for each in ratios]
        print(f"over {peer}: {statistics.geometric_mean(over):.2f} in geometric mean, at least {min(over):.2f}")


def time_model(name: str, module: Any, inputs: tuple[Any, ...]) -> str:
    fused = torch_cleave.fuse(module, inputs)
    pairs = zip(tree_leaves(module(*inputs)), tree_leaves(fused(*inputs)), strict=True)
    error = max(float((a - b).abs().max() / a.abs().max()) for a, b in pairs if a is not None and a.numel())
    own, original = turns_of([lambda: fused(*inputs), lambda: module(*inputs)], turns=21, turn_seconds=0.03)
    return f"| {name} | {len(torch_cleave.groups_of(fused))} | {error:.0e} | {median_ratio(original, own):.2f} |"


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    match sys.argv[1:]:
        case ["chains", *names]:
            run_chains(names)
        case ["models", folder, *pattern]:
            print("| file | groups | largest difference, relative | speed over unfused |")
            for model in models_in(folder, *pattern):
                print(time_model(*model), flush=True)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
