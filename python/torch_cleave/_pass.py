from collections.abc import Iterator
from contextlib import contextmanager

from torch_cleave._config import Devices, to_json
from torch_cleave._ops import call, call_long


@contextmanager
def enabled(*, devices: Devices = (), strict: bool = False, verbose: bool = False, **options: object) -> Iterator[None]:
    """Splits ScriptModules as they are called, on any thread, without changing them.

    Call them under `torch.no_grad()` or `torch.inference_mode()`. A module's first call runs whole, and its second
    is the example for the plan. One that was called twice before any such block stays whole.

    Args:
        devices: As for `plan`, but without `supports`.
        strict: A module that cannot be split raises, where it would otherwise warn once and run whole.
        verbose: Prints each plan on standard error.
        options: The other arguments of `plan`, except `methods` and `examples`.
    """
    guard = call_long("_enable", to_json(devices=devices, strict=strict, verbose=verbose, **options))
    try:
        yield
    finally:
        call("_disable", guard)


def invalidate() -> None:
    """Refreshes all copies of weights. Call it after a write through a kept pointer to a weight off the host."""
    call("_invalidate")
