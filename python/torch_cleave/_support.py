"""Runs the devices' `supports` predicates, which the library cannot call."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class TensorInfo:
    dtype: torch.dtype
    sizes: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class NodeInfo:
    """An operator of the model, with the tensors that it took and made for the example.

    One in a loop is described once for each set of shapes. One that could not be sized has no tensors.
    """

    name: str
    op: str
    overload: str
    module: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


def _tensors(described: list[Any]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(getattr(torch, dtype), tuple(sizes), size) for dtype, sizes, size in described)


def take_predicates(devices: Any, describe: Callable[[], str]) -> tuple[Any, tuple[tuple[str, ...] | None, ...]]:
    """The devices without their predicates, and for each the nodes that its predicate refuses, or None."""
    if not isinstance(devices, list | tuple):
        return devices, ()
    plain = [dict(device) if isinstance(device, Mapping) else device for device in devices]
    predicates = [device.pop("supports", None) if isinstance(device, dict) else None for device in plain]
    if not any(predicates):
        return plain, ()
    nodes = [
        NodeInfo(name, op, overload, module, _tensors(inputs), _tensors(outputs))
        for name, op, overload, module, inputs, outputs in json.loads(describe())
    ]
    return plain, tuple(tuple(node.name for node in nodes if not each(node)) if each else None for each in predicates)
