"""Runs the steps of ./dev gpu, and gathers their figures in one JSON file."""

import argparse
import json
import os
import subprocess
import sys
import time
import xml.etree.ElementTree as xml
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gpu.isolation import STEP_SECONDS
from gpu.models import MODELS


def build(options: argparse.Namespace) -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0))
    done = subprocess.run(["ninja", "-C", options.build, f"-j{cores}", "cleave", "cleave_command", "torch_tests"])
    return {"passed": done.returncode == 0}


def tests(options: argparse.Namespace) -> dict[str, Any]:
    """Runs the C++ tests of the device. One that is skipped has shown nothing, so it counts as a failure."""
    report = options.build / "gpu-tests.xml"
    report.unlink(missing_ok=True)
    stop = time.strftime("%H:%M:%S", time.localtime(time.time() + STEP_SECONDS))
    command = ["ctest", "--test-dir", options.build, "-R", r"^Cuda\.", "--output-on-failure", "--stop-time", stop]
    done = subprocess.run([*command, "--output-junit", report], env=os.environ | {"CLEAVE_TEST_DEVICE": options.device})
    cases = xml.parse(report).iter("testcase") if report.exists() else iter([])
    passed = {case.attrib["name"]: case.attrib["status"] == "run" for case in cases}
    return {"passed": done.returncode == 0 and bool(passed) and all(passed.values()), "tests": passed}


def points(options: argparse.Namespace) -> dict[str, Any]:
    from gpu import points  # It imports torch_cleave, which has only now been built.

    return points.check(options.device)


def models(options: argparse.Namespace) -> dict[str, Any]:
    from gpu import splitting

    return splitting.check(options.model or list(MODELS), options.device, options.batch, options.reserve * 2**20)


def streaming(options: argparse.Namespace) -> dict[str, Any]:
    from gpu import streaming

    return streaming.check(options.device)


STEPS: dict[str, Callable[[argparse.Namespace], dict[str, Any]]] = {
    "build": build,
    "tests": tests,
    "points": points,
    "models": models,
    "streaming": streaming,
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev gpu", description="Checks Cleave on a GPU. See docs/gpu.md.")
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"{', '.join(STEPS)}; by default all")
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or sim:N to check this command itself")
    parser.add_argument("--json", type=Path, help="where the figures go; by default gpu.json in the build folder")
    parser.add_argument("--model", action="append", choices=MODELS, help="one for each model; by default all")
    parser.add_argument("--batch", type=int, default=2, help="the rows of each model's input")
    parser.add_argument("--reserve", type=int, default=64, help="the MiB of each cap that are for cuBLAS and cuDNN")
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [step for step in options.steps if step not in STEPS]:
        parser.error(f"there is no step {unknown[0]!r}; the steps are {', '.join(STEPS)}")
    kind, _, index = options.device.partition(":")
    if kind not in ("cuda", "sim") or not index.isdigit():
        parser.error(f"--device is {options.device!r}; give cuda:N or sim:N")
    if kind == "cuda" and int(index) >= torch.cuda.device_count():
        parser.error(
            f"torch {torch.__version__} sees no {options.device}\n"
            "  put a python3 with a CUDA build of torch first on PATH, or try the checks with --device sim:0"
        )
    if options.batch < 1 or options.reserve < 0:
        parser.error("--batch must be at least 1, and --reserve at least 0")
    return options


def main() -> int:
    options = parse_options()
    os.environ["CLEAVE_SIM_MODE"] = "cuda"
    path = options.json or options.build / "gpu.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    hardware = torch.cuda.get_device_name(options.device) if options.device.startswith("cuda") else "simulated"
    machine = {"device": options.device, "hardware": hardware, "torch": torch.__version__, "cores": os.cpu_count()}
    earlier = json.loads(path.read_text()) if path.exists() else {}
    results = earlier if earlier.get("machine") == machine else {"machine": machine}
    failed = []
    for name, step in STEPS.items():
        if options.steps and name not in ("build", *options.steps):
            continue
        print(f"\n== {name}", flush=True)
        start = time.monotonic()
        results[name] = step(options) | {"seconds": round(time.monotonic() - start, 1)}
        path.write_text(json.dumps(results, indent=2, allow_nan=False) + "\n")
        if not results[name]["passed"]:
            failed.append(name)
        if "build" in failed:
            break
    print(f"\nwrote {path}\n{'failed: ' + ', '.join(failed) if failed else 'all passed'} on {options.device}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
