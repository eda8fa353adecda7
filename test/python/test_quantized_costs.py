"""A layer with quantized or packed weights has the arithmetic of the same layer in floats."""

import pytest
import torch
import torch_cleave
import torchscript
from calls import Call
from torch import nn
from torch.ao.nn import quantized as nnq
from torch.ao.nn.intrinsic import quantized as nniq
from torch.ao.nn.quantized import dynamic as nnqd

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def time_of(model, example, **rates):
    device = {"device": "cpu", "flops": 1e30, "bandwidth": 1e30, **rates}
    return torch_cleave.plan(torchscript.trace(model, example), example, devices=[device]).objective["value"]


def flops_of(model, *example):
    return time_of(model, example, flops=1)


def quantize(x):
    return torch.quantize_per_tensor(x, 0.1, 0, torch.quint8)


STATIC = {
    "linear": (nn.Linear, nnq.Linear, (24, 16), (3, 5, 24)),
    "linear_relu": (nn.Linear, nniq.LinearReLU, (24, 16), (5, 24)),
    "conv1d": (nn.Conv1d, nnq.Conv1d, (4, 6, 3), (2, 4, 20)),
    "conv2d in groups": (nn.Conv2d, nnq.Conv2d, (4, 6, 3, 2, 1, 1, 2), (2, 4, 9, 9)),
    "conv2d_relu": (nn.Conv2d, nniq.ConvReLU2d, (4, 6, 3), (2, 4, 9, 9)),
    "conv3d": (nn.Conv3d, nnq.Conv3d, (4, 6, 3), (2, 4, 5, 5, 5)),
    "conv_transpose2d": (nn.ConvTranspose2d, nnq.ConvTranspose2d, (4, 6, 3, 2), (2, 4, 9, 9)),
}


@pytest.mark.parametrize("name", STATIC)
def test_a_static_layer_has_the_flops_of_the_float_one(name):
    plain, quantized, sizes, shape = STATIC[name]
    model, x = nn.Sequential(Call(quantize), quantized(*sizes), Call(torch.dequantize)), torch.rand(shape)
    assert flops_of(model, x) == pytest.approx(flops_of(plain(*sizes), x), rel=1e-3)


STACKED = {"num_layers": 3, "bidirectional": True}
DYNAMIC = {
    "linear": (lambda: nn.Linear(24, 16), (3, 5, 24)),
    "lstm": (lambda: nn.LSTM(240, 160), (7, 2, 240)),
    "stacked lstm": (lambda: nn.LSTM(240, 160, batch_first=True, **STACKED), (7, 2, 240)),
    "stacked gru": (lambda: nn.GRU(240, 160, **STACKED), (7, 2, 240)),
    "lstm cell": (lambda: nn.LSTMCell(24, 16), (5, 24)),
    "gru cell": (lambda: nn.GRUCell(24, 16), (5, 24)),
    "rnn cell": (lambda: nn.RNNCell(24, 16), (5, 24)),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_a_dynamic_layer_has_the_flops_of_the_float_one(name):
    make, shape = DYNAMIC[name]
    plain, x = nn.Sequential(make()).eval(), torch.rand(shape)
    quantized = torch.ao.quantization.quantize_dynamic(plain)
    assert "quantized" in type(quantized[0]).__module__
    assert flops_of(quantized, x) == pytest.approx(flops_of(plain, x), rel=0.01)  # A float LSTM counts its biases too.


def test_a_product_of_plain_integer_tensors_has_two_flops_for_each_term():
    weight = torch.ones(16, 32, dtype=torch.int8)
    expected = pytest.approx(2 * 24 * 32 * 16, rel=1e-3)
    assert flops_of(Call(torch._int_mm), torch.ones(24, 32, dtype=torch.int8), weight.t()) == expected
    assert flops_of(Call(torch._weight_int8pack_mm), torch.ones(24, 32), weight, torch.ones(16)) == expected


def test_a_product_with_one_row_takes_the_time_to_read_its_packed_weights():
    weights, result = 512 * 256 + 256 * 4, 256 * 4
    time = time_of(nnqd.Linear(512, 256), (torch.ones(1, 512),), bandwidth=1)
    assert time == pytest.approx(weights + result, rel=0.02)
