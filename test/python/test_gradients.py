"""Gradients that a model takes inside forward, and those that its caller takes through a split."""

import copy

import pytest
import torch
import torch_cleave
import torchscript
from torch import Tensor, nn
from torch.testing import assert_close
from torch_cleave import sim

SIMS = ["sim:0", "sim:1"]
APART = {"hidden": "sim:0", "out": "sim:1"}


@pytest.fixture(autouse=True)
def with_gradients(clean_devices):
    with torch.enable_grad():
        yield


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(3, 64), nn.LayerNorm(64), nn.SiLU())
        self.out = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, positions: Tensor):
        positions = positions.detach().requires_grad_(True)
        energy = self.out(self.hidden(positions)).sum()
        slope = torch.autograd.grad([energy], [positions], allow_unused=True)[0]
        assert slope is not None
        return energy.detach(), -slope


class Curvature(Potential):
    def forward(self, positions: Tensor):
        positions = positions.detach().requires_grad_(True)
        energies = self.out(self.hidden(positions))
        start: list[Tensor | None] = [torch.ones_like(energies)]
        slope = torch.autograd.grad([energies], [positions], start, create_graph=True)[0]
        assert slope is not None
        return torch.autograd.grad([slope.square().sum()], [positions])


class Descent(Potential):
    def forward(self, positions: Tensor):
        positions = positions.clone().requires_grad_(True)
        for _ in range(3):
            self.out(self.hidden(positions)).sum().backward()
            with torch.no_grad():
                positions -= 0.1 * positions.grad
                positions.grad.zero_()
        return positions.detach(), self.hidden[0].weight.grad.clone()


@pytest.mark.parametrize("kind", [Potential, Curvature, Descent])
def test_a_gradient_inside_forward_crosses_stages_within_the_plan(kind):
    model, x = kind(), torch.randn(200, 3)
    before = [sim.allocated_bytes(index) for index in range(2)]
    split = torch_cleave.split(torchscript.script(copy.deepcopy(model)), x, devices=SIMS, pin=APART)
    for _ in range(3):
        assert_close(split(x), model(x), rtol=1e-4, atol=1e-4)
    for index, device in enumerate(torch_cleave.plan_of(split).devices[:2]):
        used = sim.peak_bytes(index) - before[index]
        assert used <= device["peak_bytes"] < 4 * used


def test_a_model_that_takes_gradients_is_verified_profiled_and_pipelined(cleave):
    model, x = Potential(), torch.randn(5, 3)
    scripted = torchscript.script(model)
    scripted.save(cleave.folder / "model.pt")
    devices = ["--device=sim:0", "--device=sim:1", "--pin=hidden=sim:0,out=sim:1"]
    assert cleave("verify", "model.pt", "--input=5x3", *devices)["largest_difference"] < 1e-5
    assert "aten::grad" in torch_cleave.profile(scripted, x, devices=SIMS).times["cpu"]
    with torch_cleave.Pipeline(torch_cleave.split(scripted, x, devices=SIMS, pin=APART)) as pipeline:
        assert_close(pipeline.submit(x).result(), model(x))
    ranks = ["--device=cpu", "--device=cpu@1", "--pin=hidden=cpu,out=cpu@1"]
    assert "autograd does not reach" in cleave.error("split", "model.pt", "--input=5x3", *ranks, "-o", "split.pt")


def test_a_copy_that_was_made_without_gradients_is_not_used_again_with_them():
    class Scaled(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                scale = x.abs().max()
            return x.sin() * scale

    x = torch.randn(4, requires_grad=True)
    split = torch_cleave.split(torchscript.script(Scaled()), x, devices=["sim:0"])
    for _ in range(3):
        assert_close(torch.autograd.grad(split(x).sum(), x), torch.autograd.grad(Scaled()(x).sum(), x))


class Attention(nn.Linear):
    def forward(self, x):
        query = super().forward(x)
        return (nn.functional.scaled_dot_product_attention(query, query, x),)


@pytest.mark.parametrize("kind", [Attention, nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell])
def test_a_simulated_device_gives_the_hosts_gradients(kind):
    host, x = kind(4, 4), torch.randn(3, 4)
    device = copy.deepcopy(host).to("sim:1")
    host(x)[0].sum().backward()
    device(x.to("sim:1"))[0].sum().backward()
    assert_close([each.grad.cpu() for each in device.parameters()], [each.grad for each in host.parameters()])
