"""Simulated devices, sim:0 to sim:15: PyTorch devices on host memory, each with a cap and counters.

Importing this module registers them. They take PyTorch's one slot for an extra backend.
"""

from typing import Any, Literal

import torch

from torch_cleave import _sim_backend
from torch_cleave._ops import call, translated

__all__ = ["allocated_bytes", "peak_bytes", "reset_peaks", "set_link", "set_memory", "set_mode"]


def _control(name: str, *arguments: object) -> Any:
    return translated(getattr(torch.ops.cleave_sim, name).default, *arguments)


def set_memory(index: int, size: int | str | None) -> None:
    """Caps a device at bytes or a size such as "8GiB", or lifts its cap. Past it, torch.OutOfMemoryError is raised."""
    _control("set_memory", index, None if size is None else call("_parse_bytes", str(size)))


def set_mode(mode: Literal["plain", "cuda"]) -> None:
    """Chooses how all the devices behave from now on, and revives any that has failed.

    In the mode "cuda", they take memory in the segments of CUDA's allocator, lack the kernels that CUDA lacks, run all
    work behind the host, and fail for good after an error in a kernel.
    """
    _control("set_mode", mode)


def set_link(bandwidth: float | None, latency: float = 0.0) -> None:
    """Makes each copy to or from a device take `latency` seconds, plus its bytes over `bandwidth`. None lifts that."""
    _control("set_link", bandwidth, latency)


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
