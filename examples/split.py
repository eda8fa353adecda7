"""Splits a model that fits neither of two capped devices, saves it, and loads it again.

The model is an nn.Module, which Cleave exports.
"""

import tempfile
from pathlib import Path

import torch
import torch_cleave
import torch_cleave.sim
from torch import nn

model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.ReLU()) for _ in range(6))).eval()
example = (torch.randn(8, 512),)
for index in range(2):
    torch_cleave.sim.set_memory(index, "4MiB")

with tempfile.TemporaryDirectory() as folder, torch.no_grad():
    # A device without a memory offers what it reports.
    torch_cleave.save(torch_cleave.split(model, example, devices=["sim:0", "sim:1"]), Path(folder) / "split.pt")
    split = torch_cleave.load(Path(folder) / "split.pt")
    print(torch_cleave.plan_of(split))
    torch.testing.assert_close(split(*example), model(*example))
print("the split equals the original")
