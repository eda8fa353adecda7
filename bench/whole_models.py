"""Times whole fused models on the host, beside plain TorchScript, ONNX Runtime, OpenVINO and torch.compile.

usage: ./dev exec python bench/whole_models.py FOLDER [NAME...] [--batches 1 8] [--threads 1 2]

It needs `pip install onnx onnxscript onnxruntime openvino`, and keeps the models' ONNX files in FOLDER.
All run in float32. The candidates take turns, and each ratio is the median of the turns.
"""

import argparse
import os
import statistics
import subprocess
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

# OpenMP's idle threads would otherwise spin for 200 ms, on a core that the next candidate needs.
os.environ.setdefault("KMP_BLOCKTIME", "20")

import torch
import torch._inductor.config
import torch_cleave
import torchscript
from make_models import ZOO, Subject, Traceable, make_classifier
from timing import median_ratio, turns_of
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

MODELS = {name: make for name, make in ZOO.items() if name != "ssdlite"}  # That one cannot be traced.
MODELS["convnext_tiny"] = partial(make_classifier, "convnext_tiny")
PEERS = ("TorchScript", "ONNX Runtime", "OpenVINO", "torch.compile")
Call = Callable[[], Any]


def at_batch(name: str, subject: Subject, batch: int) -> tuple[Tensor, ...]:
    dims = (0, 1) if name == "dlrm" else (0,) * len(subject.example)
    pairs = zip(subject.example, dims, strict=True)
    return tuple(torch.cat([tensor.narrow(dim, 0, 1)] * batch, dim) for tensor, dim in pairs)


def count_operations(model: torch.nn.Module, inputs: tuple[Tensor, ...]) -> int:
    """The counter does not see into fused attention and oneDNN's LSTM, so those are turned off."""
    counter = FlopCounterMode(display=False)
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False), counter:
        model(*inputs)
    return int(counter.get_total_flops())


def onnx_file(path: Path, model: torch.nn.Module, inputs: tuple[Tensor, ...]) -> Path:
    if not path.exists():
        with torch.enable_grad():  # Without gradients, attention layers take a path that ONNX lacks.
            # The older exporter is quicker, but lacks an operator that transformers uses.
            torch.onnx.export(model, inputs, path, dynamo=isinstance(model, Traceable), verbose=False)
    return path


def onnx_runtime_call(path: Path, inputs: tuple[Tensor, ...], threads: int) -> Call:
    import onnxruntime  # After torch, which may need a newer C++ library than this would load.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Between calls only.
    session = onnxruntime.InferenceSession(path, options)
    feed = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def openvino_call(path: Path, inputs: tuple[Tensor, ...], threads: int) -> Call:
    import openvino  # As above.

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    settings["ENABLE_CPU_PINNING"] = False  # It would pin the calling thread, for the other candidates too.
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    arrays = [tensor.numpy() for tensor in inputs]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def measure(calls: list[Call]) -> tuple[float, list[float]]:
    """The first call's seconds, and its speed over each of the others'. All must give the second's result."""
    expected = calls[1]()
    for call in calls:
        torch.testing.assert_close(torch.as_tensor(call()), expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
    own, *others = turns_of(calls, turns=5, turn_seconds=0.08, warm_ups=2, pause=0.025)
    return statistics.median(own), [median_ratio(other, own) for other in others]


def run_model(name: str, arguments: argparse.Namespace, peak: float) -> list[list[float]]:
    """Prints a row for each batch and number of threads, and returns the rows' ratios."""
    torch.manual_seed(0)
    subject = MODELS[name]()
    model = subject.model.eval()
    rows = []
    for batch in arguments.batches:
        inputs = at_batch(name, subject, batch)
        try:
            path = onnx_file(arguments.folder / f"{name}.{batch}.onnx", model, inputs)
        except torch.onnx.OnnxExporterError:
            print(f"{name} at batch {batch} is left out, as torch cannot export it to ONNX", flush=True)
            continue
        operations = count_operations(model, inputs)
        plain = torchscript.trace(model, inputs, check_trace=False)
        fused = torch_cleave.fuse(plain, inputs)
        for threads in arguments.threads:
            torch.set_num_threads(threads)
            torch.compiler.reset()
            compiled = torch.compile(model, dynamic=False)
            runtimes = [make(path, inputs, threads) for make in (onnx_runtime_call, openvino_call)]
            seconds, ratios = measure(
                [partial(fused, *inputs), partial(plain, *inputs), *runtimes, partial(compiled, *inputs)]
            )
            rows.append([*ratios, min(ratios)])
            cells = [name, batch, threads, f"{seconds * 1e3:.3g}", f"{operations / seconds / threads / peak:.0%}"]
            print("|", " | ".join(map(str, [*cells, *(f"{ratio:.2f}" for ratio in rows[-1])])), "|", flush=True)
    return rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", choices=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    torch._inductor.config.freezing = True
    torch._inductor.config.cpp_wrapper = True  # Its calls then cost no Python, and it compiles sooner.
    peak = float(subprocess.run(["peak_bench"], capture_output=True, check=True).stdout)
    print(f"one core's peak: {peak / 1e9:.0f} GFLOP/s")
    print("| model | batch | threads | ms | share of the peak |", " | ".join(PEERS), "| the fastest |")
    rows = [row for name in arguments.names or MODELS for row in run_model(name, arguments, peak)]
    for peer, ratios in zip([*PEERS, "the fastest"], zip(*rows, strict=True), strict=True):
        print(f"over {peer}: {statistics.geometric_mean(ratios):.2f} in geometric mean, at least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
