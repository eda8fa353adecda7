"""Gives a split whose weights are in shards the `state_dict` of its original."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torch_cleave._ops import Error

_Table = list[tuple[list[str], int, list[str]]]


def shards_of(compiled: Any) -> _Table:
    """For each sharded weight of the `state_dict`: its paths, the dimension that is cut, and its shards' attributes."""
    table = compiled.getattr("_cleave_shards") if compiled.hasattr("_cleave_shards") else []
    return [entry for entry in table if entry[0]]


def _join(table: _Table, _: object, state: dict[str, Any], prefix: str, __: object) -> None:
    for paths, dim, attributes in table:
        shards = [state.pop(prefix + name).detach().cpu() for name in attributes]
        with torch.inference_mode():  # A write to this copy would be lost, so it had better raise.
            state |= dict.fromkeys((prefix + path for path in paths), torch.cat(shards, dim))


def _cut(compiled: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    errors = rest[-1]
    for paths, dim, attributes in shards_of(compiled):
        parts = [compiled.getattr(name) for name in attributes]
        sizes = [each.shape[dim] for each in parts]
        shape = torch.Size([*parts[0].shape[:dim], sum(sizes), *parts[0].shape[dim + 1 :]])
        for key in (prefix + path for path in paths if prefix + path in state):
            whole, state[key] = state[key], torch.empty(0)
            if whole.shape == shape:
                parts = whole.split(sizes, dim)
            else:
                errors.append(f"size mismatch for {key}: the given shape is {whole.shape}, and the model's {shape}")
        for name, part in zip(attributes, parts, strict=True):
            state.setdefault(prefix + name, part)


def _refuse(path: str, _: object) -> NoReturn:
    raise Error(f"{path} is in shards\n  read it from state_dict, and change it with load_state_dict")


def _extend(module: torch.nn.Module, members: dict[str, Any]) -> None:
    kind = type(module)
    object.__setattr__(module, "__class__", type(kind)(kind.__name__, (kind,), members))  # type: ignore[misc]


def keep_state_dict(module: torch.jit.ScriptModule, wrap: Callable[[Any], torch.jit.ScriptModule]) -> None:
    """`wrap` does the same for a copy of the compiled module."""
    if not (table := shards_of(module._c)):
        return
    module._state_dict_hooks[-1] = functools.partial(_join, table)
    module._load_state_dict_pre_hooks[-1] = functools.partial(_cut, module._c)
    for path in (path for paths, _, _ in table for path in paths):
        *owners, name = path.split(".")
        _extend(functools.reduce(getattr, owners, module), {name: property(functools.partial(_refuse, path))})
    copiers = {
        "__copy__": lambda self: wrap(self._c.__copy__()),
        "__deepcopy__": lambda self, memo: wrap(self._c.__deepcopy__(memo)),
    }
    _extend(module, copiers)
