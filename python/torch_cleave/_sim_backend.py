"""The simulated devices as PyTorch's Python side sees them."""

import types
from contextlib import nullcontext

import torch

_COUNT = 16


def register() -> None:
    """Gives PyTorch the `torch.sim` module that it expects of a backend. The library must be loaded."""
    if hasattr(torch, "sim"):
        return
    control = torch.ops.cleave_sim
    backend = types.ModuleType("torch.sim")
    vars(backend).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: _COUNT,
        current_device=lambda: 0,
        device=lambda _: nullcontext(),
        manual_seed_all=lambda seed: control._manual_seed(seed % 2**63),
        get_rng_state=lambda device=0: control._rng_state(_index(device)),
        set_rng_state=lambda state, device=0: control._set_rng_state(_index(device), state),
        _is_in_bad_fork=lambda: False,
    )
    torch._register_device_module("sim", backend)


def _index(device: int | str | torch.device) -> int:
    return device if isinstance(device, int) else torch.device(device).index or 0
