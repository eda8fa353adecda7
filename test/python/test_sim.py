import pytest
import torch
import torch_cleave
import torchscript
from torch import nn
from torch.testing import assert_close
from torch_cleave import sim


@pytest.mark.parametrize("prepare", [torchscript.script, lambda module: module])
def test_a_module_moves_there_and_back(prepare):
    model, x = prepare(nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)).eval()), torch.randn(1, 2, 8)
    expected = model(x)
    result = model.to("sim:1")(x.to("sim:1"))
    assert result.device == torch.device("sim:1") and "sim:1" in repr(result)
    assert_close(result.cpu(), expected)
    assert_close(model.cpu()(x), expected)


def test_saving_and_loading_keep_the_device(tmp_path):
    model, x = torchscript.script(nn.Linear(4, 4)).to("sim:2"), torch.randn(4).to("sim:2")
    torchscript.save(model, tmp_path / "model.pt")
    assert_close(torchscript.load(tmp_path / "model.pt")(x), model(x))
    assert torchscript.load(tmp_path / "model.pt", map_location="sim:0").weight.device.index == 0

    torch.save(model.state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt")
    assert state["weight"].device == torch.device("sim:2")
    other = nn.Linear(4, 4)
    other.load_state_dict(state)
    assert_close(other(x.cpu()), model(x).cpu())


def test_caps_and_counters():
    sim.set_memory(0, "1KiB")
    held = torch.zeros(200, device="sim:0")
    with pytest.raises(torch.OutOfMemoryError, match="sim:0 is out of memory"):
        held + 1
    assert sim.allocated_bytes(0) == sim.peak_bytes(0) == 800
    with pytest.raises(torch_cleave.Error, match="no sim:16"):
        sim.peak_bytes(16)


def test_seeds_and_forks_cover_the_devices():
    torch.manual_seed(1)
    with torch.random.fork_rng([0], device_type="sim"):
        first = torch.rand(8, device="sim:0")
    assert_close(torch.rand(8, device="sim:0"), first)
    assert not torch.equal(torch.rand(8), first.cpu())
