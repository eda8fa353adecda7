"""From keyword arguments to a config in JSON, which the library checks."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

import torch

from torch_cleave._ops import Error
from torch_cleave._profile import Profile
from torch_cleave._support import NodeInfo


class _Required(TypedDict):
    device: str | torch.device


class Device(_Required, total=False):
    """A device that a plan may use. Sizes are bytes, or texts such as "8GiB"."""

    name: str
    memory: int | float | str | None
    reserve: int | float | str
    supported_ops: Sequence[str]
    unsupported_ops: Sequence[str]
    dtypes: Sequence[str | torch.dtype]
    max_dims: int
    max_tensor_bytes: int | str
    supports: Callable[[NodeInfo], bool]
    flops: float
    bandwidth: float
    times: Mapping[str, float]
    asynchronous: bool
    cores: Sequence[int] | str
    rank: int
    like_cuda: bool
    segments: bool


Devices = Sequence[Device | Mapping[str, object] | str | torch.device]


def _plain(value: object) -> object:
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Profile):
        return json.loads(value.to_json())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Mapping):
        return dict(value)
    raise Error(f"a config cannot hold {value!r}\n  use strings, numbers, lists and dicts")


def to_json(**keys: object) -> str:
    if isinstance(keys.get("devices"), str):
        keys["devices"] = [keys["devices"]]
    try:
        return json.dumps(keys, default=_plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise Error(
            f"a config cannot hold that: {error}\n  use strings or integers as keys, and finite numbers"
        ) from None
