"""Measures `cleave split` from file to file: load, size, plan, rewrite and save.

usage: whole_path.py nodes [FORM...]   at 1,000, 10,000 and 100,000 nodes; the forms are script, trace and flat
       whole_path.py large FOLDER      on models of 8 GB; FOLDER needs 24 GB of room, and the machine 10 GB of memory

Times and memory are the whole process's, LibTorch's start included.
"""

import gc
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch_cleave
import torchscript
from torch import nn

MIB = 2**20
NODES_IN_A_BLOCK = 5


class Block(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = x + self.down(self.up(self.norm(x)).relu())
        return result


class Flat(nn.Module):
    """Its trace is one function, however many blocks it has."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks, self.weights = blocks, nn.ParameterList(torch.randn(8, 8) for _ in range(60))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in range(self.blocks):
            x = x + ((x @ self.weights[block * len(self.weights) // self.blocks]).relu() * 0.5).tanh()
        return x


class Steered(nn.Module):
    """Its branch depends on data, so sizing has to run it."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.body(x)
        return y if bool(y.sum() > 0) else -y


def measure(*command: object) -> tuple[float, float]:
    """Seconds, and the most resident MiB. A small launcher keeps this process's own memory out of the figure."""
    launcher = "import os, sys; _, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0); "
    launcher += "print(usage.ru_maxrss); sys.exit(status != 0)"
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-S", "-c", launcher, *map(str, command)], text=True)
    return time.perf_counter() - start, int(output.split()[-1]) / 1024


def load_and_save(source: Path, target: Path) -> tuple[float, float]:
    code = "import sys, torchscript; torchscript.load(sys.argv[1]).save(sys.argv[2])"
    return measure(sys.executable, "-W", "ignore", "-c", code, source, target)


def devices_for(model: nn.Module, kind: str) -> list[str]:
    third = sum(weight.nbytes + 512 for weight in model.parameters()) // 3
    return [f"--device={kind}:{index}={third + MIB // 64}" for index in range(4)]


def small_model(form: str, blocks: int) -> nn.Module:
    if form == "flat":
        return Flat(blocks)
    return nn.Sequential(*(nn.Sequential(*(Block(8, 8) for _ in range(50))) for _ in range(blocks // 50)))


def by_nodes(form: str, folder: Path) -> None:
    before = None
    for nodes in (1_000, 10_000, 100_000):
        model = small_model(form, nodes // NODES_IN_A_BLOCK).eval()
        made = (
            torchscript.script(model)
            if form == "script"
            else torchscript.trace(model, torch.ones(4, 8), check_trace=False)
        )
        made.save(folder / "model.pt")
        request = [folder / "model.pt", "--input=4x8", *devices_for(model, "cuda"), "-o", folder / "split.pt"]
        seconds, mib = min(measure("cleave", "split", *request) for _ in range(3 if nodes < 100_000 else 1))
        peer = load_and_save(folder / "model.pt", folder / "copy.pt")
        growth = f"{seconds / before[0]:.1f}, {mib / before[1]:.1f}" if before else ""
        print(
            f"| {form} | {nodes:,} | {seconds:.2f} | {mib:.0f} | {growth} | {peer[0]:.1f} | {peer[1]:.0f} |", flush=True
        )
        before = seconds, mib


def large_model(name: str) -> tuple[nn.Module, torch.Tensor]:
    if name == "tables":
        table = nn.Embedding(
            2**20 + 1, 2048, dtype=torch.bfloat16, _weight=torch.empty(2**20 + 1, 2048, dtype=torch.bfloat16)
        )
        table.weight.uniform_()
        blocks = [Block(2048, 32768).bfloat16() for _ in range(14)]
        return nn.Sequential(table, *blocks), torch.tensor([0, 2**20])
    model = nn.Sequential(*(Block(4096, 16384) for _ in range(15)))
    return Steered(model) if name == "steered" else model, torch.randn(4, 4096)


def large(name: str, folder: Path) -> None:
    source, target = folder / "model.pt", folder / "split.pt"
    model, example = large_model(name)
    expected = model.eval()(example)
    torch.save((example,), folder / "inputs.pt")
    made = torchscript.script(model)
    (torchscript.freeze(made, optimize_numerics=False) if name == "frozen" else made).save(source)
    del model, made
    gc.collect()  # A scripted module is part of a cycle.
    request = [source, "--inputs", folder / "inputs.pt"]
    devices = ["--device=sim:0=4.2GiB", "--device=sim:1=4.2GiB"]
    runs = [measure("cleave", "inspect", *request), measure("cleave", "plan", *request, *devices)]
    runs += [measure("cleave", "split", *request, *devices, "-o", target), load_and_save(source, folder / "copy.pt")]
    (folder / "copy.pt").unlink()
    is_equal = torch.equal(torch_cleave.load(target)(example), expected)
    cells = " | ".join(f"{mib:,.0f} MiB, {seconds:.1f} s" for seconds, mib in runs)
    print(
        f"| {name} | {source.stat().st_size / 1e9:.2f} | {cells} | {'equal' if is_equal else 'DIFFERENT'} |", flush=True
    )


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    match sys.argv[1:]:
        case ["nodes", *forms]:
            print("| form | nodes | seconds | MiB | growth of each | torch loads and saves, seconds | MiB |")
            with tempfile.TemporaryDirectory() as folder:
                for form in forms or ["script", "trace", "flat"]:
                    by_nodes(form, Path(folder))
        case ["large", parent, *names]:
            print("| model | GB | inspect | plan | split | torch loads and saves | outputs |")
            for name in names or ["blocks", "frozen", "steered", "tables"]:
                with tempfile.TemporaryDirectory(dir=parent) as folder:
                    large(name, Path(folder))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
