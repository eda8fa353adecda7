"""Splits a ScriptModule while it runs, and leaves the module itself alone."""

import torch
import torch_cleave
import torch_cleave.sim
from torch import nn

eager = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.ReLU()) for _ in range(6))).eval()
model = torch.jit.script(eager)
x = torch.randn(8, 512)

with torch.no_grad(), torch_cleave.enabled(devices=["sim:0=4MiB", "sim:1=4MiB"], strict=True):
    for call in range(3):  # The first call runs whole, while the executor profiles it.
        torch.testing.assert_close(model(x), eager(x))
        print(f"after call {call + 1}, the devices hold", [torch_cleave.sim.allocated_bytes(i) for i in range(2)])
print("after the block, the devices hold", [torch_cleave.sim.allocated_bytes(i) for i in range(2)])
