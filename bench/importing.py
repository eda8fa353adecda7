"""Measures the importer of .pt2 files, beside torch.export.load.

usage: importing.py nodes          the time to load 1,000, 10,000 and 100,000 nodes
       importing.py large FOLDER   the command on a file of 8 GB; it needs 24 GB of room in FOLDER, and 18 GB of memory
"""

import gc
import io
import json
import re
import sys
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch_cleave
from torch import nn
from whole_path import NODES_IN_A_BLOCK, Block, large_model, measure

SLOWEST_PEER = 10_000  # Nodes. PyTorch takes minutes for more.


def write_chain(blocks: int, path: Path) -> None:
    """Writes the file of a Sequential of blocks. Exporting that many takes too long, so it repeats one."""
    one = io.BytesIO()
    torch.export.save(torch.export.export(nn.Sequential(Block(8, 8)).eval(), (torch.ones(4, 8),)), one)
    with zipfile.ZipFile(one) as archive:
        records = {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}
    table = "data/weights/model_weights_config.json"
    program, weights = json.loads(records["models/model.json"]), json.loads(records[table])
    module = program["graph_module"]
    graph, signature = module["graph"], module["signature"]
    argument, result = (graph[key][-1]["as_tensor"]["name"] for key in ("inputs", "outputs"))
    repeated = [graph["nodes"], graph["inputs"][:-1], signature["input_specs"][:-1], module["module_call_graph"][1:]]
    metas = {name: meta for name, meta in graph["tensor_values"].items() if name != argument}
    text = json.dumps([*repeated, metas, weights["config"]])
    for name in metas:
        text = re.sub(rf'"{name}"(?!, "arg")', f'"{name}_of_@"', text)
    text = re.sub(r'(?<=[",_])0(?=[.,"])(?<!weight_0)', "@", text).replace('"weight_', '"weight_@_')
    text = text.replace(f'{{"name": "{argument}"}}', f'{{"name": "{result}_of_<"}}')
    stored = {name: records[name] for name in records if name.startswith("data/weights/weight_")}
    for at in range(1, blocks):
        parts = json.loads(text.replace("@", str(at)).replace("_of_<", f"_of_{at - 1}" if at > 1 else ""))
        graph["nodes"] += parts[0]
        graph["inputs"][-1:-1] = parts[1]
        signature["input_specs"][-1:-1] = parts[2]
        module["module_call_graph"] += parts[3]
        graph["tensor_values"] |= parts[4]
        weights["config"] |= parts[5]
        records |= {name.replace("weight_", f"weight_{at}_"): data for name, data in stored.items()}
    last: Any = {"as_tensor": {"name": f"{result}_of_{blocks - 1}"}}
    graph["outputs"], signature["output_specs"] = [last], [{"user_output": {"arg": last}}]
    records |= {"models/model.json": json.dumps(program).encode(), table: json.dumps(weights).encode()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            archive.writestr(f"chain/{name}", data)


def seconds_of(call: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    del result
    return seconds


def by_nodes(folder: Path) -> None:
    print("| nodes | import, seconds | growth | torch.export.load |")
    before = None
    for nodes in (1_000, 10_000, 100_000):
        path = folder / "chain.pt2"
        write_chain(nodes // NODES_IN_A_BLOCK, path)
        own = min(seconds_of(partial(torch.ops.cleave._load, str(path), None)) for _ in range(2))
        peer = f"{seconds_of(partial(torch.export.load, path)):.1f}" if nodes <= SLOWEST_PEER else ""
        growth = f"{own / before:.1f}" if before else ""
        print(f"| {nodes:,} | {own:.2f} | {growth} | {peer} |", flush=True)
        before = own


def large(folder: Path) -> None:
    source = folder / "model.pt2"
    model, example = large_model("blocks")
    expected = model.eval()(example)
    torch.export.save(torch.export.export(model, (example,)), source)
    del model
    gc.collect()
    request = [source, "--device=cuda:0=4.2GiB", "--device=cuda:1=4.2GiB"]
    runs = {"plan": measure("cleave", "plan", *request)}
    for name in ("split.pt", "split.pt2"):
        runs[f"split -o {name}"] = measure("cleave", "split", *request, "-o", folder / name)
        assert torch.equal(torch_cleave.load(folder / name, "cpu")(example), expected)
        (folder / name).unlink()
        gc.collect()
    runs["torch.export.load"] = measure(
        sys.executable, "-c", "import sys, torch; torch.export.load(sys.argv[1])", source
    )
    print(f"| {source.stat().st_size / 1e9:.2f} GB | MiB | seconds |")
    for name, (seconds, mib) in runs.items():
        print(f"| {name} | {mib:,.0f} | {seconds:.1f} |")


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    match sys.argv[1:]:
        case ["nodes"]:
            with tempfile.TemporaryDirectory() as folder:
                by_nodes(Path(folder))
        case ["large", parent]:
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                large(Path(folder))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
