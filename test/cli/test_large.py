"""Files whose weights are mapped, not read."""

import subprocess
import sys
import zipfile

import pytest
import torch
import torch_cleave
import torchscript
from torch import nn


class Shifted(nn.Module):
    """Tracing makes constants of its offsets, whose storages have the same numbers as the weights'."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
        self.second.weight = self.first.weight
        self.offsets = [torch.randn(32, 64), torch.randn(32, 64)]

    def forward(self, x):
        return self.second(self.first(x) + self.offsets[0]) * self.offsets[1]


class Restored(nn.Module):
    """It changes its weight, of over 64 MiB, while it loads."""

    def __init__(self):
        super().__init__()
        self.table = torch.zeros(300_000, 64)

    def forward(self, x):
        return x + self.table[-1]

    @torch.jit.export
    def __getstate__(self):
        return self.table, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.table, self.training = state[0].clamp_(min=1), state[1]


@pytest.mark.parametrize("form", ["trace", "freeze", "repacked", "restored"])
def test_a_file_splits_as_its_loaded_module_does(tmp_path, form):
    x, path = torch.randn(32, 64), tmp_path / "model.pt"
    module = (
        torchscript.script(nn.Sequential(Restored())) if form == "restored" else torchscript.trace(Shifted().eval(), x)
    )
    (torchscript.freeze(module) if form == "freeze" else module).save(path)
    if form == "repacked":
        with zipfile.ZipFile(path) as old:
            records = {name: old.read(name) for name in old.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name, content in records.items():
                new.writestr(name, content)
    module, plan = torchscript.load(path), torch_cleave.plan(path, x, devices=["sim:0"])
    assert plan == torch_cleave.plan(module, x, devices=["sim:0"])
    torch_cleave.save(path, tmp_path / "split.pt", plan)
    in_memory = torch_cleave.apply(path, plan)
    path.write_bytes(b"")  # A tensor that still lay in the file would now end the process.
    torch_cleave.save(in_memory, tmp_path / "again.pt")
    for split in [in_memory, torch_cleave.load(tmp_path / "split.pt")]:
        assert torch.equal(split(x), module(x))


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.constant = torch.randn(4)

    def forward(self, x):
        return x + self.constant


def test_a_trace_of_many_modules_is_saved_with_few_classes(tmp_path):
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.LeakyReLU(at % 3 / 8)) for at in range(260)]
    model, x = nn.Sequential(*blocks, Offset(), Offset()).eval(), torch.randn(2, 4)
    traced = torchscript.trace(model, x, check_trace=False)
    plan = torch_cleave.plan(traced, x, devices=["sim:0", "sim:1"], pin={"0": "sim:0", "259": "sim:1"})
    torch_cleave.save(traced, tmp_path / "split.pt", plan)
    split = torchscript.load(tmp_path / "split.pt", map_location="cpu")
    # The root, Linear, LayerNorm, three slopes with their blocks, and each offset. The trace names the argument of
    # the first block and its Linear differently.
    assert len({each._c._type().qualified_name() for each in split.modules()}) == 13
    assert torch.equal(split(x), model(x)) and torch.equal(torch_cleave.load(tmp_path / "split.pt")(x), model(x))
    torch.testing.assert_close(split.state_dict(), model.state_dict(), rtol=0, atol=0)
    for own, original in zip(split.children(), model, strict=True):
        assert torch.equal(own(x), original(x))


@pytest.mark.filterwarnings("ignore")
def test_a_split_keeps_no_packed_bias_in_the_file(tmp_path):
    x, path = torch.randn(2, 8), tmp_path / "model.pt"
    module = torchscript.script(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 4096))))
    module.save(path)
    split = torch_cleave.split(path, x, devices=["cpu"])
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(split(x), module(x))


def test_a_model_splits_without_holding_its_weights(tmp_path):
    model = nn.Embedding(2**18, 256, _weight=torch.ones(2**18, 256))
    torchscript.script(model).save(tmp_path / "model.pt")
    code = """
import resource, subprocess, sys
def peak(*arguments):
    subprocess.run(["cleave", *arguments], check=True, stdout=subprocess.DEVNULL)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
request = ["model.pt", "--input=1:int64"]
print(peak("split", *request, "--device=sim:0", "-o", "split.pt"), peak("run", *request))
"""
    streamed, loaded = map(int, subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split())
    assert streamed < loaded - 2**17  # By half of the weights, in KiB.
