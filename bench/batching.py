"""Times a pipeline's batches, and the example server's sequences of tokens. transformers downloads the models.

usage: ./dev exec python bench/batching.py requests   64 clients with single requests, beside whole batches of 16
       ./dev exec python bench/batching.py sequences  SmolLM2 on two one-core stages: four sequences, beside one
"""

import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch_cleave
import torchscript
import transformers
from generation import GREEDY, SMOL, STORY, load
from timing import median_ratio, turns_of
from torch import Tensor, nn

BATCH, SEQUENCES, TOKENS = 16, 4, 64
CORES = [{"device": "cpu", "name": f"core{core}", "cores": [core]} for core in sorted(os.sched_getaffinity(0))[:2]]


class MiniLm(nn.Module):
    """Sentence embeddings, as sentence-transformers makes them."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask.unsqueeze(-1)
        return nn.functional.normalize((states * mask).sum(1) / mask.sum(1))


def time_requests(path: Path) -> None:
    mlp = nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(1024, 1024), nn.ReLU())))
    tokens = torch.ones(BATCH, 32, dtype=torch.long)
    models = [("MLP", mlp, (torch.randn(BATCH, 1024),), 0.5), ("MiniLM", MiniLm(), (tokens, tokens.clone()), 3)]
    print("| model | stages | rows a second | without batching | over whole batches | mean batch | lone latency |")
    for name, model, example, seconds in models:
        traced = torchscript.trace(model.eval(), example, check_trace=False)
        for devices in (CORES[:1], CORES):
            plan = torch_cleave.plan(traced, example, devices=devices, objective="throughput")
            torch_cleave.save(traced, path, plan)
            output = subprocess.run(["batching_bench", path, str(seconds)], stdout=subprocess.PIPE, check=True).stdout
            ratio, batch, speed, unbatched, latency = map(float, output.split())
            cells = f"{speed:.0f} | {unbatched:.0f} | {ratio:.2f} | {batch:.1f} | {latency:.3f}"
            print(f"| {name} | {len(plan.stages)} | {cells} |", flush=True)


def generate(address: str, prompt: list[int]) -> list[int]:
    connection = http.client.HTTPConnection(address)
    connection.request("POST", "/v2/models/model/generate", json.dumps({"input_ids": prompt, "max_tokens": TOKENS}))
    tokens: list[int] = json.loads(connection.getresponse().read())["output_ids"]
    connection.close()
    return tokens


def time_sequences(path: Path) -> None:
    model = load("AutoModelForCausalLM", SMOL)
    story = transformers.AutoTokenizer.from_pretrained(SMOL)(STORY).input_ids
    prompts = [story[first : first + 8] for first in range(SEQUENCES)]
    lengths = {"max_new_tokens": TOKENS, "eos_token_id": None}
    expected = [model.generate(torch.tensor([each]), **lengths, **GREEDY)[0, len(each) :].tolist() for each in prompts]
    model = torch_cleave.dispatch(model, max_length=128, devices=CORES, objective="throughput", in_flight=SEQUENCES)
    torch_cleave.save(model, path)
    command = ["serve", str(path), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(SEQUENCES) as pool:
        try:
            assert server.stdout is not None
            address = server.stdout.readline().split()[-1]

            def run(count: int) -> None:
                assert list(pool.map(lambda prompt: generate(address, prompt), prompts[:count])) == expected[:count]

            one, four = turns_of([lambda: run(1), lambda: run(SEQUENCES)], turns=5, turn_seconds=0, warm_ups=1)
        finally:
            server.terminate()
    speeds = TOKENS / statistics.median(one), SEQUENCES * TOKENS / statistics.median(four)
    print(f"tokens a second: {speeds[0]:.1f} for one sequence, and {speeds[1]:.1f} for {SEQUENCES}")
    print(f"that is {SEQUENCES * median_ratio(one, four):.2f} times as many, and all tokens are eager mode's")


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        match sys.argv[1:]:
            case ["requests"]:
                time_requests(Path(folder) / "split.pt")
            case ["sequences"]:
                time_sequences(Path(folder) / "decoder.pt")
            case _:
                sys.exit(__doc__)


if __name__ == "__main__":
    main()
