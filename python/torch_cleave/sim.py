"""Simulated devices, sim:0 to sim:15: PyTorch devices on host memory, each with a cap and counters.

Importing this module registers them. They take PyTorch's one slot for an extra backend.
"""

import types
from contextlib import nullcontext
from typing import Any

import torch

from torch_cleave._ops import call, translated

__all__ = ["allocated_bytes", "peak_bytes", "reset_peaks", "set_memory"]

_COUNT = 16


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


def _register() -> None:
    """Gives PyTorch the `torch.sim` module that it expects of a backend."""
    call("_load_sim")
    backend = types.ModuleType("torch.sim")
    vars(backend).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: _COUNT,
        current_device=lambda: 0,
        device=lambda _: nullcontext(),
        manual_seed_all=lambda seed: _control("_manual_seed", seed % 2**63),
        get_rng_state=lambda device=0: _control("_rng_state", _index(device)),
        set_rng_state=lambda state, device=0: _control("_set_rng_state", _index(device), state),
        _is_in_bad_fork=lambda: False,
    )
    torch._register_device_module("sim", backend)


def _index(device: int | str | torch.device) -> int:
    return device if isinstance(device, int) else torch.device(device).index or 0


_register()
