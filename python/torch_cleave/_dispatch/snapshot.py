"""Tells when a dispatched model has been changed, so that its graphs are stale."""

import itertools
import operator
from typing import Any

import torch


def address_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Where its data is. `data_ptr` would ask for a pointer to write through, which copies a lazy clone."""
    return torch._C._data_address(tensor), int(tensor.storage_offset())  # type: ignore[attr-defined]


class Snapshot:
    """All that a graph takes from the model's Python objects: modes, settings, hooks, and which weights they have.

    It is asked before every call, so it compares identities, and only looks into lists, dicts and configs.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._views: list[Any] = []  # Lists, and views of dicts' values. They follow what they were taken from.
        self._tensors: list[torch.Tensor] = []
        seen: set[int] = set()
        states = [vars(module) for module in model.modules()]
        pending: list[Any] = [*states, *(getattr(state.get("config"), "__dict__", None) for state in states)]
        for value in pending:  # It grows by what each holds.
            if isinstance(value, dict | list | tuple | torch.Tensor) and id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, torch.Tensor):
                    self._tensors.append(value)
                else:
                    self._views.append(value.values() if isinstance(value, dict) else value)
                    pending += self._views[-1]
        self._values, self._addresses = self._read()

    def _read(self) -> tuple[list[object], list[tuple[int, int]]]:
        values = list(itertools.chain.from_iterable(filter(None, self._views)))
        return values, list(map(address_of, self._tensors))

    def is_current(self) -> bool:
        values, addresses = self._read()
        is_same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return is_same and addresses == self._addresses
