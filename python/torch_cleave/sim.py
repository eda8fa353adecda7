"""Simulated devices, sim:0 to sim:15: PyTorch devices on host memory, each with a cap and counters.

Importing this module registers them. They take PyTorch's one slot for an extra backend.
"""

from typing import Any

import torch

from torch_cleave import _sim_backend
from torch_cleave._ops import call, translated

__all__ = ["allocated_bytes", "peak_bytes", "reset_peaks", "set_memory"]


def _control(name: str, *arguments: object) -> Any:
    return translated(getattr(torch.ops.cleave_sim, name).default, *arguments)


def set_memory(index: int, size: int | str | None) -> None:
    """Caps a device at bytes or a size such as "8GiB", or lifts its cap. Past it, torch.OutOfMemoryError is raised."""
    _control("set_memory", index, None if size is None else call("_parse_bytes", str(size)))


def allocated_bytes(index: int) -> int:
    """The bytes that live tensors hold on a device."""
    return int(_control("allocated_bytes", index))


def peak_bytes(index: int) -> int:
    """The most bytes that a device has held since `reset_peaks`."""
    return int(_control("peak_bytes", index))


def reset_peaks() -> None:
    """Sets every device's peak to what it holds now."""
    _control("reset_peaks")


call("_load_sim")
_sim_backend.register()
