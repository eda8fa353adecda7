"""Splits a ScriptModule while it runs, and leaves the module itself alone.

usage: executor_pass.py MODEL    for a TorchScript file that takes images, such as make_resnet's
"""

import sys

import torch
import torch_cleave
import torch_cleave.sim

model, x = torch_cleave.load(sys.argv[1]), torch.randn(1, 3, 224, 224)

with torch.no_grad():
    expected = torch_cleave.load(sys.argv[1])(x)
    with torch_cleave.enabled(devices=["sim:0=32MiB", "sim:1=32MiB"], strict=True):
        for call in range(3):  # The first call runs whole, while the executor profiles it.
            torch.testing.assert_close(model(x), expected)
            print(f"after call {call + 1}, the devices hold", [torch_cleave.sim.allocated_bytes(i) for i in range(2)])
print("after the block, the devices hold", [torch_cleave.sim.allocated_bytes(i) for i in range(2)])
