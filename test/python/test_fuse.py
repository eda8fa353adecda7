import subprocess
import sys

import pytest
import torch
import torch_cleave
import torchscript
from torch import nn
from torch.testing import assert_close


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.scale = nn.Linear(32, 32), nn.LayerNorm(32), 0.25

    def forward(self, x):
        y = self.norm(x + self.a(x))
        return 0.5 * y * (1 + torch.tanh(y * self.scale + y**3))

    @torch.jit.export
    def encode(self, x):
        return self.a(x)


@pytest.mark.parametrize("form", ["script", "trace", "frozen"])
def test_a_fused_module_takes_other_shapes_and_dtypes(form):
    model, x = Block().eval(), torch.randn(3, 32)
    module = torchscript.trace(model, x) if form == "trace" else torchscript.script(model)
    fused = torch_cleave.fuse(torchscript.freeze(module) if form == "frozen" else module, x, exact=True)
    assert [len(group.nodes) for group in torch_cleave.groups_of(fused)] == [2, 7]
    for other in [x, torch.randn(2, 700, 32), torch.randn(32, 9).T, torch.randn(0, 32)]:
        assert_close(fused(other), model(other))
    if form != "frozen":
        assert_close(fused.double()(x.double()), model.double()(x.double()))


def test_gradients_other_methods_and_attributes_are_the_originals():
    model, x = Block(), torch.randn(3, 32)
    fused = torch_cleave.fuse(torchscript.script(model), x)
    fused.scale = model.scale = 2.0
    assert_close(fused.encode(x), model.encode(x))
    with torch.enable_grad():
        for module in (model, fused):
            module(x).sum().backward()
    assert_close(fused.a.weight.grad, model.a.weight.grad)


def test_a_pruned_module_fuses():
    model, x = Block().eval(), torch.randn(3, 32)
    fused = torch_cleave.fuse(torch_cleave.prune(torchscript.script(model), "norm"), x, exact=True)
    assert [group.nodes for group in torch_cleave.groups_of(fused)] == [["aten::add", "norm/aten::layer_norm"]]
    assert_close(fused(x), model.norm(x + model.a(x)))


def test_the_command_writes_a_file_that_needs_the_library(tmp_path, cleave):
    torchscript.save(torchscript.script(Block().eval()), tmp_path / "model.pt")
    report = cleave("fuse", "model.pt", "--input", "3x32", "--exact", "-o", "fused.pt")
    assert report["groups"][0] == {
        "name": "norm/cleave::fused",
        "nodes": ["aten::add", "norm/aten::layer_norm"],
        "bytes_saved": 2 * 3 * 32 * 4,
    }
    assert cleave.run("verify", "model.pt", "fused.pt", "--input", "5x32").returncode == 0
    code = "import torchscript; torchscript.load('fused.pt')"
    assert (
        "cleave::fused"
        in subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stderr
    )
    assert len(torch_cleave.groups_of(torchscript.load(tmp_path / "fused.pt"))) == 2


def test_under_the_callers_autocast_the_dtypes_are_torchscripts():
    class Model(nn.Module):
        def forward(self, x, w):
            y = torch.mm(x, w)
            return torch.exp(y * 0.5), torch.layer_norm(y + y.t(), [4]), torch.mm(x, w.t()).add_(y).relu_()

    module, inputs = torchscript.script(Model()), (torch.randn(4, 4), torch.randn(4, 4))
    fused = torch_cleave.fuse(module, inputs, exact=True)
    assert len(torch_cleave.groups_of(fused)) == 3
    with torch.autocast("cpu"):
        for _ in range(3):
            assert_close(fused(*inputs), module(*inputs))


REFUSES_NEW_CODE = """
import ctypes, sys, torch, torch_cleave, torchscript
class Chain(torch.nn.Module):
    def forward(self, x):
        return torch.where(x > 0, x * 3, x - 1) / 7
x = torch.randn(40, 50)
fused = torch_cleave.fuse(torchscript.trace(Chain(), x), x)
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0) != 0:
    sys.exit(77)
with torch.profiler.profile() as profile:
    result = fused(x)
assert result.equal(Chain()(x)) and "aten::where" not in {event.name for event in profile.events()}
"""


def test_a_chain_is_interpreted_where_no_memory_may_become_executable():
    status = subprocess.run([sys.executable, "-c", REFUSES_NEW_CODE]).returncode
    if status == 77:
        pytest.skip("this system cannot refuse that")
    assert status == 0
