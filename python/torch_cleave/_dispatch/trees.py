"""Takes any arguments or results apart into their tensors and a hashable structure, and builds them again.

Unlike torch's pytrees, this goes through objects of any class, and keeps their identity. So a call that changes an
argument, as a decoder changes its cache, can be replayed on the caller's own object.
"""

import dataclasses
import enum
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_cleave._ops import Error

Spec = tuple[Any, ...]

_CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, type, enum.Enum),
    *(types.FunctionType, types.BuiltinFunctionType, types.EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COUNTER = "cumulative_length"  # In the names of the numbers in transformers' caches that change from call to call.
_NOTES = {"_is_user_defined"}  # What `generate` notes on a cache for itself. It must not cause another capture.


def is_transformers_cache(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


@dataclasses.dataclass
class Leaves:
    """What a structure holds.

    Attributes:
        tensors: Those that travel between the caller and the devices.
        numbers: Those that may differ between calls of one graph. Other numbers are part of the structure.
        cache: The tensors that stay on their devices, by their paths.
        owners: For each path in the cache: the list, or the dict of attributes, that holds the tensor, and its key.
        objects: The lists, dicts and other objects that can be changed, in the order in which they were met.
    """

    tensors: list[torch.Tensor] = dataclasses.field(default_factory=list)
    numbers: list[Any] = dataclasses.field(default_factory=list)
    cache: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    owners: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    objects: list[Any] = dataclasses.field(default_factory=list)


def _is_record(kind: type) -> bool:
    """Whether a class is made from its items, and then left alone, as a tuple or a transformers ModelOutput is."""
    return issubclass(kind, tuple) or (issubclass(kind, dict) and dataclasses.is_dataclass(kind))


def _contents(value: Any) -> Any:
    """The sequence or the dict in which a value keeps what it holds."""
    if isinstance(value, tuple | list | dict):
        return value
    if callable(value) or not hasattr(value, "__dict__"):
        raise Error(
            f"a call has a {type(value).__name__} among its arguments or results, which Cleave cannot follow\n"
            "  use tensors, numbers, texts, and containers or plain objects that hold those"
        )
    return vars(value)


class Flattener:
    """Collects leaves. For a call's results, `given` has those of its arguments, which are then only referred to."""

    def __init__(self, given: Leaves | None = None) -> None:
        self.leaves = Leaves(objects=[] if given is None else list(given.objects))
        self._is_result = given is not None
        self._places = {id(each): at for at, each in enumerate(self.leaves.objects)}
        self._given: dict[int, Spec] = {}
        if given is not None:
            self._given |= {id(each): ("given tensor", at) for at, each in enumerate(given.tensors)}
            self._given |= {id(each): ("given cache", path) for path, each in given.cache.items()}
        self._met: set[int] = set()
        self._caches = 0

    def flatten(self, value: Any, path: str | None = None, caches: Mapping[Any, str] | None = None) -> Spec:
        """`path` is set inside a cache. `caches` names the items of `value` that are caches, beside transformers'."""
        if isinstance(value, torch.Tensor):
            return self._given.get(id(value)) or self._tensor(value, path)
        if isinstance(value, _SYMBOLS) or (
            type(value) is int and path is not None and _COUNTER in path.rpartition(".")[2]
        ):
            self.leaves.numbers.append(value)
            return ("number",)
        if isinstance(value, torch.device) and path is not None:  # A graph is exported with its cache on the host.
            return "constant", torch.device, torch.device("cpu")
        if isinstance(value, _CONSTANTS):
            return "constant", type(value), value
        if id(value) in self._met:
            return "object", self._places[id(value)]
        if path is None and is_transformers_cache(value):
            path, self._caches = str(self._caches or ""), self._caches + 1
        return self._container(value, path, caches or {})

    def _tensor(self, tensor: torch.Tensor, path: str | None) -> Spec:
        if path is not None:
            self.leaves.cache[path] = tensor
            return "cache", path
        self.leaves.tensors.append(tensor)
        # An export is for a size of 1, or for the others.
        return ("tensor",) if self._is_result else ("tensor", tensor.dtype, *(size == 1 for size in tensor.shape))

    def _container(self, value: Any, path: str | None, caches: Mapping[Any, str]) -> Spec:
        contents, place = _contents(value), None
        if not _is_record(type(value)):
            self._met.add(id(value))
            place = self._places.setdefault(id(value), len(self.leaves.objects))
            if place == len(self.leaves.objects):
                self.leaves.objects.append(value)
        keys: Any = range(len(contents)) if isinstance(contents, tuple | list) else contents
        keys = tuple(keys if contents is value else sorted(keys.keys() - _NOTES))
        children = []
        for key in keys:
            inner = caches.get(key) if path is None else f"{path}.{key}".lstrip(".")
            children.append(self.flatten(contents[key], inner))
            if inner is not None and place is not None and children[-1][0] == "cache":
                self.leaves.owners[inner] = contents, key
        return "container", type(value), place, keys, tuple(children)


class Builder:
    """Builds structures from leaves. The objects of `given` are changed in place, and the others are made."""

    def __init__(self, leaves: Leaves, given: Leaves | None = None) -> None:
        self._tensors, self._numbers, self._cache = iter(leaves.tensors), iter(leaves.numbers), leaves.cache
        self._given = given or Leaves()
        self.objects = list(self._given.objects)

    def build(self, spec: Spec) -> Any:
        match spec[0]:
            case "constant":
                return spec[2]
            case "tensor":
                return next(self._tensors)
            case "number":
                return next(self._numbers)
            case "cache":
                return self._cache[spec[1]]
            case "given tensor":
                return self._given.tensors[spec[1]]
            case "given cache":
                return self._given.cache[spec[1]]
            case "object":
                return self.objects[spec[1]]
        return self._container(*spec[1:])

    def _container(self, kind: Any, place: int | None, keys: tuple[Any, ...], children: tuple[Spec, ...]) -> Any:
        if place == len(self.objects):
            self.objects.append(kind.__new__(kind))
        items = [self.build(child) for child in children]
        if place is None and issubclass(kind, dict):
            return kind(**dict(zip(keys, items, strict=True)))
        if place is None:
            return kind(*items) if hasattr(kind, "_make") else kind(items)
        contents = _contents(self.objects[place])
        if isinstance(contents, list):
            contents[:] = items
        else:
            for key in contents.keys() - set(keys) - _NOTES:
                del contents[key]
            contents.update(zip(keys, items, strict=True))
            if isinstance(contents.get("device"), torch.device) and type(self.objects[place]).__name__.endswith(
                "Layer"
            ):
                _note_device(contents)
        return self.objects[place]


def _note_device(layer: dict[str, Any]) -> None:
    """A layer of a transformers cache has an attribute for its device, to which beam search sends its indices."""
    for value in layer.values():
        for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]:
            if isinstance(each, torch.Tensor) and each.dim() > 0:
                layer["device"] = each.device
                return


def mapped(value: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of a structure, with each of its tensors replaced."""
    flattener = Flattener()
    spec, old = flattener.flatten(value), flattener.leaves
    cache = {path: replace(tensor) for path, tensor in old.cache.items()}
    return Builder(Leaves([replace(tensor) for tensor in old.tensors], old.numbers, cache)).build(spec)


def paths_given(spec: Spec) -> set[str]:
    """The tensors of a call's cache that are still there after it, by the structure of its results."""
    if spec[0] == "container":
        return {path for child in spec[4] for path in paths_given(child)}
    return {spec[1]} if spec[0] == "given cache" else set()
