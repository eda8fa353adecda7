"""Chains of small operators, as real models have them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Chain(nn.Module):
    """In a shape, -1 is the dimension that grows with the size."""

    def __init__(self, function: Callable[..., Any], *shapes: tuple[int, ...], dtype: torch.dtype = torch.float32):
        super().__init__()
        self.function, self.shapes, self.dtype = function, shapes, dtype

    def forward(self, *tensors: Tensor) -> Any:
        return self.function(*tensors)

    def inputs(self, size: int) -> tuple[Tensor, ...]:
        count = max(1, size // self.dtype.itemsize // -math.prod(self.shapes[0]))
        shapes = [[count if each == -1 else each for each in shape] for shape in self.shapes]
        return tuple(torch.randn(shape).to(self.dtype) for shape in shapes)


def gpt2_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def lstm_cell(i: Tensor, f: Tensor, g: Tensor, o: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


def smooth_l1(x: Tensor, y: Tensor) -> Tensor:
    distance = (x - y).abs()
    return torch.where(distance < 1, 0.5 * distance * distance, distance - 0.5)


def residual_norm(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x + y, (768,), weight, bias)


TOKENS, IMAGES, HEADS = (-1, 768), (-1, 64, 28, 28), (-1, 8, 32, 64)
CHAINS = {
    "GPT-2's gelu": Chain(gpt2_gelu, TOKENS),
    "bias, gelu": Chain(lambda x, bias: F.gelu(x + bias), TOKENS, (768,)),
    "CLIP's quick gelu": Chain(lambda x: x * torch.sigmoid(1.702 * x), TOKENS),
    "Llama's gate": Chain(lambda gate, up: F.silu(gate) * up, TOKENS, TOKENS),
    "Llama's gate, bfloat16": Chain(lambda gate, up: F.silu(gate) * up, TOKENS, TOKENS, dtype=torch.bfloat16),
    "rotary embedding": Chain(lambda q, turned, cos, sin: q * cos + turned * sin, HEADS, HEADS, (32, 64), (32, 64)),
    "RMS norm's scaling": Chain(lambda x, scale, weight: weight * (x * scale), TOKENS, (-1, 1), (768,)),
    "Gemma's soft cap": Chain(lambda scores: torch.tanh(scores / 50.0) * 50.0, TOKENS),
    "frozen norm, residual, relu": Chain(
        lambda x, scale, shift, skip: torch.relu(x * scale + shift + skip), IMAGES, (64, 1, 1), (64, 1, 1), IMAGES
    ),
    "hard swish": Chain(lambda x: x * torch.clamp(x + 3, 0, 6) / 6, IMAGES),
    "smooth L1 loss": Chain(smooth_l1, TOKENS, TOKENS),
    "safe distance": Chain(lambda x, y: torch.where(x > 0, torch.sqrt(x * x + y * y), y), TOKENS, TOKENS),
    "LSTM cell": Chain(lstm_cell, *[TOKENS] * 5),
    "residual, layer norm": Chain(residual_norm, TOKENS, TOKENS, (768,), (768,)),
    "layer norm's gate": Chain(
        lambda x, w, b: x * torch.sigmoid(F.layer_norm(x, (768,), w, b)), TOKENS, (768,), (768,)
    ),
    "group norm, swish": Chain(lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), IMAGES, (64,), (64,)),
}
