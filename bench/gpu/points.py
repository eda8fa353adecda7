"""The step `points`: checks each thing that a plan assumes of CUDA, in a process of its own."""

import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import large_models
import torch
import torch_cleave
import torchscript
from calls import Call
from torch import Tensor, nn
from torch.testing import assert_close

from gpu.allocator import Allocator
from gpu.isolation import STEP_SECONDS, run_isolated
from gpu.splitting import MIB, cause_of

Figures = dict[str, Any]


class CannotCheck(Exception):
    """This machine lacks what the point needs."""


def require_cuda(device: str, count: int = 1) -> None:
    if not device.startswith("cuda") or torch.cuda.device_count() < count:
        raise CannotCheck("it needs a real GPU" if count == 1 else f"it needs {count} real GPUs")


def neighbour_of(device: str) -> str:
    kind, index = device.split(":")
    if kind == "cuda":
        require_cuda(device, 2)
    return f"{kind}:{0 if int(index) else 1}"


def load_libraries(device: str) -> None:
    """cuBLAS takes its workspace at the first product, and keeps it. That is what the reserve is for."""
    x = torch.ones(8, 8, 8, 8, device=device)
    (nn.functional.conv2d(x, x).sum() + nn.functional.linear(x, x[0, 0], x[0, 0, 0]).sum()).item()


def run_within_plan(
    device: str,
    model: Any,
    example: tuple[Tensor, ...],
    expected: Any,
    room: int | None = None,
    **config: Any,
) -> Figures:
    """Caps the allocator at what it holds already, plus the plan's peak, and calls the split."""
    load_libraries(device)
    allocator = Allocator(device)
    before = allocator.start_over()
    card: torch_cleave.Device = {"device": device, "memory": "4GiB", "segments": True}
    if room is not None:
        card.update({"memory": room, "reserve": 0})
    plan = torch_cleave.plan(model, example, devices=[card, "cpu"], **config)
    planned = plan.devices[0]
    allocator.set_cap(before[1] + planned["peak_bytes"])
    split = torch_cleave.apply(model, plan)
    for _ in range(3):
        assert_close(split(*example), expected, rtol=1e-3, atol=1e-3)
    allocated, reserved = (after - earlier for after, earlier in zip(allocator.peaks(), before, strict=True))
    assert allocated > 0, "nothing ran on the device"
    return {"planned_bytes": planned["peak_bytes"], "allocated_bytes": allocated, "reserved_bytes": reserved}


def run_traced(device: str, model: nn.Module, *example: Tensor, **config: Any) -> Figures:
    return run_within_plan(device, torchscript.trace(model, example), example, model(*example), **config)


def card_size(device: str) -> Figures:
    """What a plan may use of the size on the card's box is really free, once the libraries are loaded."""
    require_cuda(device)
    load_libraries(device)
    free, total = torch.cuda.mem_get_info(device)
    step = 2**31 if total < 12 * 2**30 else 2**32
    nominal = math.ceil(total / step) * step
    relu = torchscript.script(nn.ReLU())
    usable = nominal - torch_cleave.plan(relu, torch.ones(1), devices=[f"{device}={nominal}"]).devices[0]["reserve"]
    assert usable <= free, f"a plan may use {usable} bytes, and {free} are free"
    return {"nominal_bytes": nominal, "reported_bytes": total, "free_bytes": free, "usable_bytes": usable}


def segments(device: str) -> Figures:
    layers = (nn.Linear(1448, 1448) for _ in range(12))  # Two of these weights fill 16 MiB of a segment's 20.
    return run_traced(device, nn.Sequential(*layers), torch.randn(200, 1448))


def missing_kernels(device: str) -> Figures:
    model = Call(lambda x: (torch.histogram(x.relu(), 4)[0], x.long() @ x.long().t(), x @ x))
    return run_traced(device, model, torch.randn(64, 64) * 5)


def cudnn_operator(device: str) -> Figures:
    require_cuda(device)
    x, weight = torch.randn(8, 16, 64, 64), torch.randn(32, 16, 3, 3)
    model = torchscript.script(nn.Module())
    model.define(
        "def forward(self, x, w):\n  return torch.cudnn_convolution_relu(x, w, None, [1, 1], [0, 0], [1, 1], 1)"
    )
    return run_within_plan(device, model, (x, weight), torch.conv2d(x, weight).relu())


def recurrent_weights(device: str) -> Figures:
    return run_traced(device, nn.LSTM(1024, 1024, 2), torch.randn(4, 1, 1024))


def unfused_attention(device: str, dtype: torch.dtype, heads: int) -> Figures:
    model = Call(lambda q, k: nn.functional.scaled_dot_product_attention(q, k, k, enable_gqa=heads < 8))
    return run_traced(
        device, model, torch.randn(1, 8, 1024, 32, dtype=dtype), torch.randn(1, heads, 1024, 32, dtype=dtype)
    )


def strided_copy(device: str) -> Figures:
    model = Call(lambda x: x.relu().expand(32, -1, -1).sum(0))
    return run_traced(device, model, torch.randn(1024, 1024), pin={"": device, "aten::sum": "cpu"})


def cuts(device: str) -> Figures:
    """A U-Net in tiles, and causal attention in chunks, each in a part of its activations."""
    figures: Figures = {}
    for name, model, x in (
        ("tiles", large_models.UNet(16, 2), torch.randn(1, 3, 1024, 256)),
        ("attention", large_models.transformer(256, 8, 1, fused=True, causal=True), torch.randn(8, 1024, 256)),
    ):
        traced = torchscript.trace(model, x[:, :, :16] if name == "tiles" else x[:, :16])
        whole = torch_cleave.plan(traced, x, devices=[{"device": device, "memory": "4GiB", "segments": True}])
        room = whole.devices[0]["peak_bytes"] * 2 // 3
        own = run_within_plan(device, traced, (x,), model(x), room, overflow="stream")
        figures |= {f"{name}_{key}": value for key, value in own.items() if key != "allocated_bytes"}
    return figures


def early_send(device: str) -> Figures:
    """Two devices work at once on the two branches that follow one tensor."""
    other, size = neighbour_of(device), 8192 if device.startswith("cuda") else 256

    def branches(x: Tensor) -> Tensor:
        first = second = x.relu()
        for _ in range(8):
            first = torch.matmul(first, first).tanh()
        for _ in range(8):
            second = torch.mm(second, second).sigmoid()
        return first.sum() + second.mean()

    x = torch.randn(size, size) / size
    model = torchscript.trace(Call(branches), x[:8, :8])
    second_branch = [f"aten::{op}" + f"#{n}" * (n > 1) for op in ("mm", "sigmoid") for n in range(1, 9)]
    figures, results = {}, []
    for name, target in {"one_device_seconds": device, "two_devices_seconds": other}.items():
        pin = {"": device} | dict.fromkeys([*second_branch, "aten::mean"], target)
        split = torch_cleave.split(model, x.to(device), devices=[device, other], pin=pin)
        inputs = x.to(device)
        for _ in range(4):
            start = time.perf_counter()
            results.append(split(inputs).item())
            figures[name] = time.perf_counter() - start
    kinds = [node.kind() for node in split.inlined_graph.nodes()]
    assert "aten::to" in kinds[kinds.index("aten::relu") : kinds.index("aten::matmul")], "the copy is started late"
    assert_close(results[-1], results[0], rtol=1e-3, atol=1e-3)
    if device.startswith("cuda"):  # Simulated devices share the host's cores.
        assert figures["two_devices_seconds"] < 0.75 * figures["one_device_seconds"], f"they do not overlap: {figures}"
    return figures


def fatal_error(device: str) -> Figures:
    ids = torch.tensor([1])
    pipeline = torch_cleave.Pipeline(torch_cleave.split(torchscript.script(nn.Embedding(4, 4)), ids, devices=[device]))
    pipeline.submit(ids).result()
    error = pipeline.submit(ids * 9).exception()
    pipeline.cancel()
    assert isinstance(error, torch_cleave.Error) and "failed for good" in str(error), f"the request got {error!r}"
    return {}


ON_RANKS = """
import sys, torch, torch_cleave
with torch_cleave.Pipeline("split.pt", backend=sys.argv[1]) as pipeline:
    if pipeline.rank == 0:
        x, expected = torch.load("call.pt")
        for future in [pipeline.submit(x) for _ in range(20)]:
            torch.testing.assert_close(future.result(), expected, rtol=1e-3, atol=1e-3)
"""


def ranks(device: str) -> Figures:
    """Tensors go both ways between two ranks, whose devices are not those of their LOCAL_RANK."""
    first, second = sorted([device, neighbour_of(device)], reverse=True)
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), torch.randn(64, 256)
    devices: list[torch_cleave.Device] = [{"device": first, "name": "a"}, {"device": second, "name": "b", "rank": 1}]
    module = torchscript.script(model)
    plan = torch_cleave.plan(module, x, devices=devices, pin=dict(zip("0123", "abab", strict=True)))
    backend = "nccl" if device.startswith("cuda") else "gloo"
    with tempfile.TemporaryDirectory() as folder:
        torch_cleave.save(module, Path(folder) / "split.pt", plan)
        torch.save((x, model(x)), Path(folder) / "call.pt")
        (Path(folder) / "submit.py").write_text(ON_RANKS)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "submit.py", backend]
        loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        done = subprocess.run(torchrun, cwd=folder, env=loopback, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return {"backend": backend}


POINTS: dict[str, Callable[[str], Figures]] = {
    "card size": card_size,
    "segments": segments,
    "missing kernels": missing_kernels,
    "cuDNN operator": cudnn_operator,
    "recurrent weights": recurrent_weights,
    "float64 attention": partial(unfused_attention, dtype=torch.float64, heads=8),
    "grouped attention": partial(unfused_attention, dtype=torch.float32, heads=2),
    "strided copy": strided_copy,
    "cuts": cuts,
    "early send": early_send,
    "fatal error": fatal_error,
    "ranks": ranks,
}


@torch.no_grad()
def check_point(name: str, device: str) -> Figures:
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    Allocator(device)  # It loads the simulated devices, if this is one.
    return POINTS[name](device)


def check(device: str) -> Figures:
    deadline = time.monotonic() + STEP_SECONDS
    results: dict[str, Figures] = {}
    for name in POINTS:
        try:
            results[name] = figures = run_isolated(deadline, check_point, name, device)
            shown = (
                f"{key.removesuffix('_bytes')} {value / MIB:.1f} MiB" if key.endswith("_bytes") else f"{key} {value:.4}"
                for key, value in figures.items()
            )
            print(f"{name:20}ok  {', '.join(shown)}", flush=True)
        except CannotCheck as reason:
            results[name] = {"not_checked": str(reason)}
            print(f"{name:20}not checked: {reason}", flush=True)
        except Exception as error:  # The other points still have something to tell.
            results[name] = {"fault": cause_of(error), "error": str(error.__cause__ or error)}
            print(f"{name:20}FAILED: {cause_of(error)}", flush=True)
    return {"passed": not any("fault" in each for each in results.values()), "points": results}
