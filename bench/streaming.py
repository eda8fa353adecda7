"""Checks and times models whose weights are streamed to one simulated device.

usage: streaming.py fits MODELS [PATTERN...]   each file in the least memory that streaming is meant for
       streaming.py pretrained                 the same for SmolLM2, which transformers downloads
       streaming.py speed                      on a timed link, against its limit and beside accelerate's offload
       streaming.py choice                     overflow auto against stream and compute, for prompts of 1 to 2,048
       streaming.py sharing                    a pipeline whose requests share their fetches
       streaming.py large FOLDER               8 GB from its file; FOLDER needs 17 GB of room, and the machine 10 GB

make_models.py fills MODELS. It exits with 1 if a result differs, or a device runs out of memory.
"""

import gc
import json
import statistics
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import make_models
import offload
import torch
import torch_cleave
import torchscript
import whole_path
from timing import models_in, turns_of
from torch import nn
from torch_cleave import sim

MIB = 2**20


def least_cap(whole: torch_cleave.Plan) -> int:
    """By the plan for one device: the activations' peak, the largest operator's weights, and a tenth of all weights."""
    weights = whole.devices[0]["weight_bytes"]
    largest = max(node["weight_bytes"] for node in json.loads(whole.to_json())["nodes"])
    return int(whole.devices[0]["peak_bytes"] - weights + largest + weights // 10)


def report(name: str, plan: torch_cleave.Plan, weights: int, cap: int) -> None:
    device = plan.devices[0]
    on_host = sum(len(stage["nodes"]) for stage in plan.stages if stage["device"] == "cpu")
    sizes = (weights, cap, sim.peak_bytes(0), device.get("streamed_bytes", 0))
    print(f"| {name} | {' | '.join(f'{each / MIB:.1f}' for each in sizes)} | {on_host} |", flush=True)


def print_header() -> None:
    print("| model | weights, MiB | cap | measured peak | streamed | nodes on the host |\n" + "| --- " * 6 + "|")


def fits(folder: str, *patterns: str) -> None:
    print_header()
    for pattern in patterns or ["*"]:
        for name, model, example in models_in(folder, pattern):
            sim.set_memory(0, None)
            whole = torch_cleave.plan(model, example, devices=["sim:0"])
            cap = least_cap(whole)
            sim.set_memory(0, cap)
            sim.reset_peaks()
            split = torch_cleave.split(model, example, devices=[f"sim:0={cap}", "cpu"], overflow="stream")
            assert sim.allocated_bytes(0) == plan_of(split).devices[0]["weight_bytes"], "weights are not where planned"
            for _ in range(3):
                torch.testing.assert_close(split(*example), model(*example), rtol=0, atol=0)
            report(name, plan_of(split), whole.devices[0]["weight_bytes"], cap)
            del split


def plan_of(module: nn.Module) -> torch_cleave.Plan:
    plan = torch_cleave.plan_of(module)
    assert plan is not None
    return plan


def pretrained() -> None:
    """A dispatched decoder rounds its attention in its own way, so the logits are held against one that fits."""
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    options = {"max_new_tokens": 16, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    resident = torch_cleave.dispatch(model, devices=["sim:0"], max_length=64)
    expected, whole = resident.generate(**inputs, **options), plan_of(resident)
    assert torch.equal(expected.sequences, model.generate(**inputs, **options).sequences)
    del resident
    expected = expected.sequences, expected.logits  # Without its cache, which is on the device.
    device = whole.devices[0]
    cap = least_cap(whole)
    dispatched = torch_cleave.dispatch(model, devices=[f"sim:0={cap}", "cpu"], max_length=64, overflow="stream")
    gc.collect()
    sim.set_memory(0, cap)
    sim.reset_peaks()
    output = dispatched.generate(**inputs, **options)
    torch.testing.assert_close((output.sequences, output.logits), expected, rtol=0, atol=0)
    print_header()
    report(name, plan_of(dispatched), device["weight_bytes"], cap)


def speed(*names: str) -> None:
    torch.set_num_threads(1)  # The other core moves the bytes, as a GPU's copy engine would.
    print(offload.HEADER)
    for name in names or offload.MODELS:
        for figures in offload.compare(name, "sim:0", (0.25, 1, 4)):
            print(offload.row(figures), flush=True)


def choice() -> None:
    """By a profile a simulated device is as slow as the host, so it is also planned as 50 times quicker."""
    torch.set_num_threads(1)
    model: Any = make_models.ZOO["llama"]().model.eval()
    model.model = model.model.model  # Without its head, whose logits would not fit for 2,048 tokens.
    print("| tokens | measured: auto over the better | it | planned for a quick device: the same | it |")
    for tokens in (1, 8, 64, 512, 2048):
        example = (torch.randint(1000, (1, tokens)),)
        traced = torchscript.trace(model, example, check_trace=False)
        sim.set_link(4e9, 1e-5)
        profile = torch_cleave.profile(traced, example, devices=["sim:0", "cpu"])
        keys: dict[str, Any] = {"devices": ["sim:0=64MiB", "cpu"]}
        ways = ("auto", "stream", "compute")
        splits = [torch_cleave.split(traced, example, overflow=way, profile=profile, **keys) for way in ways]
        turns = turns_of([partial(split, *example) for split in splits], 7 if tokens < 500 else 3, 0.1, warm_ups=2)
        measured = [statistics.median(each) for each in turns]
        quick = json.loads(profile.to_json())
        for device in quick["devices"]:
            if device["device"] != "cpu":
                device["times"] = {node: seconds / 50 for node, seconds in device["times"].items()}
        keys["profile"] = torch_cleave.Profile.from_json(json.dumps(quick))
        planned = [torch_cleave.plan(traced, example, overflow=way, **keys).objective["value"] for way in ways]
        cells = [f"{each[0] / min(each[1:]):.3f} | {ways[1 + (each[2] < each[1])]}" for each in (measured, planned)]
        print(f"| {tokens} | {' | '.join(cells)} |", flush=True)


def sharing() -> None:
    torch.set_num_threads(1)
    model, example = offload.MODELS["transformer"]()
    traced = torchscript.trace(model, example, check_trace=False)
    weights = sum(each.nbytes for each in model.parameters())
    work = min(turns_of([lambda: traced(*example)], 3, 0)[0])
    print("| in flight | requests a second | over one |")
    rates = []
    for in_flight in (1, 4):
        keys: dict[str, Any] = {"overflow": "stream", "objective": "throughput", "in_flight": in_flight}
        sim.set_link(None)
        split = torch_cleave.split(traced, example, devices=[f"sim:0={weights // 4}", "cpu"], **keys)
        sim.set_link(0.75 * weights / (4 * work))
        with torch_cleave.Pipeline(split, in_flight=in_flight) as pipeline:
            start = time.perf_counter()
            for future in [pipeline.submit(*example) for _ in range(12)]:
                future.result()
            rates.append(12 / (time.perf_counter() - start))
        print(f"| {in_flight} | {rates[-1]:.2f} | {rates[-1] / rates[0]:.2f} |", flush=True)


def large(folder: str) -> None:
    source, split, inputs, result = (Path(folder) / f"{name}.pt" for name in ("model", "split", "inputs", "result"))
    model = nn.Sequential(*(whole_path.Block(4096, 8192) for _ in range(30))).eval()
    x = torch.randn(16, 4096)
    expected = model(x)
    torchscript.script(model).save(source)
    torch.save((x,), inputs)
    del model
    devices = ["--device=sim:0=1GiB", "--device=cpu=1GiB", "--overflow=stream"]
    print(f"| on {source.stat().st_size / 1e9:.2f} GB | seconds | resident MiB |")
    for command in (
        ["split", source, "--inputs", inputs, *devices, "-o", split],
        ["run", split, "--inputs", inputs, "-o", result],
    ):
        seconds, mib = whole_path.measure("cleave", *command)
        print(f"| cleave {command[0]} | {seconds:.1f} | {mib:.0f} |", flush=True)
    torch.testing.assert_close(torch.load(result), expected, rtol=0, atol=0)
    for path in (source, split):
        path.unlink()


@torch.no_grad()
def main() -> None:
    commands: dict[str, Any] = {each.__name__: each for each in (fits, pretrained, speed, choice, sharing, large)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    commands[sys.argv[1]](*sys.argv[2:])


if __name__ == "__main__":
    main()
