"""Splits each model over two and four ranks, runs it under torchrun, and compares it with the original.

usage: check_ranks.py FOLDER [PATTERN]

FOLDER has NAME.FORM.pt and NAME.inputs.pt, from make_models.py. The ranks talk over the loopback interface.
"""

import os
import socket
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torch_cleave
import torchscript
from timing import models_in
from torch.utils._pytree import tree_leaves


def check(module: Any, inputs: tuple[Any, ...], ranks: int, folder: Path) -> str:
    devices = [{"device": "cpu", "rank": rank} for rank in range(ranks)]
    torch_cleave.save(
        module, folder / "split.pt", torch_cleave.plan(module, inputs, devices=devices, objective="throughput")
    )
    torchscript.save(module, folder / "whole.pt")
    torch.save(inputs, folder / "inputs.pt")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        "torchrun",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--no-python",
    ]
    command = [*torchrun, "cleave", "run", "split.pt", "--inputs=inputs.pt", "-o", "result.pt"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    pairs = zip(
        tree_leaves(module(*inputs)), tree_leaves(torch.load(folder / "result.pt", weights_only=False)), strict=True
    )
    error = max(float((a - b).abs().max() / a.abs().max()) for a, b in pairs if a is not None)
    whole = (folder / "whole.pt").stat().st_size
    shares = [f"{(folder / f'split.rank{rank}.pt').stat().st_size / whole:.0%}" for rank in range(ranks)]
    return f"{error:.0e} | {', '.join(shares)}"


@torch.no_grad()
def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| file | ranks | largest difference, relative | each rank's file over the whole model's |")
    for name, module, inputs in models_in(*sys.argv[1:]):
        for ranks in (2, 4):
            with tempfile.TemporaryDirectory() as folder:
                print(f"| {name} | {ranks} | {check(module, inputs, ranks, Path(folder))} |", flush=True)


if __name__ == "__main__":
    main()
