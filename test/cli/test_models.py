"""Modules as PyTorch's own front ends write them. `cleave verify` compares each with its original."""

from typing import NamedTuple, Optional

import pytest
import torch
import torchscript
from torch import Tensor, nn


class Pair(NamedTuple):
    first: Tensor
    second: Optional[Tensor]  # noqa: UP045


@torchscript.script
class Box:
    def __init__(self, content: Tensor):
        self.content = content


@torchscript.interface
class Layer(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 64)


class Structured(TwoLayers):
    def forward(self, x: Tensor):
        box = Box(self.a(x))
        box.content = self.b(box.content) + box.content
        return Pair(box.content, None), box


class NoGrad(TwoLayers):
    def forward(self, x: Tensor):
        with torch.no_grad():
            y = self.b(self.a(x).relu())
        return y + x


class Forks(TwoLayers):
    def forward(self, x: Tensor):
        futures = [torchscript.fork(self.a, x), torchscript.fork(self.b, x)]
        return torchscript.wait(futures[0]) * torchscript.wait(futures[1])


class Interfaced(TwoLayers):
    b: Layer

    def forward(self, x: Tensor):
        return self.b.forward(self.a(x))


class ComparesDevices(TwoLayers):
    def forward(self, x: Tensor):
        y = self.a(x)
        assert y.device == self.b.weight.device
        return self.b(y.cpu()) + torch.ones(64, device=x.device)


class Recurrent(nn.Module):
    """Tracing writes the device of the initial state into the graph."""

    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(64, 64), nn.GRU(64, 64)

    def forward(self, x: Tensor):
        return self.gru(self.lstm(x)[0])[0]


class Packed(Recurrent):
    def forward(self, x: Tensor):
        packed = nn.utils.rnn.pack_padded_sequence(x, torch.tensor([3, 2]))
        return nn.utils.rnn.pad_packed_sequence(self.gru(self.lstm(packed)[0])[0])


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(64, 4, 32, batch_first=True)

    def forward(self, x: Tensor):
        y = self.encoder(x)
        return self.attention(y, y, y, need_weights=False)


def double(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output * 2


def hooked():
    module = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    module[0].register_forward_hook(double)
    return module


def quantized():
    module = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64))
    return torch.ao.quantization.quantize_dynamic(module, {"1"})


def training():
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(2), nn.Dropout(), nn.Linear(64, 64))


def save(module, form, example, path):
    scripted = torchscript.script(module) if form == "script" else torchscript.trace(module, example, check_trace=False)
    (torchscript.freeze(scripted) if form == "frozen" else scripted).save(path)


def check_split(cleave, shape, share):
    """Splits over three devices with a share of the peak each, and returns the plan."""
    peak = cleave("inspect", "model.pt", "--input", shape)["peak_bytes"]
    devices = [f"--device=sim:{index}={int(peak * share)}" for index in range(3)]
    plan = cleave("split", "model.pt", "--input", shape, *devices, "-o", "split.pt")
    measured = cleave("verify", "model.pt", "split.pt", "--input", shape)["devices"]
    assert sum(device["measured_peak_bytes"] > 0 for device in measured) >= 2
    assert all(device["measured_peak_bytes"] <= device["planned_peak_bytes"] for device in measured)
    return plan


@pytest.mark.parametrize(
    ("make", "form"),
    [
        *[(make, "script") for make in [Structured, NoGrad, Forks, Interfaced, ComparesDevices, Packed, Attends]],
        *[(Recurrent, form) for form in ["script", "trace", "frozen"]],
        (hooked, "script"),
        (quantized, "script"),
        (training, "script"),
    ],
)
def test_a_split_equals_its_original(cleave, tmp_path, make, form):
    torch.manual_seed(0)
    save(make().train(make is training), form, torch.randn(3, 2, 64), tmp_path / "model.pt")
    check_split(cleave, "3x2x64", 0.8)


@pytest.mark.parametrize("form", ["script", "trace", "frozen"])
def test_a_real_network_is_sized_from_shapes_and_planned_tightly(cleave, tmp_path, form):
    torchvision = pytest.importorskip("torchvision")
    save(torchvision.models.mobilenet_v3_small().eval(), form, torch.randn(1, 3, 64, 64), tmp_path / "model.pt")
    plan = check_split(cleave, "1x3x64x64", 0.6)
    assert plan["sizing"]["method"] == "shapes"


def test_a_layer_chosen_at_run_time_is_refused_with_the_reason(cleave, tmp_path):
    class Chooses(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)])

        def forward(self, x: Tensor):
            layer: Layer = self.layers[x.size(0) % 2]
            return layer.forward(x)

    torchscript.script(Chooses()).save(tmp_path / "model.pt")
    assert "indexes a ModuleList" in cleave.error("plan", "model.pt", "--input", "1x64", "--device", "cpu")
