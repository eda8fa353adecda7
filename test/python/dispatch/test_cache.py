"""A cache that stays on its devices, for a module that hands its state back. The oracle is the unsplit module."""

import json

import pytest
import torch
import torch_cleave
import torch_cleave.sim
import torchscript
from torch import Tensor, nn
from torch.testing import assert_close

PINS = {"devices": ["sim:0", "sim:1"], "pin": {"layers.0": "sim:0", "layers.1": "sim:1"}}
ROW = 64 * 4  # Bytes.


class Layer(nn.Linear):
    def forward(self, x: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
        seen = torch.cat([seen, nn.functional.linear(x, self.weight, self.bias)])
        return seen.mean(0, keepdim=True).tanh(), seen


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer(64, 64) for _ in range(2))

    def forward(self, state: list[Tensor], x: Tensor) -> tuple[Tensor, list[Tensor]]:
        new = []
        for at, layer in enumerate(self.layers):
            x, seen = layer(x, state[at])
            new.append(seen)
        return x, new


def example(rows):
    return [torch.randn(rows, 64), torch.randn(rows, 64)], torch.randn(1, 64)


def assert_follows(module, model, steps):
    """Returns the last state."""
    own, expected = example(0)[0], example(0)[0]
    for x in torch.randn(steps, 1, 64):
        (found, own), (wanted, expected) = module(own, x), model(expected, x)
        assert_close(found, wanted)
    assert_close(own, expected, check_device=False)
    return own


@pytest.mark.parametrize("make", [torchscript.script, lambda model: model], ids=["script", "export"])
def test_the_cache_stays_beside_its_layers_and_within_the_plan(make, tmp_path):
    model = Remembers().eval()
    plan = torch_cleave.plan(make(model), example(99), cache={"state": 1}, **PINS)
    assert [device["cache_bytes"] for device in plan.devices] == [100 * ROW] * 2
    assert sum(transfer["bytes"] for transfer in plan.transfers) == 3 * ROW  # x goes in, across, and out.
    torch_cleave.save(make(model), tmp_path / "split.pt", plan)
    state = assert_follows(torch_cleave.load(tmp_path / "split.pt"), model, 100)
    assert [str(each.device) for each in state] == ["sim:0", "sim:1"]
    for index, device in enumerate(plan.devices):
        assert 0.95 * device["peak_bytes"] < torch_cleave.sim.peak_bytes(index) <= device["peak_bytes"]


def test_each_request_in_flight_has_room_for_its_cache_and_an_edit_keeps_it():
    model = torchscript.script(Remembers())
    plan = torch_cleave.plan(model, example(99), cache={"state": 1}, in_flight=3, **PINS)
    moved = torch_cleave.revise(model, plan.moved({"layers.1": "sim:0"}))
    assert moved.devices[0]["cache_bytes"] == 2 * 3 * 100 * ROW
    assert [each["device"] for each in json.loads(moved.to_json())["cache_tensors"]] == ["sim:0"] * 2
    assert "% cache 150.0 KiB" in str(moved)


def test_a_result_that_is_also_the_state_reaches_the_caller_too():
    class Cell(nn.Linear):
        def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
            h = nn.functional.linear(x + h, self.weight).tanh()
            return h, h

    model, x = Cell(4, 4), torch.randn(4)
    result, state = torch_cleave.split(model, (x, x), cache={"h": 1}, devices=["sim:0"])(x, x)
    assert (result.device.type, state.device.type) == ("cpu", "sim")
    assert_close((result, state.cpu()), model(x, x))


def test_the_more_frequent_method_gets_the_quick_device():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(256, 256), nn.Linear(256, 256)

        def forward(self, x):
            return self.a(x)

        def other(self, x):
            return self.b(x)

    x = torch.ones(8, 256)
    devices = [{"device": "sim:0", "memory": "300KiB", "flops": 1e12}, {"device": "sim:1", "flops": 1e9}]
    for method, module in [("forward", "a"), ("other", "b")]:
        split = torch_cleave.split(Two(), x, methods={"other": x}, devices=devices, frequency={method: 100})
        assert str(getattr(split, module).weight.device) == "sim:0"


def test_dispatch_keeps_the_cache_of_any_module_on_the_devices():
    model = Remembers().eval()
    dispatched = torch_cleave.dispatch(model, example(9), cache={"state": 1}, **PINS)
    assert [str(each.device) for each in assert_follows(dispatched, model, 12)] == ["sim:0", "sim:1"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cache": {"past": 1}}, "'past', which is no argument of forward"),
        ({"cache": {"state": 2}}, "returns state at position 2"),
        ({"donate": True}, "no cache to give up"),
        ({"frequency": {"decode": 2}}, "for any of: forward"),
        ({"frequency": {"forward": 0}}, "above zero"),
    ],
)
def test_wrong_keys_are_named(keys, message):
    with pytest.raises(torch_cleave.Error, match=message):
        torch_cleave.plan(torchscript.script(Remembers()), example(1), devices=["sim:0"], **keys)
