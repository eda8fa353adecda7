import pytest
import torch
import torchscript
from torch import nn


@pytest.fixture
def net(tmp_path):
    """net.pt, with the modules 0.0, 0.1, 1.0, 1.1 and 2. Each of its three layers has 64.5 KiB."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(128, 128), activation) for activation in (nn.ReLU(), nn.Sigmoid())]
    module = torchscript.script(nn.Sequential(*blocks, nn.Linear(128, 128)).eval())
    module.save(tmp_path / "net.pt")
    return module


@pytest.fixture
def plan(cleave, net):
    """plan.json, with block 0 on sim:0 and the rest on sim:1. The first has room for two layers, the second for all."""
    devices = ["--device", "sim:0=150KiB", "--device", "sim:1=300KiB"]
    pins = "0=sim:0,1=sim:1,2=sim:1"
    return cleave("plan", "net.pt", "--input", "4x128", *devices, "--pin", pins, "-o", "plan.json")
