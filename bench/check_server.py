"""Loads the example server with Triton's own client, checks every answer, and follows the server's memory.

usage: check_server.py [REQUESTS]

It needs `pip install tritonclient[http]`. The server listens on the loopback interface.
"""

import itertools
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch_cleave
import torchscript
import tritonclient.http as triton
from torch import nn

CLIENTS, WIDTH = 64, 32


def resident_mib(process: int) -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


@torch.no_grad()
def run_client(address: str, model: nn.Module, numbers: Iterator[int], total: int, process: int) -> int:
    """Returns how many of its answers were right. Each request has inputs of its own, and every eighth is in JSON."""
    client, right = triton.InferenceServerClient(address), 0
    while (number := next(numbers)) < total:
        x = np.random.default_rng(number).standard_normal((1 + number % 4, WIDTH), dtype=np.float32)
        given = triton.InferInput("input", list(x.shape), "FP32")
        given.set_data_from_numpy(x, binary_data=number % 8 > 0)
        wanted = triton.InferRequestedOutput("output__0", binary_data=number % 8 > 0)
        answer = client.infer("model", [given], outputs=[wanted], request_id=str(number))
        is_equal = np.allclose(answer.as_numpy("output__0"), model(torch.from_numpy(x)).numpy(), atol=1e-5)
        right += is_equal and answer.get_response()["id"] == str(number)
        if (number + 1) % (total // 10) == 0:
            print(f"after {number + 1} requests: {resident_mib(process):.1f} MiB", flush=True)
    client.close()
    return right


def main() -> int:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    total = int(sys.argv[1]) if sys.argv[1:] else 100_000
    model = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH)).eval()
    module, hosts = torchscript.script(model), [{"device": "cpu", "name": name} for name in "ab"]
    plan = torch_cleave.plan(module, torch.ones(4, WIDTH), devices=hosts, pin={"0": "a", "2": "b"})
    with tempfile.TemporaryDirectory() as folder:
        torch_cleave.save(module, f"{folder}/split.pt", plan)
        command = ["serve", f"{folder}/split.pt", f"--input=FP32:-1x{WIDTH}", "--port=0"]
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            try:
                assert server.stdout is not None
                address, numbers, start = server.stdout.readline().split()[-1], itertools.count(), time.perf_counter()
                right = sum(pool.map(lambda _: run_client(address, model, numbers, total, server.pid), range(CLIENTS)))
            finally:
                server.terminate()
    print(f"{right} of {total} answers are right, in {time.perf_counter() - start:.0f} s")
    return 0 if right == total and server.returncode == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
