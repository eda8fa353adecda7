"""TorchScript's entry points, for the tests and the benchmarks.

torch 2.16 removed these names from torch.jit. Their implementations are private, and are the same in every supported
version. The product uses none of them.
"""

from torch.jit._async import fork, wait
from torch.jit._freeze import freeze
from torch.jit._script import interface, script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["fork", "freeze", "interface", "load", "save", "script", "trace", "wait"]
