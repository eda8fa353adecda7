"""TorchScript's entry points, for the tests and the benchmarks.

torch 2.16 removed these names from torch.jit. Their implementations are private, and are the same in every supported
version. The product uses none of them.
"""

import torch
from torch.jit._async import fork, wait
from torch.jit._freeze import freeze
from torch.jit._script import interface, script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["IS_PUBLIC", "fork", "freeze", "interface", "load", "save", "script", "trace", "wait"]

# Whether users can script and trace with this torch, and so whether torch_cleave takes an nn.Module.
IS_PUBLIC = hasattr(torch.jit, "trace_module")
