"""From keyword arguments to a config in JSON, which the library checks."""

import json
from collections.abc import Mapping, Sequence
from typing import TypedDict

import torch

from torch_cleave._ops import Error


class _Required(TypedDict):
    device: str | torch.device


class Device(_Required, total=False):
    """A device that a plan may use. Sizes are bytes, or texts such as "8GiB"."""

    name: str
    memory: int | float | str | None
    reserve: int | float | str


Devices = Sequence[Device | Mapping[str, object] | str | torch.device]


def _plain(value: object) -> object:
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise Error(f"a config cannot hold {value!r}\n  use strings, numbers, lists and dicts")


def to_json(**keys: object) -> str:
    return json.dumps(keys, default=_plain)
