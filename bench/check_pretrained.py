"""Split pretrained distilgpt2 and bert-base-uncased over capped simulated devices, and compare them with eager mode.

usage: ./dev exec python bench/check_pretrained.py

Downloads both models from huggingface.co.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch_cleave
import torch_cleave.sim
import torchscript
import transformers
from torch import Tensor, nn

LENGTH = 32
DEVICES = 3
PROMPT = "The model did not fit on one device, so the engineers"


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Any:
        return self.model(input_ids=tokens).logits


def split_capped(model: nn.Module, tokens: Tensor) -> torch.jit.ScriptModule:
    """Caps each device at 60% of the peak on one."""
    traced = torchscript.trace(model, tokens, check_trace=False)
    cap = int(0.6 * torch_cleave.plan(traced, tokens, devices=["cpu"]).devices[0]["peak_bytes"])
    for index in range(DEVICES):
        torch_cleave.sim.set_memory(index, cap)
    split = torch_cleave.split(traced, tokens, devices=[f"sim:{index}={cap}" for index in range(DEVICES)])
    print(torch_cleave.plan_of(split))
    return split


def greedy(model: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    while tokens.size(1) < LENGTH:
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], dim=1)
    return tokens


def check(name: str, kind: Any, generates: bool) -> None:
    print(f"\n{name}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = Logits(kind.from_pretrained(name, use_cache=False)).eval()
    split = split_capped(model, torch.randint(1000, (1, LENGTH)))
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    for _ in range(3):
        torch.testing.assert_close(split(prompt), model(prompt), rtol=1e-4, atol=1e-4)
    print(f"largest difference in logits: {(split(prompt) - model(prompt)).abs().max():.1g}")
    if generates:
        tokens = greedy(split, prompt)
        torch.testing.assert_close(tokens, greedy(model, prompt))
        print(f"the same {LENGTH - prompt.size(1)} greedy tokens: {tokenizer.decode(tokens[0])!r}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with torch.no_grad():
        check("distilbert/distilgpt2", transformers.AutoModelForCausalLM, generates=True)
        check("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM, generates=False)
